"""Decides whether a model can judge the labels that it was trained on.

A model that has memorised its labels accepts the wrong ones, and flags hard faces instead. Only held-out images can
reveal that: if nothing was memorised, they are flagged about as often as the training images.
"""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import CLEAN
from facenoise.data.split import split_validation
from facenoise.distributed import gather_json, is_main
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.weights.provenance import TrainedOn, trained_on

# Held-out images may be flagged this much more often. Memorising then hides at most a fifth of the wrong labels.
_MOST_EXCESS = 0.25
# This difference in rates is always allowed, because a good audit flags about this share of a clean set.
_SLACK = 0.002
_CURE = "Audit with a model that was trained on other data."


@dataclass(frozen=True)
class OwnTraining:
    """Describes how the model that judges N images was trained on those same images.

    Attributes:
        trained: The positions, among the labelled images, of those that it was trained on. The others were held out.
        probabilities: (len(trained), 3) the noise probabilities that the method estimated during training, if it kept
            them.
        settled: Whether those probabilities were reliable.
    """

    trained: np.ndarray
    probabilities: Tensor | None = None
    settled: bool = True


def own_training(model: Path, data: Dataset) -> OwnTraining | None:
    """Return which of the images `model` was trained on, if it comes from a run on this data or on much of it."""
    own_record = trained_on(model) if is_main() else None
    record = gather_json(own_record and asdict(own_record))[0]
    if not record:
        return None
    run = TrainedOn(**record)
    labelled = data.labelled_part()  # A run leaves out the images that have no label.
    trained = (
        split_validation(labelled.labels, run.validation, run.seed)[0] if run.validation else np.arange(len(labelled))
    )
    if labelled.select(trained).fingerprint() == run.fingerprint:
        return OwnTraining(trained)
    # In an edited copy of the set, the images that were held out cannot be told from the others.
    has_seen_much = is_main() and run.has_seen_much_of(data.images.contents.checksums)
    return OwnTraining(np.arange(len(labelled))) if gather_json(has_seen_much)[0] else None


def allow_for_memorising(estimate: LabelEstimate, training: OwnTraining) -> tuple[LabelEstimate, str | None]:
    """Return the best available estimate, and the reason not to act on it, if there is one.

    The finished model's estimate is used if the model has not memorised the labels. Otherwise the probabilities from
    during training replace it.
    """
    trained = torch.from_numpy(training.trained).to(estimate.p_clean.device)
    doubt = _held_out_doubt(estimate, trained)
    if doubt is None:
        return estimate, None
    if training.probabilities is None:
        return estimate, f"{doubt} {_CURE}"
    unsettled = f"During training, the model could not yet tell hard faces from wrong labels. Train for longer. {_CURE}"
    return _with_earlier(estimate, trained, training.probabilities), None if training.settled else unsettled


def _held_out_doubt(estimate: LabelEstimate, trained: Tensor) -> str | None:
    """Return why the held-out images do not rule out memorising, or None if they do."""
    is_trained = torch.zeros_like(estimate.checked).index_fill_(0, trained, True)
    is_flagged = estimate.noise_types != CLEAN
    held_out = is_flagged[estimate.checked & ~is_trained].float()
    if not len(held_out):
        return "The model was trained on these images, and none is known to have been held out to test for memorising."

    trained_rate = float(is_flagged[estimate.checked & is_trained].float().mean())
    # This is Agresti and Coull's upper confidence bound, which holds for few images and for rates near 0.
    count = len(held_out) + 4
    rate = (float(held_out.sum()) + 2) / count
    at_most = rate + 2 * math.sqrt(rate * (1 - rate) / count)
    if at_most <= (1 + _MOST_EXCESS) * trained_rate + _SLACK:
        return None
    return (
        f"The model was trained on these labels, and may have memorised them: it flags {trained_rate:.1%} of the "
        f"images that it saw, and {float(held_out.mean()):.1%} of the {len(held_out):,} that were held out."
    )


def _with_earlier(estimate: LabelEstimate, trained: Tensor, earlier: Tensor) -> LabelEstimate:
    """Return `estimate` with the `earlier` probabilities of the `trained` images.

    A label moves only if both estimates doubt it.
    """
    probabilities = estimate.probabilities
    probabilities[trained] = earlier.to(probabilities)
    p_clean, p_closed, p_open = probabilities.unbind(1)
    p_nearest = estimate.p_nearest.minimum(1 - p_clean)
    # The finished model may recognise a face that it could not yet recognise during training.
    newly_placed = (p_nearest - p_closed).clamp(min=0)
    return replace(
        estimate,
        p_clean=p_clean,
        p_closed=p_closed + newly_placed,
        p_open=(p_open - newly_placed).clamp(min=0),
        p_nearest=p_nearest,
    )
