"""Notices a run whose embeddings collapse, or that learns nothing. The loss shows neither: it falls in both."""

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

_SAMPLES = 512  # Training images, the same in every epoch. On so many, `label_auc` has a standard error of 0.013.
_LOGITS_AT_ONCE = 64  # Samples. Their logits are of all classes, even where Partial FC spares a step that.
_COLLAPSED_UNDER = 4.0  # Directions. On noisy-celebs collapsed runs stay under 3.1, and sound ones start over 5.
_COLLAPSED_SHARE = 0.25  # Of the directions that the classes could span, if that is less: few classes need few.
_CHANCE_UNDER = 0.55  # Of `label_auc`: four standard errors over a half.
_PATIENCE = 200  # Steps that a fault must last, since a new network shows both for a moment.


@torch.no_grad()
def measure_health(net: Net, feed: Feed, seed: int) -> dict[str, float]:
    """The figures that `diagnose` reads, and the head's scale if it is learned. All ranks call this, in eval mode."""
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
    """How many directions the (n, d) `embeddings` use: their covariance's participation ratio, (Σλ)² / Σλ².

    It is k for an even spread over k axes, and 0 if all are the same.
    """
    shifted = embeddings - embeddings[0]  # So that equal rows leave no rounding error to be measured.
    centred = (shifted - shifted.mean(0)).double()
    scatter = centred.T @ centred
    sum_of_squares = float(scatter.square().sum())
    return float(scatter.diagonal().sum()) ** 2 / sum_of_squares if sum_of_squares else 0.0


def label_auc(scores: Tensor, labels: Tensor) -> float:
    """How often a sample's own label outscores another sample's. Chance is a half, however uneven the classes are.

    Args:
        scores: (n, n) the logit of each row's sample, for the label of each column's.
        labels: (n,) the given labels.
    """
    differs = labels[:, None] != labels
    wins_less_losses = ((scores.diagonal()[:, None] - scores).sign() * differs).sum()
    return (1 + float(wins_less_losses / differs.sum().clamp(min=1))) / 2


def diagnose(history: Sequence[dict[str, Any]], recipe: Recipe, classes: int) -> str | None:
    """What is wrong with a run as its `history` ends, with the cure; or None if nothing is."""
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
    if _persists(measured, lambda figures: figures["label_auc"] < _CHANCE_UNDER):
        return (
            "The network is learning nothing: it scores an image's own label no higher than other labels. Check with "
            "`facenoise inspect` that the labels go with the images. If they do, change schedule.lr in a new run."
        )
    return None


def _persists(records: Sequence[dict[str, Any]], is_faulty: Callable[[dict[str, float]], bool]) -> bool:
    """Whether the fault shows in the latest records, without a break, for `_PATIENCE` steps."""
    steps = 0
    for record in reversed(records):
        if not is_faulty(record["figures"]):
            break
        steps += record["steps"]
    return steps >= _PATIENCE
