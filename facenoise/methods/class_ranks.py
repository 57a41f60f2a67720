"""Ranks samples within their class."""

from torch import Tensor


def rank_in_class(values: Tensor, labels: Tensor) -> Tensor:
    """Return the (N,) rank of each of the (N,) `values` among the values with the same label.

    The lowest value has rank 0. Equal values keep their order.
    """
    by_value = values.argsort(stable=True)
    by_class_then_value = by_value[labels[by_value].argsort(stable=True)]
    sizes = labels.bincount()
    class_starts = sizes.cumsum(0) - sizes
    return by_class_then_value.argsort() - class_starts[labels]
