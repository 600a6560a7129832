"""Inference on images of any size. Evaluation, visualization and detect.py all use it."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from faster_rcnn import MIN_DETECTION_SCORE
from mgdat_kit.checkpoint import TrainedModel, load_trained_model
from mgdat_kit.data.resize_policy import MAX_SCALE, MIN_SCALE, GsdMonitor, ResizeParams
from mgdat_kit.inference.batching import Predictor
from mgdat_kit.inference.counting import find_counted_indices
from mgdat_kit.inference.image_job import ImageJob, Tile
from mgdat_kit.inference.result import DetectionResult, InMemorySample
from mgdat_kit.structures import Detections, Sample
from mgdat_kit.tiles import tile_to_image_coordinates
from mgdat_kit.utils import distributed
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger
from mgdat_kit.utils.prefetch import get_default_worker_count, prefetch, read_ahead


class Detector:
    """A trained model: `Detector("runs/my-run")("scene.tif")` returns the scene's detections.

    Args:
        run: a run directory, a checkpoint, a model.pt or a loaded model.
        scale: the resize factor from image pixels to model pixels. By default, the model's resize
            policy chooses it for each image.
        bands: the 1-based red, green and blue bands of rasters. By default, the run's.
        zooms: test-time augmentation, as multiples of the resize factor. By default, the run's.
        quiet: do not log resize factors.
        threshold: return what detect.py counts: one box per object, with at least this score. By
            default, return every detection above MIN_DETECTION_SCORE, as evaluation needs.
        device: "auto", "cpu" or "cuda". A loaded model stays on its device.
        gsd: the GSD in m/px of the images that state none; 0 if unknown.
        cuda_graphs: "auto", "on" or "off".
    """

    def __init__(
        self,
        run: str | Path | TrainedModel,
        scale: float | None = None,
        bands: Sequence[int] | None = None,
        zooms: Sequence[float] | None = None,
        quiet: bool = False,
        *,
        threshold: float | None = None,
        device: str = "auto",
        gsd: float = 0,
        cuda_graphs: str = "auto",
    ) -> None:
        if scale is not None and not MIN_SCALE <= scale <= MAX_SCALE:
            raise InputError(f"--scale must be from {MIN_SCALE} to {MAX_SCALE}, not {scale}")
        if not all(0.1 <= zoom <= 10 for zoom in zooms or ()):
            raise InputError(f"--test-zoom must be from 0.1 to 10, not {zooms}")
        if threshold is not None and not MIN_DETECTION_SCORE <= threshold <= 1:
            raise InputError(f"threshold must be from {MIN_DETECTION_SCORE} to 1, not {threshold}")
        if not 0 <= gsd < math.inf:
            raise InputError(f"--gsd must be a positive number of metres per pixel, not {gsd}")
        if cuda_graphs not in ("auto", "on", "off"):
            raise InputError(f"--cuda-graphs must be auto, on or off, not {cuda_graphs!r}")
        trained_model = run if isinstance(run, TrainedModel) else load_trained_model(run, device)
        self.trained_model, self.classes = trained_model, trained_model.classes
        self.scale, self.threshold, self.gsd = scale, threshold, gsd
        self.bands = bands or trained_model.settings["bands"]
        self.zooms = zooms or trained_model.zooms
        self.predictor = Predictor(
            trained_model.model, trained_model.dtype, self.zooms, cuda_graphs
        )
        self.quiet = quiet or not distributed.is_main_process()
        self.logged_resize_kinds: set[tuple[str, int]] = set()
        self.gsd_monitor = None
        if not (self.quiet or scale):
            self.gsd_monitor = GsdMonitor(trained_model.resize_policies, default_gsd=gsd)

    def __call__(self, image: str | Path | Image.Image | np.ndarray) -> DetectionResult:
        """Detect the objects in a file, a Pillow image or an (H, W, 3) uint8 RGB array.

        The boxes are (x1, y1, x2, y2) in the image's pixels.
        """
        if isinstance(image, str | Path):
            sample = self.make_sample(Path(image))
        else:
            sample = InMemorySample(image)
        [job] = self.predict_locally([sample])
        detections = job.merge_detections()
        if self.threshold is not None:
            detections = detections[find_counted_indices(detections, self.threshold)]
        return DetectionResult(
            detections.boxes, detections.labels, detections.scores, self.classes, sample
        )

    def make_sample(self, path: Path) -> Sample:
        return Sample(path.stem, path, path, bands=self.bands)

    def predict_images(self, samples: Sequence[Sample]) -> Iterator[ImageJob]:
        """Yield each sample's finished job, in order. An unreadable image's job has `error` set.

        Under torchrun, every process must iterate over the same `samples` to the end. Each runs
        the model on its share, and receives all the jobs.
        """
        world_size = distributed.get_world_size()
        if world_size == 1:
            yield from self.predict_locally(samples)
            return
        local_jobs = self.predict_locally(samples[distributed.get_rank() :: world_size])
        for start in range(0, len(samples), world_size):
            for index, job in enumerate(distributed.all_gather(next(local_jobs, None)), start):
                if job is not None:  # In the last round, some processes have no image.
                    self.log_resize_factor(samples[index].name, job)
                    yield job

    def predict_locally(self, samples: Sequence[Sample]) -> Iterator[ImageJob]:
        """`predict_images` in this process alone."""
        pending_jobs: deque[ImageJob] = deque()

        def iterate_tiles() -> Iterator[Tile]:
            worker_count = get_default_worker_count(self.predictor.device)
            started_jobs = prefetch(self.start_job, samples, worker_count)
            for sample, (job, tiles) in zip(samples, started_jobs, strict=True):
                self.log_resize_factor(sample.name, job)
                pending_jobs.append(job)
                yield from tiles

        tiles = read_ahead(iterate_tiles(), depth=16)
        results = self.predictor(tiles, lambda key: key[0].proposal_multiplier)
        disable = None if distributed.is_main_process() else True  # None: unless on a terminal
        with tqdm(
            desc="detecting", total=len(samples), unit="image", leave=False, disable=disable
        ) as progress_bar:
            for (job, region, size), detections in results:
                while pending_jobs[0] is not job:
                    progress_bar.update()
                    yield pending_jobs.popleft()
                job.tile_detections[region] = tile_to_image_coordinates(detections, region, size)
                if len(job.regions) > 1:
                    tile_number = len(job.tile_detections)
                    progress_bar.set_postfix_str(f"tile {tile_number:,} of {len(job.regions):,}")
        yield from pending_jobs

    def start_job(self, sample: Sample) -> tuple[ImageJob, Iterable[Tile]]:
        """Return the job of `sample` and its tiles. A single tile is read now, several lazily."""
        try:
            with sample.open() as reader:
                job = ImageJob(reader.size, sample.gsd or reader.gsd)
        except InputError as error:
            return ImageJob(error=error), []
        if self.scale:
            resize_params = ResizeParams(self.scale, "set by --scale")
        else:
            gsd = job.gsd or self.gsd
            resize_params = self.trained_model.get_resize_params(sample.image, job.size, gsd)
        job.plan_tiles(resize_params, self.trained_model.settings["size"])
        tiles = job.read_tiles(sample, max(self.zooms))
        return job, tiles if len(job.regions) > 1 else list(tiles)

    def log_resize_factor(self, image_name: str, job: ImageJob) -> None:
        """Log the resize factor of `job`, unless one with the same reason was logged before."""
        if self.quiet or job.resize_params is None:
            return
        if self.gsd_monitor:
            self.gsd_monitor.observe(job.gsd)
        factor, reason, resize_short_side = job.resize_params
        # Each image may have its own GSD, so factors are grouped by octave.
        octave = 0 if resize_short_side else round(math.log2(factor))
        kind = re.sub(r"[\d.]+", "", reason), octave
        if kind not in self.logged_resize_kinds:
            self.logged_resize_kinds.add(kind)
            remedy = "" if self.scale else ". Override with --scale"
            logger.info(f"{image_name}: resize factor {factor:.3g} ({reason}){remedy}")


def detect_samples(
    model: TrainedModel | Detector, samples: Sequence[Sample]
) -> list[Detections | None]:
    """Return each sample's detections, or None if its image is missing or unreadable.

    Under torchrun, every process must call it with the same `samples`.
    """
    detector = model if isinstance(model, Detector) else Detector(model, quiet=True)

    def get_aspect_ratio(index: int) -> float:
        width, height = samples[index].size
        return width / max(1, height)

    # Only consecutive images of the same shape share a batch.
    indices = [index for index, sample in enumerate(samples) if sample.image]
    indices.sort(key=get_aspect_ratio)
    jobs = detector.predict_images([samples[index] for index in indices])
    detections_per_sample: list[Detections | None] = [None] * len(samples)
    for index, job in zip(indices, jobs, strict=True):
        if job.error is None:
            detections_per_sample[index] = job.merge_detections()
        elif distributed.is_main_process():
            logger.warning(f"{job.error}. Its objects count as false negatives.")
    return detections_per_sample
