"""Finds nearest neighbours by inner product, with faiss on a CPU if it is installed, and otherwise with PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.packages import warn_of_clash
from facenoise.progress import track

# Scores are computed in tiles of 128 MB. The base is split so that a tile has at least 1,024 queries, because with
# fewer, reading the base from memory would take longer than the products.
_TILE_SCORES = 1 << 25
_TILE_BASE_ROWS = 1 << 15
# For a base of at least this many rows, faiss first scans 4-bit product-quantised codes, and then scores a shortlist
# exactly.
_CODED_FROM = 1 << 13
_SHORTLIST = 4  # The shortlist has this many rows for each neighbour that is requested.
# The steps that fit the 16 values of each code. faiss's default of 25 often takes longer than the search.
_KMEANS_STEPS = 5
_MOST_CODES = 128  # The most codes in a row. Each code stands for 2 dimensions, or for more in a longer row.

# From this many pairs, `nearest_others` compares each query with only a share of the base, in an inverted file.
_INVERTED_FROM = 1e10
_PROBED_SHARE = 1 / 16
_TRAINING_ROWS_PER_LIST = 64
_QUERIES_AT_ONCE = 1 << 12

# A search maps (n, d) queries to their k best scores and to the base rows that have them. Both are (n, k), best first.
Search = Callable[[Tensor], tuple[Tensor, Tensor]]


def nearest(queries: Tensor, base: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each query's k best scores in `base`, and the rows that have them. A shorter base returns all its rows."""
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
    """Return a function that searches `base` for k neighbours, on the device of `base`.

    On a CPU, the search of a long base is approximate, and may miss a neighbour that barely stands out.
    """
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
        coded.pq.cp.min_points_per_centroid = 1  # Otherwise faiss warns about a short base once for each code.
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


def nearest_others(
    base: Tensor, k: int, queries: Tensor | None = None, own_rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each query's k best scores in `base` and the rows that have them, leaving out the query's own row.

    Args:
        base: (m, d) unit vectors, which may be in half precision.
        k: The number of neighbours. A shorter base gives fewer. A neighbour that was not found has the score −1.
        queries: (n, d) unit vectors. By default, they are the base.
        own_rows: (n,) each query's row in the base, or −1.
    """
    if queries is None or own_rows is None:
        queries, own_rows = base, torch.arange(len(base), device=base.device)
    is_large = len(base) * len(queries) > _INVERTED_FROM and not base.is_cuda and has_faiss()
    search = _inverted_file(base, k + 1) if is_large else index(base.float(), k + 1)
    parts = list(zip(queries.split(_QUERIES_AT_ONCE), own_rows.split(_QUERIES_AT_ONCE), strict=True))
    all_scores = []
    all_rows = []
    for part, own in track(parts, len(parts), "Searching"):
        scores, rows = search(part.float())
        scores, order = scores.where((rows != own[:, None]) & (rows >= 0), -1).topk(min(k, rows.shape[1]))
        all_scores.append(scores)
        all_rows.append(rows.gather(1, order).clamp(min=0))
    return torch.cat(all_scores), torch.cat(all_rows)


def _inverted_file(base: Tensor, k: int) -> Search:
    """Return an approximate search that keeps only 4-bit codes of `base`, and scores a shortlist exactly."""
    warn_of_clash("faiss")
    import faiss

    count, width = base.shape
    codes = min(-(-width // 2), _MOST_CODES)

    def padded(rows: Tensor) -> np.ndarray:  # The codes must divide the width.
        return F.pad(rows.float(), (0, -width % codes)).numpy()

    lists = round(math.sqrt(count))
    full_width = width + -width % codes
    centres = faiss.IndexFlatIP(full_width)
    coded = faiss.IndexIVFPQFastScan(centres, full_width, lists, codes, 4, faiss.METRIC_INNER_PRODUCT)
    for settings in (coded.cp, coded.pq.cp):
        settings.niter = _KMEANS_STEPS
        settings.min_points_per_centroid = 1
    coded.nprobe = math.ceil(_PROBED_SHARE * lists)
    coded.train(padded(base[:: max(count // (_TRAINING_ROWS_PER_LIST * lists), 1)]))
    for rows in base.split(_TILE_BASE_ROWS):
        coded.add(padded(rows))

    def search(queries: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(coded.search(padded(queries), _SHORTLIST * k)[1])
        return torch.stack([(base[column].float() * queries).sum(1) for column in rows.T], dim=1), rows

    return search
