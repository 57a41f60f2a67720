"""The embeddings of a whole data set."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.formats.row_files import ChosenRows
from facenoise.data.images import Images
from facenoise.distributed import any_rank, from_main, gather_json, gather_rows, is_main
from facenoise.embedding.cache import EmbeddingCache
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.opening import embed_batches, is_precomputed, open_embedder
from facenoise.embedding.precomputed import PrecomputedEmbeddings
from facenoise.embedding.store import EmbeddingStore
from facenoise.errors import require
from facenoise.files import cache_folder, cache_subfolder, is_writable
from facenoise.progress import log

Embedder = ImageEmbedder | PrecomputedEmbeddings | None  # From `open_on_every_rank`.
NOT_FINITE = "Some embeddings are not finite. Check the model."
_BATCH = 1 << 12


def embed_set(embedder: ImageEmbedder | PrecomputedEmbeddings, images: Images, device: torch.device) -> np.ndarray:
    """Embeds every image, or looks its embedding up. Every rank gets all of them, and nothing is cached.

    Args:
        embedder: A model, or embeddings that were computed before.
        images: The N images.
        device: Where a model runs.

    Returns:
        (N, d), with a zero row for an image that cannot be read. Computed rows are a memory map, in fp16.

    Raises:
        UserError: If precomputed embeddings lack an image.
    """
    if isinstance(embedder, PrecomputedEmbeddings):
        return embedder.rows_of(images)[:].astype(np.float32)
    with EmbeddingStore(torch.ones(len(images), dtype=torch.bool)) as store:
        for rows in embed_batches(embedder, images, device):
            store.append(rows)
        return store.own_array()


def open_on_every_rank(model: Path, device: torch.device, options: ModelOptions | None = None) -> Embedder:
    """As `open_embedder`. An .npz is opened on rank 0 alone, so the other machines need no copy."""
    return open_embedder(model, device, options) if is_main() or not is_precomputed(model) else None


def set_batches(embedder: Embedder, images: Images, device: torch.device) -> Iterator[Tensor]:
    """The unit embeddings of all `images` in order, a batch at a time and the same on every rank.

    Those that the model has computed before come from the cache. An unreadable image's row is zero.
    """
    if not isinstance(embedder, ImageEmbedder):
        yield from unit_batches(embedder.rows_of(images) if embedder else None, device)
    elif any_rank(is_main() and is_writable(cache_folder()))[0]:
        yield from unit_batches(cached_embeddings(embedder, images, device), device)
    else:
        log.warning("Cannot write to %s, so embeddings are not kept. Set FACENOISE_CACHE.", cache_folder())
        yield from embed_batches(embedder, images, device)


def cached_embeddings(
    embedder: ImageEmbedder, images: Images, device: torch.device, *, unit: bool = True
) -> ChosenRows | None:
    """Embeds the images that the model has never seen into the cache, and finds the (N, d) rows of all there.

    Every rank calls this and shares the work. Rank 0 keeps the cache and gets the rows, and the others get None.
    Without `unit` the embeddings keep their lengths, in fp32 and a cache of their own.
    """
    cache = None
    new_ids = np.empty(0, np.int64)
    if is_main():
        folder = cache_subfolder("embeddings", embedder.fingerprint() + ("" if unit else "-raw"))
        cache = EmbeddingCache(folder, embedder.width(), "<f2" if unit else "<f4")
        new_ids = _not_yet_embedded(images, cache)
        log.info(
            "%s of %s images to embed. Embeddings are kept in %s", f"{len(new_ids):,}", f"{len(images):,}", cache.folder
        )
    new_ids = gather_rows(torch.from_numpy(new_ids)).numpy()

    done = 0
    for rows in embed_batches(embedder, images, device, new_ids, unit=unit):
        require(rows.isfinite().all(), NOT_FINITE)
        if cache is not None:
            on_host = rows.cpu().numpy()
            is_readable = on_host.any(1)
            cache.add(images.contents.checksums[new_ids[done : done + len(rows)][is_readable]], on_host[is_readable])
        done += len(rows)
    return None if cache is None else cache.look_up(images.contents.checksums)


def _not_yet_embedded(images: Images, cache: EmbeddingCache) -> np.ndarray:
    """The ids of the images that `cache` lacks, in order. Of identical files only the first is there."""
    checksums, sizes = images.contents
    ids = np.flatnonzero((cache.look_up(checksums).positions < 0) & (sizes > 0))
    _, firsts = np.unique(checksums[ids], return_index=True)
    return np.sort(ids[firsts])


def unit_batches(embeddings: np.ndarray | ChosenRows | None, device: torch.device) -> Iterator[Tensor]:
    """Rank 0's (N, d) `embeddings` as unit vectors on every rank, a batch at a time. The others give None."""
    count, width = gather_json(None if embeddings is None else embeddings.shape)[0]
    for start in range(0, count, _BATCH):
        if embeddings is None:
            rows = torch.empty(min(_BATCH, count - start), width)
        else:
            # In fp64, since the squares of a vector's numbers may not fit in their own type.
            rows = F.normalize(torch.from_numpy(np.array(embeddings[start : start + _BATCH], np.float64)), eps=1e-300)
        yield from_main(rows.float().to(device))
