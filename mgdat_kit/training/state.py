"""The state of a training run: everything that its checkpoint stores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from mgdat_kit.checkpoint import TrainedModel
from mgdat_kit.settings import Settings
from mgdat_kit.training.divergence import DivergenceMonitor


@dataclass
class TrainingState:
    settings: Settings
    metadata: Mapping[str, Any]  # the checkpoint's entries that are constant during a run
    models: Any  # train.Models
    optimizer: torch.optim.Optimizer
    monitor: DivergenceMonitor
    step: int  # the last finished step, counted from 1
    selected_zooms: tuple[float, ...] = ()  # set after the last step, without --test-zoom

    def build_checkpoint(self) -> dict[str, Any]:
        """Return the checkpoint of `step`. Its tensors share memory with the models."""
        return {
            **self.metadata,
            "student": self.models.student.state_dict(),
            "teacher": self.models.teacher.state_dict(),
            "method": self.models.method.state_dict(),
            "momentum": self.optimizer.state_dict()["state"],
            "scaler": self.models.precision.scaler.state_dict(),
            "step": self.step,
            "selected_zooms": self.selected_zooms,
            "health": asdict(self.monitor),
        }

    def build_trained_model(self) -> TrainedModel:
        """Return a copy of the teacher or, during burn-up, of the student."""
        return TrainedModel(self.build_checkpoint(), self.settings.device)
