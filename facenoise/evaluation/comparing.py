"""Tests whether one model is clearly better than another on a benchmark."""

from typing import NamedTuple

import numpy as np

from facenoise.evaluation.pair_set import PairSet, linked_people
from facenoise.seeding import generator

_FARS = (0.001, 0.01, 0.1)  # The models are compared at the first of these rates that allows enough false accepts.
_LEAST_FALSE_ACCEPTS = 10
_RESAMPLES = 400
_MOST_MISMATCHES = 200_000  # A sample of this size is enough at these rates.


class Difference(NamedTuple):
    """The 95% intervals, in points, of how far the second model is ahead of the first."""

    far: str  # The false accept rate of `tar`, as a key of `Verification.tar_at_far`.
    tar: list[float]
    balanced_accuracy: list[float]

    def clear_signs(self) -> set[int]:
        """Return 1 for each interval that lies above 0, and −1 for each that lies below."""
        return {int(np.sign(low)) for low, high in (self.tar, self.balanced_accuracy) if low * high > 0}


def usual_far(pair_set: PairSet) -> float:
    """Return the lowest false accept rate, down to 0.001, that the benchmark measures well."""
    mismatches = np.count_nonzero(~pair_set.same)
    return next((far for far in _FARS if far * mismatches >= _LEAST_FALSE_ACCEPTS), _FARS[-1])


def difference(pair_set: PairSet, first: np.ndarray, second: np.ndarray) -> Difference:
    """Compare two models, given each one's (P,) cosines of the pairs.

    The pairs of one person succeed or fail together, so this bootstrap resamples people and not pairs.
    """
    rng = generator(0, "bootstrap")
    far = usual_far(pair_set)
    person = linked_people(pair_set.pairs, pair_set.same, int(pair_set.pairs.max()) + 1)
    people = int(person.max()) + 1
    mismatches = rng.permutation(np.flatnonzero(~pair_set.same))[:_MOST_MISMATCHES]
    used = np.concatenate([np.flatnonzero(pair_set.same), mismatches])
    same = pair_set.same[used]
    left, right = person[pair_set.pairs[used]].T
    orders = [np.argsort(-cosines[used], kind="stable") for cosines in (first, second)]

    gains = []
    for _ in range(_RESAMPLES):
        # This is the Bayesian bootstrap, whose weights are never 0, so every resample has pairs of both kinds.
        person_weights = rng.exponential(size=people)
        weights = person_weights[left] * np.where(same, 1, person_weights[right])
        before, after = (_figures(same[order], weights[order], far) for order in orders)
        gains.append(after - before)
    tar, balanced_accuracy = np.percentile(gains, [2.5, 97.5], axis=0).T.tolist()
    return Difference(str(far), tar, balanced_accuracy)


def _figures(same: np.ndarray, weights: np.ndarray, far: float) -> np.ndarray:
    """Return the TAR at `far` and the best balanced accuracy, in percent. The pairs have falling cosines."""
    true_accepts, false_accepts = (np.r_[0, np.cumsum(weights * kind)] for kind in (same, ~same))
    tars = true_accepts / true_accepts[-1]
    fars = false_accepts / false_accepts[-1]
    return 100 * np.array([tars[np.searchsorted(fars, far, "right") - 1], (tars + 1 - fars).max() / 2])
