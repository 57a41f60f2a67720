"""Exact nearest neighbours by inner product."""

from collections.abc import Callable
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from facenoise.progress import log

_BLOCK = 1 << 24
Search = Callable[[Tensor], tuple[Tensor, Tensor]]


@cache
def _faiss() -> Any:
    if not find_spec("faiss"):
        return None
    if all(any(metadata.distributions(name=name)) for name in ("faiss-cpu", "faiss-gpu")):
        log.warning("faiss-cpu and faiss-gpu overwrite each other. Uninstall both, then install one.")
    import faiss

    return faiss


def searcher(base: Tensor, k: int, *, gpu: bool = True) -> Search:
    """A function from queries to their k best scores in `base`, and those rows. All tensors are on the CPU."""
    faiss, k = _faiss(), min(k, len(base))
    if faiss is None:  # A run must be able to end with the core packages alone.
        held = base.cuda() if gpu and torch.cuda.is_available() else base

        def with_torch(queries: Tensor) -> tuple[Tensor, Tensor]:
            found = [(part.to(held) @ held.T).topk(k) for part in queries.split(max(_BLOCK // len(base), 64))]
            return torch.cat([part.values for part in found]).cpu(), torch.cat([part.indices for part in found]).cpu()

        return with_torch

    index = faiss.IndexFlatIP(base.shape[1])
    if gpu and faiss.get_num_gpus():
        index = faiss.index_cpu_to_all_gpus(index, ngpu=1)
    index.add(base.numpy())

    def with_faiss(queries: Tensor) -> tuple[Tensor, Tensor]:
        scores, rows = index.search(queries.numpy(), k)
        return torch.from_numpy(scores), torch.from_numpy(rows)

    return with_faiss
