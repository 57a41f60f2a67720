"""Finds images that show no face, such as blanks, dead-link placeholders and scraps of background.

An embedder puts all such images near one point, where they look like one person and can outnumber a folder's owner.
That point is found by embedding pictures that are known to show no face.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import CROP, BadImage, Images, decode
from facenoise.distributed import from_main, gather_rows, is_main
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.store import EmbeddingStore

# The number of cells along a pattern's side. The patterns range from one flat colour to fine speckles.
_PATTERN_CELLS = (1, 2, 3, 4, 6, 8, 14, 28)
_PATTERNS_EACH = 2
# An image's similarity to the patterns must pass two thresholds for it to count as having no face. The first lies at
# this fraction of the way from a typical face's similarity to a typical pattern's.
_THRESHOLD_FRACTION = 0.4
# The second lies this many standard deviations above the faces. With a weak embedder, no image passes it.
_MIN_DEVIATIONS = 5
# Only files under this size are decoded to look for blanks. A blank JPEG crop takes under 1,000 bytes.
_MAX_BLANK_BYTES = 2000
_BLANK_DEVIATION = 2  # Compression leaves a blank image's levels, from 0 to 255, a standard deviation under this.
_MAX_EXAMPLES = 1000
_QUANTILE_SAMPLE = 100_000  # The quantiles of the similarities are estimated from about this many images.


def embed_patterns(embedder: ImageEmbedder) -> Tensor:
    """Return (n, d) unit embeddings of random blotches, in colour and in grey, with soft and with hard edges."""
    generator = torch.Generator().manual_seed(0)
    patterns = []
    for cells in _PATTERN_CELLS:
        colours = torch.rand(_PATTERNS_EACH, 3, cells, cells, generator=generator)
        greys = torch.rand(_PATTERNS_EACH, 1, cells, cells, generator=generator).expand_as(colours)
        soft = F.interpolate(torch.cat([colours, greys]), CROP, mode="bicubic").clamp(0, 1)
        patterns += [soft, soft.round()]
    return F.normalize(embedder.embed((2 * torch.cat(patterns) - 1).to(embedder.device)))


def embed_blanks(embeddings: EmbeddingStore, images: Images) -> Tensor:
    """Return (n, d) embeddings of some of the set's blank images, which replace the patterns if there is no model."""
    ids = _blank_ids(images) if is_main() else np.empty(0, np.int64)
    if len(ids) > len(images) / 2:  # Then the embeddings were not made from these pixels.
        ids = ids[:0]
    return embeddings.rows(gather_rows(torch.from_numpy(ids[:_MAX_EXAMPLES])).to(embeddings.device))


def _blank_ids(images: Images) -> np.ndarray:
    checksums, sizes = images.contents
    small = np.flatnonzero(sizes < _MAX_BLANK_BYTES)
    _, firsts, picture = np.unique(checksums[small], return_index=True, return_inverse=True)
    is_blank = np.fromiter((describe(encoded) == "blank" for _, encoded in images.stream(small[firsts])), bool)
    return small[is_blank[picture]]


def describe(encoded: bytes) -> str:
    """Return whether an encoded crop is "unreadable", "blank" or a "picture"."""
    try:
        pixels = decode(encoded)
    except BadImage:
        return "unreadable"
    return "blank" if pixels.reshape(-1, 3).std(0).max() < _BLANK_DEVIATION else "picture"


def likeness_to_no_face(embeddings: EmbeddingStore, examples: Tensor) -> Tensor:
    """Return (N,) each image's cosine to the mean of the (n, d) faceless `examples`, or 0 if under a threshold."""
    examples = examples[examples.any(1)].to(embeddings.device)
    if not from_main(examples.new_tensor(len(examples))):
        return torch.zeros(len(embeddings), device=embeddings.device)
    direction = from_main(F.normalize(examples.mean(0), dim=0))
    likeness = embeddings.for_each_row(lambda _, rows: rows @ direction)

    # Low quantiles describe the faces even if half of the set is junk. In a Gaussian, the 5% and 25% quantiles lie
    # 1.64 and 0.67 standard deviations below the mean.
    low, quartile = likeness[:: len(likeness) // _QUANTILE_SAMPLE + 1].quantile(likeness.new_tensor([0.05, 0.25]))
    deviation = (quartile - low) / (1.64 - 0.67)
    usual = quartile + 0.67 * deviation
    gap = (examples @ direction).median() - usual
    threshold = usual + (_THRESHOLD_FRACTION * gap).maximum(_MIN_DEVIATIONS * deviation)
    return likeness.where(likeness > from_main(threshold).clamp(min=0), 0)
