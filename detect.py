"""Detect and count objects in images of any size. Scenes are tiled.

python detect.py runs/nwpu-dior-mgdat photos/ scene.tif --out found
python detect.py runs/nwpu-dior-mgdat photos/ scene.tif --out found --resume --threshold 0.8
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import data
from faster_rcnn import MIN_DETECTION_SCORE
from mgdat_kit.data.builtin_datasets import BUILTIN_DATASETS, resolve_data_root
from mgdat_kit.evaluation.count_error import read_class_thresholds
from mgdat_kit.images import IMAGE_SUFFIXES, list_images
from mgdat_kit.inference.detector import Detector
from mgdat_kit.inference.output_directory import DetectionWriter, get_detector_options
from mgdat_kit.inference.result_files import find_unedited_format_1_files
from mgdat_kit.inference.thresholds import build_class_thresholds
from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD, Sample
from mgdat_kit.utils.arguments import add_bands_flag, add_data_root_flag, add_gsd_flag
from mgdat_kit.utils.device import configure_allocator
from mgdat_kit.utils.distributed import all_gather, is_main_process, join_process_group
from mgdat_kit.utils.errors import InputError, exit_on_user_error
from mgdat_kit.utils.logging import logger
from mgdat_kit.utils.output_directory import open_output_directory


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    """Add the options of `Detector` that detect.py and evaluate.py share."""
    parser.add_argument(
        "--scale",
        type=float,
        help="the resize factor from image pixels to model pixels (default: the model's policy)",
    )
    add_gsd_flag(parser)
    parser.add_argument(
        "--test-zoom",
        type=float,
        nargs="+",
        metavar="X",
        help="the scales of test-time augmentation; one is fastest (default: the run's)",
    )
    parser.add_argument(
        "--cuda-graphs",
        choices=("auto", "on", "off"),
        default="auto",
        help="replay GPU inference as CUDA graphs; auto: unless capture fails",
    )


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="a run directory, model.pt or checkpoint")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help=f"an image, a directory of images, or the test split of {', '.join(BUILTIN_DATASETS)}",
    )
    parser.add_argument("--out", type=Path, required=True, help="a new or empty directory")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="reuse the detections in --out: process only new and modified images, and recount",
    )
    parser.add_argument(
        "--classes", nargs="+", default=(), metavar="NAME", help="output only these classes"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        default=DEFAULT_SCORE_THRESHOLD,
        help="the minimum score of a counted detection (default: %(default)s)",
    )
    parser.add_argument(
        "--thresholds",
        type=Path,
        metavar="RESULTS.json",
        help="use each class's best_threshold from evaluate.py --json; others keep --threshold",
    )
    parser.add_argument(
        "--no-pictures", dest="pictures", action="store_false", help="do not draw the detections"
    )
    add_inference_flags(parser)
    add_bands_flag(parser)
    add_data_root_flag(parser)
    args = parser.parse_args(argv)
    if not MIN_DETECTION_SCORE <= args.threshold <= 1:
        parser.error(
            f"--threshold must be from {MIN_DETECTION_SCORE}, the lowest score that the detector "
            f"outputs, to 1, not {args.threshold}"
        )
    return args


def resolve_input(name: str) -> str:
    """Return the absolute path of the input `name`, or else the name of a built-in dataset."""
    if Path(name).exists():
        return str(Path(name).resolve())
    if name.lower() in BUILTIN_DATASETS:
        return name.lower()
    raise InputError(f"{name} is not a file, a directory or one of {', '.join(BUILTIN_DATASETS)}")


def list_samples(
    inputs: Sequence[str], detector: Detector, data_root: str | None
) -> dict[Path, Sample]:
    """Return a sample for each image in the resolved `inputs`, by absolute path."""
    samples = []
    for name in inputs:
        if name in BUILTIN_DATASETS:
            dataset = data.load(name, resolve_data_root(data_root))
            samples += dataset.get_evaluation_samples(dataset.evaluation_split)
        elif Path(name).is_dir():
            samples += map(detector.make_sample, list_images(Path(name)))
        else:
            samples.append(detector.make_sample(Path(name)))
    if not samples:
        raise InputError(f"no images ({' '.join(sorted(IMAGE_SUFFIXES))}) in {', '.join(inputs)}")
    return {sample.image.absolute(): sample for sample in samples if sample.image}


def detect_images(detector: Detector, writer: DetectionWriter) -> None:
    """Detect in the images that `writer` has not saved. Write the results even if interrupted."""
    pending_paths = writer.recount_saved_images()
    pending_samples = [writer.samples[path] for path in pending_paths]
    image_count = len(writer.samples)
    if writer.journal.records:
        logger.info(f"{len(writer.journal.records):,} of {image_count:,} images are already done")
    try:
        for record in writer.journal.records.values():
            writer.write_missing_files(record)
        all_gather(pending_samples)  # Under torchrun, the other processes wait for this list.
        for path, job in zip(pending_paths, detector.predict_images(pending_samples), strict=True):
            if job.error:
                writer.errors.append(job.error)
            else:
                writer.add_image(path, job.size, job.merge_detections())
    except BaseException:
        logger.info(
            f"Stopped with {len(writer.journal.records):,} of {image_count:,} images saved. "
            "To continue, repeat the command with --resume."
        )
        raise
    finally:
        writer.write_results()
    if writer.errors:
        causes = "\n".join(map(str, writer.errors))
        raise InputError(
            f"{len(writer.errors):,} of {image_count:,} images could not be read:\n{causes}\n"
            "--resume retries them"
        )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    configure_allocator()
    with join_process_group("auto"):
        detector = Detector(
            args.run,
            args.scale,
            args.bands,
            args.test_zoom,
            gsd=args.gsd,
            cuda_graphs=args.cuda_graphs,
        )
        if not is_main_process():  # Only the main process writes.
            for _ in detector.predict_images(all_gather([])[0]):
                pass
            return

        if not detector.trained_model.is_finished:
            logger.warning(f"{args.run} is unfinished: using its {detector.trained_model.title}")
        class_names = detector.classes
        overrides = read_class_thresholds(args.thresholds, class_names) if args.thresholds else {}
        thresholds = build_class_thresholds(class_names, args.classes, overrides, args.threshold)
        inputs = [resolve_input(name) for name in args.inputs]
        samples = list_samples(inputs, detector, args.data_root)
        options = get_detector_options(detector) | {"list of inputs": sorted(set(inputs))}
        released_files = find_unedited_format_1_files(args.out)
        with open_output_directory(args.out, "detect", args.resume, released_files) as directory:
            writer = DetectionWriter(
                directory, samples, options, class_names, thresholds, args.pictures
            )
            detect_images(detector, writer)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
