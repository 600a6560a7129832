"""Train a detector on a labelled source and adapt it to an unlabelled target.

    python train.py --source nwpu --target dior

`Models.forward` computes a step's loss, `make_update` applies the step, and `train` is the loop.
`settings` holds the flags that --help lists. Their defaults are the paper's section 4.2: SGD with a
learning rate of 0.00125 for 24,000 steps, the first 4,000 of them burn-up, on 2 images per domain.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mgdat_kit  # noqa: F401 (configures OpenMP, so it must precede torch)

# isort: split
import torch
from torch import Tensor, nn

import data
import mgdat
from evaluate import evaluate_model
from faster_rcnn import FasterRCNN
from mgdat import Log, Views
from mgdat_kit.augment import keep_weak_views, strong_view
from mgdat_kit.methods import make_method
from mgdat_kit.modeling.build import Architecture, make_student
from mgdat_kit.modeling.compilation import compile_modules, should_compile
from mgdat_kit.settings import Settings
from mgdat_kit.training.checkpointing import Checkpointer
from mgdat_kit.training.command_line import parse_settings
from mgdat_kit.training.divergence import DivergenceMonitor
from mgdat_kit.training.pseudo_label_visualization import PseudoLabelVisualizer
from mgdat_kit.training.resume import load_initial_state, resolve_settings
from mgdat_kit.training.run_directory import check_run_directory, open_run_directory
from mgdat_kit.training.sampler import Batch
from mgdat_kit.training.state import TrainingState
from mgdat_kit.training.summary import (
    compute_current_map,
    finalize_model,
    format_run_summary,
    has_test_labels,
    summarize_run,
)
from mgdat_kit.utils import distributed
from mgdat_kit.utils.cuda_graphs import CudaGraphRunner
from mgdat_kit.utils.device import MixedPrecision, configure_allocator, select_device, to_floats
from mgdat_kit.utils.errors import exit_on_user_error

MAX_GRADIENT_NORM = 10.0


class Models(nn.Module):
    """The student, the teacher, and the method, which holds the discriminators.

    Without `pretrained`, --weights is not loaded, since a checkpoint will replace the weights.
    """

    def __init__(
        self, settings: Settings, num_classes: int, device: torch.device, pretrained: bool = True
    ) -> None:
        super().__init__()
        torch.manual_seed(settings.seed)
        self.settings, self.device = settings, device
        self.precision = MixedPrecision(device, settings.precision)
        augment = functools.partial(
            strong_view,
            random_erasing=settings.random_erasing,
            sensor_augmentation=settings.sensor_augmentation,
        )
        self.strong_view: Callable[..., Tensor] = augment if settings.strong else nn.Identity()
        weights = settings.weights if pretrained else "none"
        self.student = make_student(
            Architecture.from_settings(vars(settings)), num_classes, weights
        )
        self.student.backbone.stem.requires_grad_(settings.weights == "none")
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.method = make_method(self.student, vars(settings))  # mgdat.MGDAT by default
        self.to(device).to(memory_format=torch.channels_last)

    def forward(self, source: Batch, target: Batch | None, progress: Tensor) -> tuple[Tensor, Log]:
        """Return one step's loss and its terms.

        `target` is None during burn-up. `progress` is the finished fraction of the adaptation.
        """
        if target is None:
            images = source.images
            if self.settings.strong_burn_up:
                images = self.augment_source(images)
            return mgdat.burn_up_loss(self.student, images, source.truth)
        source_views = Views(source.images, self.augment_source(source.images), source.truth)
        target_views = Views(target.images, self.strong_view(target.images), target.truth)
        return self.method(self.student, self.teacher, source_views, target_views, progress)

    def augment_source(self, images: Tensor) -> Tensor:
        """Return the student's view of source `images`: strong, or at random left weak."""
        probability = self.settings.weak_source_probability
        return keep_weak_views(images, self.strong_view(images), probability)

    def end_burn_up(self) -> None:
        """Copy the student's weights into the teacher, and into any detector of the method."""
        for model in (self.teacher, *self.method.children()):
            if isinstance(model, FasterRCNN):
                model.load_state_dict(self.student.state_dict())


def get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def make_optimizer(models: Models) -> torch.optim.Optimizer:
    """Return an optimizer with two parameter groups: the student's, then the method's."""
    groups = [
        {"params": get_trainable_parameters(model)} for model in (models.student, models.method)
    ]
    if models.settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    return torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-4, fused=True)


def compute_learning_rate(step: int, settings: Settings) -> float:
    """Return the learning rate of `step`, counted from 1.

    It rises linearly during --warm-up, and decays linearly in the last --cool-down of each stage.
    """
    stage_start, stage_end = 0, settings.burn_up
    if step > settings.burn_up:
        stage_start, stage_end = settings.burn_up, settings.iterations
    decay_step_count = settings.cool_down * (stage_end - stage_start)
    decay = (stage_end + 1 - step) / decay_step_count if decay_step_count else 1
    return settings.lr * min(1, step / settings.warm_up, decay)


def make_update(
    models: Models, optimizer: torch.optim.Optimizer
) -> Callable[[int, Batch, Batch | None], dict[str, Any]]:
    """Return `update(step, source, target)`, which applies one step and returns its metrics.

    A step with a non-finite gradient changes no weight, and returns only "skipped": the names of
    the non-finite metrics.
    """
    settings, device, precision = models.settings, models.device, models.precision
    student, teacher = models.student, models.teacher
    parameters = get_trainable_parameters(models)
    if should_compile(settings.compile, device, settings.iterations):
        compile_modules(models)
        models.strong_view = torch.compile(models.strong_view, dynamic=False)
    forward = distributed.wrap_ddp(models)
    # A tensor, since a CUDA graph would capture a float as a constant.
    progress = torch.zeros((), dtype=torch.float64, device=device)

    @functools.partial(CudaGraphRunner, mode=settings.cuda_graphs)
    def forward_and_backward(source: Batch, target: Batch | None) -> Log:
        optimizer.zero_grad(set_to_none=False)  # All CUDA graphs must write to the same tensors.
        with precision.autocast():
            loss, log = forward(source, target, progress)
        precision.scale_loss(loss).backward()
        return {name: value.detach() for name, value in ({"loss": loss} | log).items()}

    def update(step: int, source: Batch, target: Batch | None) -> dict[str, Any]:
        distributed.seed_step(device, settings.seed, step)
        adaptation_step_count = max(1, settings.iterations - settings.burn_up)
        progress.fill_((step - settings.burn_up - 1) / adaptation_step_count)
        log = forward_and_backward(source, target)
        distributed.average_in_place([*log.values(), *models.method.buffers()])
        precision.unscale(optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        metrics = to_floats(log | {"gradient_norm": gradient_norm})
        if math.isfinite(metrics["gradient_norm"]):
            metrics["lr"] = compute_learning_rate(step, settings)
            student_group, method_group = optimizer.param_groups
            student_group["lr"] = metrics["lr"]
            method_group["lr"] = metrics["lr"] * settings.discriminator_lr
            optimizer.step()
            if step > settings.burn_up:
                mgdat.update_teacher(teacher.parameters(), student.parameters(), settings.ema)
        else:
            metrics = {"skipped": [name for name in metrics if not math.isfinite(metrics[name])]}
        if step == settings.burn_up:
            models.end_burn_up()
        return metrics

    return update


def train(
    settings: Settings, resume: bool = False, stop_step: int | None = None
) -> dict[str, Any] | None:
    """Train, evaluate and return the contents of results.json.

    With `stop_step`, stop and save after that step. The result is then None, as it is on every
    rank but 0 under torchrun.
    """
    # Build
    check_run_directory(Path(settings.out), resume)
    device = select_device(settings.device)
    initial_state = load_initial_state(settings, resume)  # a checkpoint, with --resume or --from
    task = data.load_task(
        settings, initial_state.classes, initial_state.class_map, initial_state.model_gsd
    )
    task = initial_state.restore_task(task)
    models = Models(settings, len(task.classes), device, pretrained=not initial_state.has_weights)
    optimizer = make_optimizer(models)
    initial_state.restore_models(models, optimizer)
    if initial_state.scaler_state:
        models.precision.scaler.load_state_dict(initial_state.scaler_state)
    update = make_update(models, optimizer)
    monitor = DivergenceMonitor(**initial_state.health)
    metadata = initial_state.build_metadata(task)
    state = TrainingState(settings, metadata, models, optimizer, monitor, initial_state.step)
    last_step = stop_step or settings.iterations
    steps = range(state.step + 1, last_step + 1)
    eval_interval = settings.eval_every if has_test_labels(task.target) else 0

    with open_run_directory(state, task, resume) as run_directory:
        # Loop
        checkpointer = Checkpointer(state, run_directory, last_step)
        visualizer = PseudoLabelVisualizer(state, run_directory)
        with checkpointer.guard_loop():
            for step, source, target in data.iterate_batches(settings, task, steps, device):
                metrics = update(step, source, target)
                state.step = step
                if eval_interval and step % eval_interval == 0:
                    metrics["mAP"] = compute_current_map(state, task.target, evaluate_model)
                run_directory.log_metrics(step, metrics)
                monitor.check_step(step, metrics, settings)
                visualizer.observe_batch(target, metrics)
                if checkpointer.save_if_due():
                    visualizer.save_visualization()
        if stop_step:
            return None

        # Evaluate
        run_directory.close_progress_bar()
        finalize_model(state, task.target, run_directory)
        return summarize_run(state, task, run_directory, evaluate_model)


def main(argv: Sequence[str] | None = None) -> None:
    overrides, resume = parse_settings(argv)
    settings = resolve_settings(overrides, resume)
    configure_allocator()
    with distributed.join_process_group(settings.device):
        results = train(settings, resume)
    if results:
        print(format_run_summary(results, settings.out))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
