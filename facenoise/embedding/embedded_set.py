"""Embeds a whole set of images, a batch at a time, on every rank of a job."""

import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.caching import cache_folder, cache_subfolder
from facenoise.data.formats.row_files import ChosenRows
from facenoise.data.images import Images
from facenoise.data.loading.loader import ImageLoader, default_workers, pad_for_ranks
from facenoise.distributed import any_rank, from_main, gather_json, gather_rows, is_main, own_span, world_size
from facenoise.embedding.cache import EmbeddingCache
from facenoise.embedding.embedders import BATCH_SIZES, ImageEmbedder
from facenoise.embedding.precomputed import PrecomputedEmbeddings
from facenoise.errors import require
from facenoise.files import is_writable
from facenoise.progress import duration, log, track
from facenoise.weights.pretrained import FASTER_MODEL

# Only rank 0 opens a file of precomputed embeddings. None stands for that file on the other ranks.
Embedder = ImageEmbedder | PrecomputedEmbeddings | None
NOT_FINITE = "Some embeddings are not finite. Check the model."
_ROWS_PER_BROADCAST = 1 << 12
_LONG_JOB_SECONDS = 120
_SLOW_SECONDS_PER_IMAGE = 0.015  # A MobileFaceNet is faster than this on one core, and a ResNet-50 slower on several.


def embed_batches(
    embedder: Embedder,
    images: Images,
    device: torch.device,
    *,
    unit: bool = True,
    cached: bool = False,
    mirror: bool = True,
) -> Iterator[Tensor]:
    """Yield the (n, d) embeddings of all the images in order, a batch at a time. An unreadable image's row is zero.

    Every rank calls this. The ranks share the work, and each gets every batch.

    Args:
        embedder: A model, or precomputed embeddings.
        images: The aligned crops.
        device: The device that the job runs on.
        unit: Whether to normalise the embeddings to unit length.
        cached: Whether to keep a model's embeddings in the cache, and compute only the missing ones.
        mirror: Whether a model adds each image's embedding to its mirror image's, which takes twice as long.

    Raises:
        UserError: If too many images are unreadable, or if precomputed embeddings lack an image.
    """
    if not isinstance(embedder, ImageEmbedder):
        yield from unit_batches(embedder.rows_of(images) if embedder else None, device, unit=unit)
    elif cached and any_rank(is_main() and is_writable(cache_folder()))[0]:
        yield from unit_batches(_update_cache(embedder, images, device, unit=unit, mirror=mirror), device, unit=unit)
    else:
        if cached:
            log.warning("Cannot write to %s, so embeddings are not kept. Set FACENOISE_CACHE.", cache_folder())
        yield from _run_model(embedder, images, np.arange(len(images)), device, unit=unit, mirror=mirror)


def unit_batches(
    embeddings: np.ndarray | ChosenRows | None, device: torch.device, *, unit: bool = True
) -> Iterator[Tensor]:
    """Yield rank 0's (N, d) `embeddings` on every rank, in fp32 and a batch at a time. The other ranks pass None.

    The rows are normalised to unit length, unless `unit` is False.
    """
    count, width = gather_json(None if embeddings is None else embeddings.shape)[0]
    for start in range(0, count, _ROWS_PER_BROADCAST):
        if embeddings is None:
            rows = torch.empty(min(_ROWS_PER_BROADCAST, count - start), width)
        else:
            # The norm is computed in fp64, because the squares may overflow or underflow in the stored type.
            rows = torch.from_numpy(np.array(embeddings[start : start + _ROWS_PER_BROADCAST], np.float64))
            rows = F.normalize(rows, eps=1e-300) if unit else rows
        yield from_main(rows.float().to(device))


def _run_model(
    embedder: ImageEmbedder, images: Images, ids: np.ndarray, device: torch.device, *, unit: bool, mirror: bool
) -> Iterator[Tensor]:
    """Yield the embeddings of the images at `ids`. Each rank embeds a part of every batch, and gets the whole."""
    # The ranks must agree on the batch size, so it depends on the job's device and not on the embedder. Each embedder
    # then splits its part to fit its own memory.
    size = BATCH_SIZES[device.type] * world_size()
    batches = [ids[start : start + size] for start in range(0, len(ids), size)]
    padded = [pad_for_ranks(batch) for batch in batches]
    own_parts = [batch[own_span(len(batch))] for batch in padded]

    loaded = ImageLoader(images, embedder.device, default_workers(device)).load(own_parts)
    for number, (loaded_ids, inputs) in enumerate(track(loaded, len(batches), "Embedding")):
        start = time.perf_counter()
        rows = embedder.mirrored(inputs) if mirror else embedder.embed(inputs)
        if number == 1 and device.type == "cpu":  # The first batch is slow, and a GPU's progress is soon shown.
            _announce_long_job(time.perf_counter() - start, len(inputs), len(batches))
        rows = F.normalize(rows) if unit else rows
        # The loader replaces an unreadable image with the next good one.
        is_readable = torch.from_numpy(loaded_ids == own_parts[number]).to(rows.device)
        yield gather_rows(rows * is_readable[:, None], len(padded[number]))[: len(batches[number])]


def _announce_long_job(seconds: float, images: int, batches: int) -> None:
    """Log how long all the `batches` will take if that is long, given that one batch of `images` took `seconds`."""
    if seconds * batches > _LONG_JOB_SECONDS:
        advice = FASTER_MODEL if seconds / images > _SLOW_SECONDS_PER_IMAGE else ""
        log.info("%s", f"Embedding will take about {duration(seconds * batches)}. {advice}".strip())


def _update_cache(
    embedder: ImageEmbedder, images: Images, device: torch.device, *, unit: bool, mirror: bool
) -> ChosenRows | None:
    """Embed the images that the cache lacks, and return the (N, d) cached rows of all the images.

    Rank 0 keeps the cache and gets the rows. The other ranks share the work and get None.
    """
    cache = None
    new_ids = np.empty(0, np.int64)
    if is_main():
        # Unit vectors fit in fp16. Embeddings that keep their lengths need fp32, and so a separate cache.
        variant = ("" if unit else "-raw") + ("" if mirror else "-unmirrored")
        folder = cache_subfolder("embeddings", embedder.fingerprint() + variant)
        cache = EmbeddingCache(folder, embedder.width(), "<f2" if unit else "<f4")
        new_ids = _not_yet_embedded(images, cache)
        log.info("Embedding %s of %s images. The cache is %s", f"{len(new_ids):,}", f"{len(images):,}", cache.folder)
    new_ids = gather_rows(torch.from_numpy(new_ids)).numpy()

    done = 0
    for rows in _run_model(embedder, images, new_ids, device, unit=unit, mirror=mirror):
        require(rows.isfinite().all(), NOT_FINITE)
        if cache is not None:
            on_host = rows.cpu().numpy()
            is_readable = on_host.any(1)
            cache.add(images.contents.checksums[new_ids[done : done + len(rows)][is_readable]], on_host[is_readable])
        done += len(rows)
    return None if cache is None else cache.look_up(images.contents.checksums)


def _not_yet_embedded(images: Images, cache: EmbeddingCache) -> np.ndarray:
    """Return the sorted ids of the images that `cache` lacks. Identical files count once, and empty files never."""
    checksums, sizes = images.contents
    ids = np.flatnonzero((cache.look_up(checksums).positions < 0) & (sizes > 0))
    _, firsts = np.unique(checksums[ids], return_index=True)
    return np.sort(ids[firsts])
