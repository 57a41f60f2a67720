"""Builds the rounds of one stage of a method's plan."""

from collections.abc import Callable
from typing import Any

from facenoise.plugin import Round, Run


def stage(
    name: str, epochs: range, *, prepare: Callable[[Run], None] | None = None, every: int | None = None, **shared: Any
) -> list[Round]:
    """Return a round for each of the `epochs`.

    Args:
        name: The stage's name.
        epochs: The stage's positions in the run.
        prepare: A function that runs before the stage's first epoch.
        every: The number of epochs after which `prepare` runs again. By default it runs only once.
        shared: The other fields of each `Round`, such as `optim` and `loss`.
    """
    prepared = epochs[::every] if every else epochs[:1]
    return [
        Round(stage=name, epoch=epoch, prepare=prepare if epoch in prepared else None, **shared) for epoch in epochs
    ]
