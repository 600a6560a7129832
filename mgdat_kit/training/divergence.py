"""Detection of a run that diverges, or whose teacher produces no pseudo-labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mgdat_kit.settings import Settings
from mgdat_kit.utils.errors import InputError
from mgdat_kit.utils.logging import logger

SUPERVISED_LOSS_KEYS = ("sup_rpn_cls", "sup_rpn_reg", "sup_roi_cls", "sup_roi_reg")
MAX_CONSECUTIVE_SKIPS = 20
MAX_LOSS_GROWTH = 100  # relative to the larger of the first step's loss and TYPICAL_INITIAL_LOSS
TYPICAL_INITIAL_LOSS = 3.0  # the supervised loss of an untrained detector
FIRST_WARNING_STEP_COUNT = 100  # consecutive steps without pseudo-labels
WARNING_INTERVAL = 1000  # in steps


class DivergenceError(InputError):
    """The run has diverged, so its weights must not be saved."""


@dataclass
class DivergenceMonitor:
    """Checks each step's metrics. The field names are the keys of a checkpoint's "health"."""

    skipped: int = 0  # steps whose gradient was not finite
    skipped_in_a_row: int = 0
    silent_in_a_row: int = 0  # consecutive steps without pseudo-labels
    loss_limit: float = 0  # of the supervised loss; set by the first step
    in_doubt: bool = False  # The last loss was not finite, because of its batch or the weights.

    def check_step(self, step: int, metrics: Mapping[str, Any], settings: Settings) -> None:
        """Update the counters with the `metrics` of `step`, and raise `DivergenceError` or warn."""
        self.in_doubt = "loss" in metrics.get("skipped", ())
        if "skipped" in metrics:
            self.check_skipped_step(step, metrics["skipped"], settings)
        else:
            self.skipped_in_a_row = 0
            self.check_supervised_loss(step, metrics)
            self.check_pseudo_labels(metrics, settings)

    def check_skipped_step(
        self, step: int, non_finite_names: Sequence[str], settings: Settings
    ) -> None:
        self.skipped += 1
        self.skipped_in_a_row += 1
        logger.warning(
            f"step {step:,} was skipped ({self.skipped} so far); "
            f"not finite: {', '.join(non_finite_names)}"
        )
        # After the last step, no finite loss can show that the weights are intact.
        is_unverifiable = self.in_doubt and step == settings.iterations
        if self.skipped_in_a_row >= (2 if is_unverifiable else MAX_CONSECUTIVE_SKIPS):
            raise DivergenceError(
                f"{self.skipped_in_a_row} consecutive steps had a non-finite loss or gradient. "
                "Try a lower --lr, or --precision float32"
            )

    def check_supervised_loss(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Only the supervised terms have the same scale under every method and loss weight."""
        loss = sum(metrics.get(key, 0) for key in SUPERVISED_LOSS_KEYS)
        self.loss_limit = self.loss_limit or MAX_LOSS_GROWTH * max(loss, TYPICAL_INITIAL_LOSS)
        if loss > self.loss_limit:
            raise DivergenceError(
                f"the run diverged: its supervised loss is {loss:.3g} at step {step:,}. "
                "Try a lower --lr"
            )

    def check_pseudo_labels(self, metrics: Mapping[str, Any], settings: Settings) -> None:
        self.silent_in_a_row = self.silent_in_a_row + 1 if metrics.get("pseudo_labels") == 0 else 0
        if self.silent_in_a_row % WARNING_INTERVAL == FIRST_WARNING_STEP_COUNT:
            remedy = f"lower --threshold ({settings.threshold})"
            if not settings.start_from:
                remedy += f", or raise --burn-up ({settings.burn_up:,})"
            logger.warning(
                f"no pseudo-labels in {self.silent_in_a_row:,} steps, so the student is learning "
                f"that the target has no objects: {remedy}"
            )
