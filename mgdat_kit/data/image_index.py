"""Lookup of the image that a label file refers to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mgdat_kit.data.path_conventions import (
    LABEL_TOKENS,
    DirectoryKey,
    SplitResolver,
    get_directory_key,
    make_absolute,
    normalize_image_stem,
    resolve_declared_path,
    split_declared_path,
    tokenize_name,
)
from mgdat_kit.images import IMAGE_SUFFIXES
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.files import filter_by_suffix, normalize_name

MASK_DIRECTORY_PATTERN = re.compile(r"segmentation(class|object)\w*|masks?|\w*visuali[sz]ations?")


class ImageIndex:
    """The input images among `files`, indexed by directory and stem. All paths are absolute.

    In each lookup, `label_file` is the file that refers to the image.
    """

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self.root_key = get_directory_key(root)
        self.split_resolver = SplitResolver(root, files)
        images = filter_by_suffix(files, *IMAGE_SUFFIXES)
        self.mask_directories = find_mask_directories(root, images)
        self.images = [image for image in images if image.parent not in self.mask_directories]
        self.images_by_directory: dict[Path, list[Path]] = defaultdict(list)
        self.images_by_key: dict[tuple[DirectoryKey, str], list[Path]] = defaultdict(list)
        for image in self.images:
            self.images_by_directory[image.parent].append(image)
            self.images_by_key[get_image_key(image)].append(image)

        self.stems = {stem for _, stem in self.images_by_key}
        self.directory_keys = set(map(get_directory_key, self.images_by_directory))
        self.directory_names = {
            name for key in self.directory_keys for name in key[len(self.root_key) :]
        }
        self.splits = set(map(self.split_resolver.get_directory_split, self.images_by_directory))
        self.directories_by_ancestor: dict[Path, list[Path]] = defaultdict(list)
        for directory in self.images_by_directory:
            for ancestor in (directory, *directory.parents):
                self.directories_by_ancestor[ancestor].append(directory)
        self.stem_index_cache: dict[Path, dict[str, list[Path]]] = {}

    def get_search_root(self, label_file: Path) -> Path:
        """Return the nearest ancestor of `label_file` that has images in it or below it."""
        ancestors = (path for path in label_file.parents if path in self.directories_by_ancestor)
        return next(ancestors, self.root)

    def get_nearby_images_by_stem(self, label_file: Path) -> dict[str, list[Path]]:
        """Return the images below the search root of `label_file`, by normalized stem."""
        search_root = self.get_search_root(label_file)
        if search_root not in self.stem_index_cache:
            images_by_stem: dict[str, list[Path]] = {}
            for directory in self.directories_by_ancestor.get(search_root, []):
                for image in self.images_by_directory[directory]:
                    images_by_stem.setdefault(normalize_name(image.stem), []).append(image)
            self.stem_index_cache[search_root] = images_by_stem
        return self.stem_index_cache[search_root]

    def list_nearby_images(self, label_file: Path) -> list[Path]:
        groups = self.get_nearby_images_by_stem(label_file).values()
        return [image for images in groups for image in images]

    def has_parallel_image_directory(self, directory: Path) -> bool:
        """Return whether `directory` is parallel to an image directory below the top level."""
        key = get_directory_key(directory)
        return key != self.root_key and key in self.directory_keys

    def find_in_parallel_directory(
        self, label_file: Path, directory: Path, name: str
    ) -> Path | None:
        """Return the image called `name` in `directory`, else in a parallel directory."""
        key = get_directory_key(directory), normalize_image_stem(name)
        candidates = self.images_by_key.get(key, [])
        if len(candidates) > 1:
            candidates = [image for image in candidates if image.parent == directory] or candidates
        return select_unique_image(label_file, candidates, name)

    def find_by_stem(self, label_file: Path, name: str) -> Path | None:
        """Return the only nearby image called `name`.

        If the split of `label_file` has its own image directories, other splits are excluded.
        """
        candidates = self.get_nearby_images_by_stem(label_file).get(normalize_image_stem(name), [])
        split = self.split_resolver.get_label_file_split(label_file)
        if split and split in self.splits:
            candidates = [
                image
                for image in candidates
                if self.split_resolver.get_directory_split(image.parent) in (split, "")
            ]
        return select_unique_image(label_file, candidates, name)

    def find_by_declared_path(
        self, label_file: Path, declared_path: str
    ) -> tuple[Path | None, bool]:
        """Return the image that `declared_path` refers to, and whether the whole path matched."""
        *directory_names, name = components = split_declared_path(declared_path)
        if components[0] in ("", ".."):  # The image may be outside the dataset's directory.
            path = make_absolute(label_file.parent / "/".join(components))
            if normalize_name(path.stem) not in self.stems and path.is_file():
                return path, True

        search_root = self.get_search_root(label_file)
        base_directories = [label_file.parent, label_file.with_name(label_file.stem)]
        base_directories += [
            path for path in label_file.parent.parents if path.is_relative_to(search_root)
        ]
        # If the dataset has a directory with the declared name, the image is in it or is missing.
        parent_name = directory_names[-1] if directory_names else ""
        is_parent_known = not self.directory_names.isdisjoint(get_directory_key(Path(parent_name)))
        image, is_exact = resolve_declared_path(
            declared_path,
            base_directories,
            lambda path: self.find_in_parallel_directory(label_file, path.parent, path.name),
            min_component_count=2 if is_parent_known else 1,
        )
        if image:
            return image, is_exact
        if not is_parent_known:
            return self.find_by_stem(label_file, name), False
        namesakes = self.get_nearby_images_by_stem(label_file).get(normalize_image_stem(name), [])
        candidates = [
            path
            for path in namesakes
            if tokenize_name(path.parent.name) == tokenize_name(parent_name)
        ]
        return select_unique_image(label_file, candidates, name), False


def get_image_key(image: Path) -> tuple[DirectoryKey, str]:
    return get_directory_key(image.parent), normalize_name(image.stem)


def find_mask_directories(root: Path, images: Sequence[Path]) -> set[Path]:
    """Return the directories whose images are masks that a labelling tool exported.

    They either have a mask directory's name, or are label directories that repeat the stem of an
    image in a parallel directory, as labels/a.tif does for images/a.tif.
    """
    mask_directories, label_directories = set(), set()
    for directory in {image.parent for image in images}:
        names = [normalize_name(name) for name in directory.parts[len(root.parts) :]]
        if any(map(MASK_DIRECTORY_PATTERN.fullmatch, names)):
            mask_directories.add(directory)
        elif any(LABEL_TOKENS.intersection(tokenize_name(name)) for name in names):
            label_directories.add(directory)
    input_keys = {get_image_key(image) for image in images if image.parent not in label_directories}
    return mask_directories | {
        image.parent
        for image in images
        if image.parent in label_directories and get_image_key(image) in input_keys
    }


def select_unique_image(label_file: Path, candidates: Sequence[Path], name: str) -> Path | None:
    """Return the candidate that best matches `name`, such as a.tif. Raise if several do."""
    matches = (
        [image for image in candidates if name in (image.name, image.stem)]
        or [image for image in candidates if normalize_name(image.name) == normalize_name(name)]
        or candidates
    )
    if len(matches) > 1:
        raise InputError(f"{label_file} could label {matches[0]} or {matches[1]}: rename one")
    return matches[0] if matches else None
