"""Reading each label file of a dataset, and matching it to its images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mgdat_kit.annotations.coco import read_coco
from mgdat_kit.annotations.dota import read_dota
from mgdat_kit.annotations.format_detection import AnnotationFormat, detect_format
from mgdat_kit.annotations.geojson import (
    Feature,
    FeatureCollection,
    MissingClassFieldError,
    read_geojson,
)
from mgdat_kit.annotations.voc import read_voc
from mgdat_kit.annotations.yolo import read_yolo
from mgdat_kit.data.image_index import ImageIndex
from mgdat_kit.data.manifests import CLASS_LIST_FILENAMES, ClassNameResolver
from mgdat_kit.data.path_conventions import normalize_image_stem, strip_image_suffix, tokenize_name
from mgdat_kit.images.georeference import read_georeference
from mgdat_kit.structures import Sample
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import is_detections_file


class AnnotationMatch(NamedTuple):
    sample: Sample  # Its `image` is None if the image is missing.
    is_exact: bool  # Matched by a declared path or a parallel directory, not by the stem alone.


class AnnotationMatcher:
    """Reads the label files among `files`, each in its own format, into `matches`."""

    def __init__(
        self,
        files: Sequence[Path],
        index: ImageIndex,
        class_name_resolver: ClassNameResolver,
        class_field: str,
    ) -> None:
        self.index = index
        self.class_name_resolver = class_name_resolver
        self.class_field = class_field
        self.matches: list[AnnotationMatch] = []
        self.warnings: dict[Path, str] = {}  # About files that are used.
        # The reason for each file that may hold labels but is not used.
        self.unused_files: dict[Path, str] = {}
        # The unused files that definitely hold labels; for a YOLO file, with its image.
        self.unread_label_files: dict[Path, Path | None] = {}

        self.formats: dict[Path, AnnotationFormat] = {}  # Of the files in supported formats.
        for file in files:
            format_ = self.detect_file_format(file)
            if format_ and format_.export_hint:
                self.record_unsupported_file(file, format_)
            elif format_:
                self.formats[file] = format_
        self.parallel_images = {
            file: image
            for file, format_ in self.formats.items()
            if format_.name != "coco"
            and (image := index.find_in_parallel_directory(file, file.parent, file.stem))
        }
        self.paired_label_directories = {file.parent for file in self.parallel_images}
        self.paired_image_directories = {
            (image.parent, self.formats[file].name) for file, image in self.parallel_images.items()
        }
        for file, format_ in self.formats.items():
            if format_.name == "coco":
                self.matches += self.match_coco_file(file, format_.document)
            elif format_.name == "geojson":
                self.matches += self.match_geojson_file(file, format_.document)
            else:
                self.matches += self.match_per_image_file(file, format_)

    def detect_file_format(self, file: Path) -> AnnotationFormat | None:
        """Apply detect_format, and settle ambiguous text files by their name and directory."""
        if file.name.lower() in CLASS_LIST_FILENAMES:
            return None
        format_ = detect_format(file)
        if file.suffix.lower() != ".txt":
            return format_
        if normalize_image_stem(file.stem) not in self.index.stems:
            # An empty or short line is YOLO only in a file that is named after an image.
            is_evident = format_ and (format_.is_definitely_labels or format_.export_hint)
            return format_ if is_evident else None
        if not format_ or format_.export_hint:
            # In a format's label directory, unrecognized text is a malformed label file.
            names = self.index.split_resolver.get_relative_parts(file.parent)
            tokens = {token for name in names for token in tokenize_name(name)}
            if "labeltxt" in tokens:
                return AnnotationFormat("dota")
            if "labels" in tokens and self.class_name_resolver.get_schema(file).class_names:
                return AnnotationFormat("yolo")
        return format_

    def find_image(self, file: Path) -> tuple[Path | None, bool]:
        """Return the image that `file` is named after, and whether the match is exact.

        The stem alone matches only if the file's directory has no parallel image directory, and
        the image's directory has no parallel label directory in the same format.
        """
        if file in self.parallel_images:
            return self.parallel_images[file], True
        if file.parent in self.paired_label_directories:
            return None, False
        if self.index.has_parallel_image_directory(file.parent):
            return None, False
        image = self.index.find_by_stem(file, file.stem)
        if image and (image.parent, self.formats[file].name) in self.paired_image_directories:
            return None, False
        return image, False

    def record_unsupported_file(self, file: Path, format_: AnnotationFormat) -> None:
        self.unused_files[file] = (
            f"is not parsed ({format_.name}): if it holds labels, export {format_.export_hint}"
        )
        if format_.is_definitely_labels:
            self.unread_label_files[file] = None

    def match_per_image_file(
        self, file: Path, format_: AnnotationFormat
    ) -> Iterator[AnnotationMatch]:
        """Yield the match of a VOC, YOLO or DOTA file, or record why the file is not used."""
        image, is_exact = self.find_image(file)
        if not (image or format_.is_definitely_labels):
            return

        if format_.name == "voc":
            sample = read_voc(file)
        elif format_.name == "dota":
            sample = read_dota(file)
        elif (schema := self.class_name_resolver.get_schema(file)).class_names:
            sample = read_yolo(file, *schema)
        elif format_.is_definitely_labels:
            self.unused_files[file] = (
                "has YOLO labels, but no class names are declared: "
                f"put classes.txt or data.yaml in {self.index.root}"
            )
            self.unread_label_files[file] = image
            return
        elif not file.read_bytes().strip():  # An empty file needs no class names.
            sample = Sample(file.stem, file)
        else:
            return
        name = image.stem if image else strip_image_suffix(file.stem)
        yield AnnotationMatch(replace(sample, name=name, image=image), is_exact)

    def match_coco_file(self, file: Path, document: Any) -> Iterator[AnnotationMatch]:
        instances_file = file.with_name(file.name.replace("person_keypoints", "instances"))
        if instances_file != file and instances_file.exists():
            self.unused_files[file] = f"is not used: {instances_file.name} has its boxes"
        else:
            yield from match_coco_annotations(file, document, self.index)

    def match_geojson_file(self, file: Path, document: Any) -> Iterator[AnnotationMatch]:
        """A layer labels the image that it is named after, else every nearby image."""
        image, is_exact = self.find_image(file)
        if file.stem == "detections" and is_detections_file(file.with_suffix(".json")):
            self.unused_files[file] = (
                "is detect.py's output: to use it as labels, move detections.json away"
            )
            return
        try:
            layer = read_geojson(file, document, self.class_field)
        except MissingClassFieldError as error:
            self.unused_files[file] = f"is not used: {error}"
            return
        if self.class_field and layer.class_field != self.class_field:
            self.warnings[file] = (
                f"has no field called {self.class_field}, so {layer.class_field} is used"
            )

        if image:
            georeference = read_georeference(image) if layer.features else None
            sample = layer.to_sample(image, georeference, layer.features)
            if layer.features and not sample.classes:
                raise InputError(f"no feature of {file} intersects {image}: check the CRS of both")
            if outside_count := len(layer.features) - len(sample.classes):
                self.warnings[file] = f"has {outside_count:,} features outside its image"
            yield AnnotationMatch(sample, is_exact)
        elif (stem := strip_image_suffix(file.stem)) != file.stem:  # a.tif.geojson without a.tif
            yield make_missing_image_match(file, stem, layer.features)
        else:
            yield from self.match_shared_layer(layer)

    def match_shared_layer(self, layer: FeatureCollection) -> Iterator[AnnotationMatch]:
        """Match each feature to the image that it names, else to every image that it intersects."""
        features_by_name = defaultdict(list)
        for feature in layer.features:
            features_by_name[feature.image_name].append(feature)
        shared_layer = replace(layer, features=features_by_name.pop("", []))
        features_by_image = {}
        for name, features in features_by_name.items():
            image, _ = self.index.find_by_declared_path(layer.path, name)
            if image:
                features_by_image[image] = features
            else:
                yield make_missing_image_match(layer.path, Path(name).stem, features)

        has_matches = False
        for image in self.index.list_nearby_images(layer.path):
            features = features_by_image.get(image, [])
            georeference = read_georeference(image) if features or shared_layer.features else None
            if georeference and shared_layer.features:
                features = features + shared_layer.find_nearby_features(georeference)
            sample = layer.to_sample(image, georeference, features)
            if sample.classes:
                has_matches = True
                yield AnnotationMatch(sample, is_exact=True)
        if has_matches:
            return
        if not features_by_name and layer.path.parent in self.paired_label_directories:
            # The other layers in its directory are per-image, so this one's image is missing.
            yield make_missing_image_match(layer.path, layer.path.stem, shared_layer.features)
        else:
            self.unused_files[layer.path] = "is not used: none of its features intersects an image"


def make_missing_image_match(file: Path, name: str, features: Sequence[Feature]) -> AnnotationMatch:
    """The features of a missing image can only be false negatives, so their boxes are dummies."""
    objects = [
        (feature.class_name, (0, 0, 1 / number, 1), feature.is_difficult)  # Distinct boxes.
        for number, feature in enumerate(features, 1)
    ]
    sample = Sample(name, file, has_normalized_boxes=True).with_objects(objects)
    return AnnotationMatch(sample, is_exact=False)


def match_coco_annotations(
    file: Path, document: Any, index: ImageIndex
) -> Iterator[AnnotationMatch]:
    """Yield a match for each image entry in `document`, the JSON of `file`."""
    for file_name, sample in read_coco(file, document):
        image, is_exact = index.find_by_declared_path(file, file_name)
        name = image.stem if image else sample.name
        yield AnnotationMatch(replace(sample, name=name, image=image), is_exact)
