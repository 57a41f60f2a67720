"""Everything that a run must remember to carry on exactly where it stopped."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class State:
    """With the method's and the optimiser's `state_dict`, this is a checkpoint."""

    round: int = 0
    step: int = 0
    prepared: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)  # One record for each finished round.
    figures: dict[str, float] = field(default_factory=dict)  # What this round's `prepare` logged.
    totals: dict[str, Tensor] = field(default_factory=dict)  # Sums of this round's loss terms.
    seconds: float = 0.0  # Spent on this round.
    best: dict[str, Any] | None = None  # Of the latest stage that asked: its name, accuracy and weights.

    def finish_round(self, record: dict[str, Any]) -> None:
        self.history.append(record)
        self.round += 1
        self.step = 0
        self.prepared = False
        self.figures = {}
        self.totals = {}
        self.seconds = 0.0

    def offer_best(self, stage: str, accuracy: float, samples: int, method: torch.nn.Module) -> None:
        """Keep the latest epoch that is within a standard error of the best: a smaller gap is luck."""
        earlier = self.best["accuracy"] if self.best and self.best["stage"] == stage else 0
        top = max(accuracy, earlier)
        standard_error = (top * (1 - top) / samples) ** 0.5
        if accuracy >= top - standard_error:
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in method.state_dict().items()}
            self.best = {"stage": stage, "accuracy": top, "weights": weights}
