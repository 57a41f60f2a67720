"""Ranks within a class."""

from torch import Tensor


def rank_in_class(values: Tensor, labels: Tensor) -> Tensor:
    """(N,) the rank of each of the (N,) `values` among those with its label, from 0 for the lowest."""
    by_value = values.argsort(stable=True)
    by_class_then_value = by_value[labels[by_value].argsort(stable=True)]
    sizes = labels.bincount()
    class_starts = sizes.cumsum(0) - sizes
    return by_class_then_value.argsort() - class_starts[labels]
