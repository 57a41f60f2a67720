"""Lets rank 0 search with every process of the job. Each holds a span of the base, and sees all the queries."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from facenoise.distributed import from_main, merge_top_k, own_span, side_max
from facenoise.noise.search import Search, Searcher, index

# Rank 0 announces each request as (kind, rows, width, k), and then broadcasts the rows.
_NEW_BASE, _QUERIES, _STOP = range(1, 4)


class _Span:
    """This rank's part of a base."""

    def __init__(self, base: Tensor, k: int) -> None:
        own = own_span(len(base))
        self.first_row = own.start
        self.k = min(k, len(base))
        self.own_search = index(base[own], k)

    def search(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        scores, rows = self.own_search(queries)
        return merge_top_k(scores, rows + self.first_row, self.k)


@contextmanager
def shared_searcher(device: torch.device) -> Iterator[Searcher]:
    """For rank 0, while the others are in `serve_searches`. Only the latest base can be searched."""

    def request(kind: int, rows: Tensor, k: int) -> Tensor:
        side_max([kind, *rows.shape, k])
        return from_main(rows.to(device))

    def searcher(base: Tensor, k: int) -> Search:
        span = _Span(request(_NEW_BASE, base, k), k)

        def search(queries: Tensor) -> tuple[Tensor, Tensor]:
            scores, rows = span.search(request(_QUERIES, queries, k))
            return scores.cpu(), rows.cpu()

        return search

    yield searcher
    side_max([_STOP, 0, 0, 0])


def serve_searches(device: torch.device) -> None:
    """For every other rank: takes part in rank 0's searches until it is done."""
    while True:
        kind, count, width, k = side_max([0, 0, 0, 0])
        if kind == _STOP:
            return
        rows = from_main(torch.empty(count, width, device=device))
        if kind == _NEW_BASE:
            span = _Span(rows, k)
        else:
            span.search(rows)
