"""The loop's state, which a run needs in order to resume exactly where it stopped."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class State:
    """The loop's position and history. A checkpoint is this plus the method's and the optimisers' states."""

    round: int = 0
    step: int = 0
    prepared: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)  # There is one record for each finished round.
    figures: dict[str, float] = field(default_factory=dict)  # This round's `prepare` logged these figures.
    totals: dict[str, Tensor] = field(default_factory=dict)  # Each loss term is summed over this round's steps.
    trains_head: bool = True  # This is false if the round's loss leaves out the class centres.
    seconds: float = 0.0  # This is the time spent on this round so far.
    # The best epoch of the latest stage with `keep_best`: the stage's name, the accuracy and the weights.
    best: dict[str, Any] | None = None

    def finish_round(self, record: dict[str, Any]) -> None:
        self.history.append(record)
        self.round += 1
        self.step = 0
        self.prepared = False
        self.figures = {}
        self.totals = {}
        self.seconds = 0.0

    def offer_best(self, stage: str, accuracy: float, samples: int, method: torch.nn.Module) -> None:
        """Keep the method's weights if `accuracy` is within one standard error of the stage's best.

        The later epoch wins such a near tie, because so small a gap may be chance.
        """
        earlier = self.best["accuracy"] if self.best and self.best["stage"] == stage else 0
        top = max(accuracy, earlier)
        standard_error = (top * (1 - top) / samples) ** 0.5
        if accuracy >= top - standard_error:
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in method.state_dict().items()}
            self.best = {"stage": stage, "accuracy": top, "weights": weights}
