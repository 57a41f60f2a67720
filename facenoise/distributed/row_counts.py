"""Remembers how many rows each rank brings to a step's gathers, so that the ranks need not ask each other again."""

from collections.abc import Iterator
from contextlib import contextmanager

from facenoise.distributed.collectives import counts_from, exchange_counts, rank
from facenoise.errors import require


class RowCounts:
    """For the steps of one round. The ranks ask each other until two steps in a row have the same counts."""

    def __init__(self) -> None:
        self._last_step: list[list[int]] | None = None  # For each gather in order, each rank's count.
        self._this_step: list[list[int]] = []
        self._known = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wrap each step's forward pass in this."""
        self._this_step = []
        with counts_from(self._counts):
            yield
        if not self._known:
            self._known = self._this_step == self._last_step
            self._last_step = self._this_step

    def _counts(self, own: int) -> list[int]:
        position = len(self._this_step)
        if self._known and self._last_step and position < len(self._last_step):
            counts = self._last_step[position]
            require(
                counts[rank()] == own,
                f"The method's loss embeds {own} images where earlier steps embedded {counts[rank()]}. On several "
                "processes, a round's steps must keep their shapes: select samples with weights, not by indexing.",
            )
        else:
            counts = exchange_counts(own)
        self._this_step.append(counts)
        return counts
