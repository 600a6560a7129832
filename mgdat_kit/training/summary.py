"""A finished run's results on the target: its final model, and its model at the end of burn-up."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mgdat_kit.checkpoint import BURN_UP_FILE, MODEL_FILE, TrainedModel, load_checkpoint
from mgdat_kit.data.dataset import Dataset
from mgdat_kit.evaluation.reports import format_results
from mgdat_kit.inference.counting import find_counted_indices
from mgdat_kit.inference.detector import Detector
from mgdat_kit.inference.image_job import ImageJob
from mgdat_kit.inference.rendering import draw_comparison
from mgdat_kit.structures import DEFAULT_SCORE_THRESHOLD, Detections, Sample
from mgdat_kit.training.domain_probe import format_domain_probe, probe_domains
from mgdat_kit.training.plots import save_plots
from mgdat_kit.training.run_directory import PICTURES_DIRECTORY, RunDirectory
from mgdat_kit.training.state import TrainingState
from mgdat_kit.training.task import Task
from mgdat_kit.training.zoom_selection import measure_detection_sides, select_zooms
from mgdat_kit.utils import distributed
from mgdat_kit.utils.formatting import format_table
from mgdat_kit.utils.version import get_version_info
from mgdat_kit.visualization import make_grid

EXAMPLE_IMAGE_COUNT = 6
MAX_COUNTED_AREA = 64  # of the resized images, in squares of side --size

Evaluator = Callable[[Detector, Dataset], dict[str, Any]]


class CachingDetector(Detector):
    """Runs the model once on an image that is evaluated, counted and drawn."""

    def __init__(self, trained_model: TrainedModel, cuda_graphs: str) -> None:
        super().__init__(trained_model, quiet=True, cuda_graphs=cuda_graphs)
        self.jobs_by_path: dict[Path | None, ImageJob] = {}

    def predict_images(self, samples: Sequence[Sample]) -> Iterator[ImageJob]:
        uncached = [sample for sample in samples if sample.image not in self.jobs_by_path]
        for sample, job in zip(uncached, super().predict_images(uncached), strict=True):
            self.jobs_by_path[sample.image] = job
        return (self.jobs_by_path[sample.image] for sample in samples)

    def detect_readable(self, samples: Sequence[Sample]) -> dict[Path | None, Detections]:
        """Return the detections that detect.py would count, for each readable image's path."""
        detections_by_path = {}
        for sample, job in zip(samples, self.predict_images(samples), strict=True):
            if not job.error:
                detections = job.merge_detections()
                indices = find_counted_indices(detections, DEFAULT_SCORE_THRESHOLD)
                detections_by_path[sample.image] = detections[indices]
        return detections_by_path


class ModelResults(NamedTuple):
    """One model's results on the target."""

    evaluation: dict[str, Any] | None  # None without labelled test images
    counts: dict[str, int]  # of detections, by class
    example_detections: dict[Path | None, Detections]  # by image path


def has_test_labels(dataset: Dataset) -> bool:
    return any(sample.classes for sample in dataset.get_available_samples("test"))


def compute_current_map(state: TrainingState, target: Dataset, evaluate_model: Evaluator) -> float:
    """Return the mAP on `target` at `state.step`. Every process must call it."""
    detector = CachingDetector(state.build_trained_model(), state.settings.cuda_graphs)
    return evaluate_model(detector, target)["mAP"]


def select_samples_to_count(trained_model: TrainedModel, target: Dataset) -> list[Sample]:
    """Return the target's images, or evenly spaced ones that cover `MAX_COUNTED_AREA`."""
    samples = [sample for sample in target.get_available_samples("all") if all(sample.size)]
    pixel_count = 0.0
    for sample in samples:
        factor = trained_model.get_resize_params(sample.image, sample.size, sample.gsd).factor
        pixel_count += math.prod(sample.size) * factor**2
    max_pixel_count = MAX_COUNTED_AREA * trained_model.settings["size"] ** 2
    count = math.ceil(min(1, max_pixel_count / max(1, pixel_count)) * len(samples))
    return [samples[int((index + 0.5) * len(samples) / count)] for index in range(count)]


def collect_model_results(
    detector: CachingDetector,
    target: Dataset,
    counted_samples: Sequence[Sample],
    evaluate_model: Evaluator,
) -> ModelResults:
    evaluation = evaluate_model(detector, target) if has_test_labels(target) else None
    detections = Detections.concatenate(list(detector.detect_readable(counted_samples).values()))
    label_counts = Counter(detections.labels.tolist())
    counts = {name: label_counts[label] for label, name in enumerate(detector.classes)}
    example_detections = detector.detect_readable(target.select_examples(EXAMPLE_IMAGE_COUNT))
    return ModelResults(evaluation, counts, example_detections)


def save_examples(
    run_directory: RunDirectory,
    trained_model: TrainedModel,
    target: Dataset,
    before: ModelResults | None,
    after: ModelResults,
) -> None:
    """Draw the detections in the target's example images, alone and beside those `before`."""
    examples = target.select_examples(EXAMPLE_IMAGE_COUNT)
    readable = [sample for sample in examples if sample.image in after.example_detections]
    for number, sample in enumerate(readable, 1):
        detections = after.example_detections[sample.image]
        [image] = draw_comparison(trained_model, sample, {"": detections})
        run_directory.save_image("detections", number, image)
        if before and sample.image in before.example_detections:
            by_title = {"before": before.example_detections[sample.image], "after": detections}
            image = make_grid([draw_comparison(trained_model, sample, by_title)])
            run_directory.save_image("before-after", number, image)


def load_burn_up_model(state: TrainingState) -> TrainedModel | None:
    """Return the model to compare the final one with. Every process must call it.

    A run that neither adapts nor fine-tunes has none, and neither has a format 1 run.
    """
    settings = state.settings
    path = Path(settings.out, BURN_UP_FILE)
    checkpoint = None
    is_compared = settings.is_adaptive or settings.burn_up == 0  # --from has no burn-up.
    if is_compared and distributed.is_main_process() and path.exists():
        checkpoint = load_checkpoint(path) | {"selected_zooms": state.selected_zooms}
    checkpoint = distributed.broadcast(checkpoint)  # The path may exist on rank 0's host only.
    return TrainedModel(checkpoint, settings.device) if checkpoint else None


def finalize_model(state: TrainingState, target: Dataset, run_directory: RunDirectory) -> None:
    """Select the test-time scales if --test-zoom is open, and write model.pt.

    Every process must call it.
    """
    if state.settings.target and not state.settings.test_zoom:
        if distributed.is_main_process():
            sides = measure_detection_sides(state.build_trained_model(), target)
            state.selected_zooms = select_zooms(sides)
        state.selected_zooms = distributed.broadcast(state.selected_zooms)
        run_directory.save_checkpoint()
    run_directory.save_final_model()


def summarize_run(
    state: TrainingState, task: Task, run_directory: RunDirectory, evaluate_model: Evaluator
) -> dict[str, Any] | None:
    """Evaluate, count and draw a finished run's detections. Write results.json and return it.

    Every process must call it, since they share the images. Only rank 0 returns the results.
    """
    target = task.target
    burn_up_model, final_model = load_burn_up_model(state), state.build_trained_model()
    counted_samples = select_samples_to_count(final_model, target)

    def run_model(trained_model: TrainedModel) -> ModelResults:
        detector = CachingDetector(trained_model, state.settings.cuda_graphs)
        return collect_model_results(detector, target, counted_samples, evaluate_model)

    before = run_model(burn_up_model) if burn_up_model else None
    after = run_model(final_model)
    task.unreadable_images.update(*distributed.all_gather(task.unreadable_images))
    if not distributed.is_main_process():
        return None

    probes = {
        title: probe_domains(model, task.sources, target)
        for title, model in (("before", burn_up_model), ("after", final_model))
        if model and state.settings.target
    }
    probe_accuracies = {title: probe.accuracies for title, probe in probes.items()}
    results = {
        **(after.evaluation or {"mAP": None, "AP": {}}),
        "before": before.evaluation if before else None,
        "counts": {"before": before.counts if before else None, "after": after.counts},
        "counted": {
            "threshold": DEFAULT_SCORE_THRESHOLD,
            "images": len(counted_samples),
            "images_in_target": len(target.get_available_samples("all")),
            "names": [sample.name for sample in counted_samples],
        },
        "domain_probe": {"before": None, **probe_accuracies} if probes else None,
        "training_images": task.count_training_images(),
        "skipped_steps": state.monitor.skipped,
        "accounts": target.file_summary,
        "source_accounts": [source.file_summary for source in task.sources],
        "version": get_version_info(),
    }
    run_directory.save_results(results)
    save_examples(run_directory, final_model, target, before, after)
    save_plots(run_directory, results, probes)
    return results


def format_counts(results: Mapping[str, Any]) -> str:
    counted = results["counted"]
    image_count = f"{counted['images']:,}"
    if counted["images"] < counted["images_in_target"]:
        image_count += f" (evenly spaced) of the {counted['images_in_target']:,}"
    columns = {title: counts for title, counts in results["counts"].items() if counts}
    rows = [["", *columns]]
    for name in columns["after"]:
        rows.append([name, *(f"{counts[name]:,}" for counts in columns.values())])
    return (
        f"Detections with score >= {counted['threshold']} in {image_count} target images "
        f"(counts, not accuracy: they include false positives)\n{format_table(rows)}"
    )


def format_map_change(map_before: float, map_after: float, directory: str | Path) -> str:
    if round(map_after, 2) >= round(map_before, 2):
        return f"mAP {map_before:.2f} before, and {map_after:.2f} after."
    return (
        f"mAP fell from {map_before:.2f} to {map_after:.2f}: "
        f"on this test split, {Path(directory, BURN_UP_FILE)} is the better model."
    )


def format_run_summary(results: Mapping[str, Any], directory: str | Path) -> str:
    """Format the `results` of `summarize_run` for the run in `directory`."""
    sections = [format_counts(results)]
    if results["domain_probe"]:
        sections.append(format_domain_probe(results["domain_probe"]))
    if results["mAP"] is None:
        sections.append("The target has no labelled test images, so it was not evaluated.")
    else:
        sections.append(format_results(results))
        if results["before"]:
            sections.append(format_map_change(results["before"]["mAP"], results["mAP"], directory))

    rows = [["final model", str(Path(directory, MODEL_FILE))]]
    if results["counts"]["before"]:
        rows.append(['"before" model', str(Path(directory, BURN_UP_FILE))])
    rows.append(["visualizations", str(Path(directory, PICTURES_DIRECTORY))])
    sections.append(format_table(rows, left_aligned=(0, 1)))
    return "\n\n".join(sections)
