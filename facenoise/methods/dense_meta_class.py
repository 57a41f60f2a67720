"""Finds the meta class of a classifier with few classes, estimates its share, and gives it training targets.

The *meta class* is Extended T's one class for all open-set images.
"""

import math

from scipy.optimize import linear_sum_assignment
from torch import Tensor

_LISTED_SHARE = 0.2  # This share of the samples, the most confident, is taken to hold no open-set image.
_ALIGNMENT_STEPS = 3  # The targets need only approach the expected counts, because the next batch corrects again.
_TINY = 1e-12


def meta_cluster(assigned: Tensor, labels: Tensor, classes: int, rule: str) -> int:
    """Return which of the c + 1 clusters in the (N,) `assigned` is the meta class. `rule` is the option `meta`."""
    clusters = classes + 1
    counts = (assigned * classes + labels).bincount(minlength=clusters * classes).view(clusters, classes).cpu()
    if rule == "smallest":
        return int(counts.sum(1).argmin())
    matched, _ = linear_sum_assignment(counts.numpy(), maximize=True)
    (unmatched,) = set(range(clusters)) - set(matched.tolist())
    return unmatched


def estimate_open_rate(logits: Tensor, labels: Tensor) -> float:
    """Estimate the share π of open-set images, from how often a label is among its image's least likely classes.

    A label is *unlikely* if the network ranks it in the lower half of the classes. A clean label hardly ever is, even
    for a weak network. An open-set image's label is unlikely by chance, and a listed image's label is unlikely only if
    it was flipped. So the whole set's rate is π·(the rate by chance) + (1 − π)·(the rate among listed images).

    Args:
        logits: (N, c) the logits of a network that has not memorised these labels.
        labels: (N,) the given labels.
    """
    samples, classes = logits.shape
    least_likely = logits.topk(classes // 2, largest=False).indices
    is_unlikely = (least_likely == labels[:, None]).any(1).float()
    label_shares = labels.bincount(minlength=classes) / samples
    by_chance = float(label_shares[least_likely].sum(1).mean())
    most_confident = logits.log_softmax(1).amax(1).topk(math.ceil(_LISTED_SHARE * samples)).indices
    among_listed = float(is_unlikely[most_confident].mean())
    if among_listed >= by_chance:  # The network has learned nothing.
        return 0.0
    return min(max((float(is_unlikely.mean()) - among_listed) / (by_chance - among_listed), 0.0), 1.0)


def soft_targets(logits: Tensor, columns: Tensor, prior: Tensor, steps: int = _ALIGNMENT_STEPS) -> Tensor:
    """Return the (B, c + 1) posteriors of the true classes, given each image and its label.

    By Bayes' rule, a target is proportional to g_i·T*_iy. A network that trains on such targets drifts, until a few
    classes take all samples. So the targets are then aligned by Sinkhorn's scaling: each class's total is moved to the
    count that the batch's labels lead one to expect.

    Args:
        logits: (B, c + 1) the logits of g.
        columns: (B, c + 1) each sample's T*_iy, which is the probability of its label y under each true class i.
        prior: (c + 1,) each class's share of the set.
        steps: The number of scaling steps.
    """
    log_columns = columns.clamp(min=_TINY).log()
    log_expected_counts = (prior.clamp(min=_TINY).log() + log_columns).log_softmax(1).logsumexp(0)
    log_targets = (logits + log_columns).log_softmax(1)
    for _ in range(steps):
        log_targets = (log_targets - log_targets.logsumexp(0) + log_expected_counts).log_softmax(1)
    return log_targets.exp()
