"""Nearest neighbours by inner product: with PyTorch on a GPU, and with faiss on a CPU if it is installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from facenoise.packages import warn_of_clash

# A tile of scores takes 128 MB, and has at least 1,024 queries however long the base. With few queries, reading the
# base from memory would take longer than the products.
_TILE_SCORES = 1 << 25
_TILE_BASE_ROWS = 1 << 15
# From so many rows, faiss first scans 4-bit codes of the base, and scores only a shortlist exactly.
_CODED_FROM = 1 << 13
_SHORTLIST = 4  # For each neighbour that is asked for.
_KMEANS_STEPS = 5  # For a code's 16 values. faiss's 25 would take longer than many a search.
_MOST_CODES = 128  # Of a row. Each stands for 2 numbers, or for more in a longer row.

# From (n, d) queries to their k best scores and those rows of the base, both (n, k) and best first.
Search = Callable[[Tensor], tuple[Tensor, Tensor]]


def nearest(queries: Tensor, base: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's k best scores in `base` and those rows, on their device. With fewer than k rows, all of them."""
    tiles = base.split(_TILE_BASE_ROWS)
    all_scores = []
    all_rows = []
    for part in queries.split(_TILE_SCORES // max(len(tiles[0]), 1)):
        found = [(part @ tile.T).topk(min(k, len(tile))) for tile in tiles]
        scores = torch.cat([best.values for best in found], dim=1)
        rows = torch.cat([best.indices + number * _TILE_BASE_ROWS for number, best in enumerate(found)], dim=1)
        if len(tiles) > 1:
            scores, order = scores.topk(min(k, len(base)))
            rows = rows.gather(1, order)
        all_scores.append(scores)
        all_rows.append(rows)
    return torch.cat(all_scores), torch.cat(all_rows)


def has_faiss() -> bool:
    return find_spec("faiss") is not None


def index(base: Tensor, k: int) -> Search:
    """The search of `base` on its own device. On a CPU, that of a long base may miss a row that hardly stands out."""
    if base.is_cuda or not has_faiss() or not len(base):
        return partial(nearest, base=base, k=k)
    warn_of_clash("faiss")
    import faiss

    count, width = base.shape
    codes = min(width // 2, _MOST_CODES)
    searched: faiss.Index
    if count >= _CODED_FROM and codes and width % codes == 0:
        coded = faiss.IndexPQFastScan(width, codes, 4, faiss.METRIC_INNER_PRODUCT)
        coded.pq.cp.niter = _KMEANS_STEPS
        coded.pq.cp.min_points_per_centroid = 1  # Or faiss warns of a short base, once for each code.
        searched = refined = faiss.IndexRefineFlat(coded)
        refined.k_factor = _SHORTLIST
        searched.train(base.numpy())
    else:
        searched = faiss.IndexFlatIP(width)
    searched.add(base.numpy())

    def search(queries: Tensor) -> tuple[Tensor, Tensor]:
        scores, rows = searched.search(queries.numpy(), min(k, count))
        return torch.from_numpy(scores), torch.from_numpy(rows)

    return search
