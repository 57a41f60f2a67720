"""Detects a run whose embeddings collapse, or that learns nothing. The loss can fall in both cases."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.engine.feed import Feed
from facenoise.networks.net import Net
from facenoise.recipe import Recipe
from facenoise.seeding import generator

# The number of training images that are measured, which are the same in every epoch. With 512 images, `label_auc` has a
# standard error of 0.013.
_SAMPLES = 512
# Logits are computed for this many samples at a time, because they cover all classes even with Partial FC.
_LOGITS_AT_ONCE = 64
# Embeddings that use fewer directions than this have collapsed. On noisy-celebs, collapsed runs stay under 3.1, and
# healthy runs start over 5.
_COLLAPSED_UNDER = 4.0
# Few classes need few directions. So the threshold is at most this share of the directions that the classes could span.
_COLLAPSED_SHARE = 0.25
_CHANCE_UNDER = 0.55  # A `label_auc` under this counts as chance. It is four standard errors above 0.5.
_PATIENCE = 200  # A fault must last for this many steps, because a new network shows both faults briefly.


@torch.no_grad()
def measure_health(net: Net, feed: Feed, seed: int) -> dict[str, float]:
    """Return the figures that `diagnose` reads, and the head's scale if it is learned.

    All ranks must call this, with the network in eval mode.
    """
    count = len(feed.labels)
    ids = np.sort(generator(seed, "health").choice(count, min(count, _SAMPLES), replace=False))
    features = feed.score(lambda batch: net.features(batch.images), ids)
    labels = feed.labels[ids]
    scores = [net.head(rows).take(labels.repeat(len(rows), 1)) for rows in features.split(_LOGITS_AT_ONCE)]
    figures = {"directions": directions(F.normalize(features)), "label_auc": label_auc(torch.cat(scores), labels)}
    if isinstance(net.head.scale, Tensor):
        figures["head_scale"] = float(net.head.scale)
    return figures


def directions(embeddings: Tensor) -> float:
    """Return how many directions the (n, d) `embeddings` use.

    This is the participation ratio (Σλ)² / Σλ² of their covariance's eigenvalues. It is k for an even spread over k
    axes, and 0 if all embeddings are equal.
    """
    shifted = embeddings - embeddings[0]  # Equal rows become exactly 0, and leave no rounding error.
    centred = (shifted - shifted.mean(0)).double()
    scatter = centred.T @ centred
    sum_of_squares = float(scatter.square().sum())
    return float(scatter.diagonal().sum()) ** 2 / sum_of_squares if sum_of_squares else 0.0


def label_auc(scores: Tensor, labels: Tensor) -> float:
    """Return how often a sample scores higher for its given label than for another sample's label.

    Chance is 0.5, however uneven the class sizes are. The log calls this figure "fit".

    Args:
        scores: (n, n) logits. Entry [i, j] is the logit of sample i for the label of sample j.
        labels: (n,) the given labels.
    """
    differs = labels[:, None] != labels
    wins_less_losses = ((scores.diagonal()[:, None] - scores).sign() * differs).sum()
    return (1 + float(wins_less_losses / differs.sum().clamp(min=1))) / 2


def diagnose(history: Sequence[dict[str, Any]], recipe: Recipe, classes: int) -> str | None:
    """Return a message with the run's problem and its cure, or None if the end of `history` looks healthy."""
    measured = [record for record in history if "directions" in record["figures"]]
    width = recipe.model.embedding_size
    fewest = min(_COLLAPSED_UNDER, _COLLAPSED_SHARE * min(classes - 1, width))
    head = recipe.head

    if head.kind != "linear" and _persists(measured, lambda figures: figures["directions"] < fewest):
        cure = "Halve head.scale" if head.learn_scale else "Set head.learn_scale=true"
        return (
            f"The embeddings have collapsed: they use {measured[-1]['figures']['directions']:.1f} of {width} "
            f"directions, too few to tell people apart. The scale is too high for these labels. {cure} in a new run."
        )
    if _persists(measured, lambda figures: figures.get("label_auc", 1) < _CHANCE_UNDER):
        return (
            "The network is learning nothing: it scores an image's own label no higher than other labels. Check with "
            "`facenoise inspect` that the labels go with the images. If they do, change schedule.lr in a new run."
        )
    return None


def _persists(records: Sequence[dict[str, Any]], is_faulty: Callable[[dict[str, float]], bool]) -> bool:
    """Return whether the latest records show the fault without a break for `_PATIENCE` steps."""
    steps = 0
    for record in reversed(records):
        if not is_faulty(record["figures"]):
            break
        steps += record["steps"]
    return steps >= _PATIENCE
