"""Images that show no face: blanks, dead-link placeholders, scraps of background.

An embedder puts all such images near one point, where they pass for a person and can outvote a folder's owner. That
point is found by embedding pictures that are known to hold no face.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import CROP, BadImage, Images, decode
from facenoise.distributed import from_main, gather_rows, is_main
from facenoise.embedding.embedders import ImageEmbedder
from facenoise.embedding.store import EmbeddingStore

_PATTERN_CELLS = (1, 2, 3, 4, 6, 8, 14, 28)  # Along a side: from one flat colour to fine speckles.
_PATTERNS_EACH = 2
_LEVEL = 0.4  # An image has no face past this point, between a usual face's likeness to the patterns and their own.
_DEVIATIONS = 5  # And it must stand out from the faces by so much. With a weak embedder, nothing does.
_MOST_BLANK_BYTES = 2000  # A blank JPEG crop takes under 1,000, and a face rarely under this. Others are not decoded.
_BLANK_DEVIATION = 2  # Of a channel's levels, from 0 to 255: what compression leaves.
_MOST_EXAMPLES = 1000
_MEASURED_ON = 100_000


def embed_patterns(embedder: ImageEmbedder) -> Tensor:
    """(n, d) unit embeddings of random blotches: in colour and in grey, soft and with hard edges."""
    generator = torch.Generator().manual_seed(0)
    patterns = []
    for cells in _PATTERN_CELLS:
        colours = torch.rand(_PATTERNS_EACH, 3, cells, cells, generator=generator)
        greys = torch.rand(_PATTERNS_EACH, 1, cells, cells, generator=generator).expand_as(colours)
        soft = F.interpolate(torch.cat([colours, greys]), CROP, mode="bicubic").clamp(0, 1)
        patterns += [soft, soft.round()]
    return F.normalize(embedder.mirrored((2 * torch.cat(patterns) - 1).to(embedder.device)))


def embed_blanks(embeddings: EmbeddingStore, images: Images) -> Tensor:
    """(n, d) the embeddings of some of the set's own blank images. They stand in for the patterns without a model."""
    ids = _blank_ids(images) if is_main() else np.empty(0, np.int64)
    if len(ids) > len(images) / 2:  # Then the embeddings were not made from these pixels.
        ids = ids[:0]
    return embeddings.rows(gather_rows(torch.from_numpy(ids[:_MOST_EXAMPLES])).to(embeddings.device))


def _blank_ids(images: Images) -> np.ndarray:
    checksums, sizes = images.contents
    small = np.flatnonzero(sizes < _MOST_BLANK_BYTES)
    _, firsts, picture = np.unique(checksums[small], return_index=True, return_inverse=True)
    is_blank = np.fromiter((describe(encoded) == "blank" for _, encoded in images.stream(small[firsts])), bool)
    return small[is_blank[picture]]


def describe(encoded: bytes) -> str:
    """Whether an encoded crop is "unreadable", "blank" or a "picture"."""
    try:
        pixels = decode(encoded)
    except BadImage:
        return "unreadable"
    return "blank" if pixels.reshape(-1, 3).std(0).max() < _BLANK_DEVIATION else "picture"


def likeness_to_no_face(embeddings: EmbeddingStore, examples: Tensor) -> Tensor:
    """(N,) the cosine to the mean of the (n, d) `examples` without a face, where it is high enough to tell; else 0."""
    examples = examples[examples.any(1)].to(embeddings.device)
    if not from_main(examples.new_tensor(len(examples))):
        return torch.zeros(len(embeddings), device=embeddings.device)
    direction = from_main(F.normalize(examples.mean(0), dim=0))
    likeness = embeddings.for_each_row(lambda _, rows: rows @ direction)

    # Low quantiles describe the faces even if half of the set is junk. A Gaussian's lie 1.64 and 0.67 deviations down.
    low, middling = likeness[:: len(likeness) // _MEASURED_ON + 1].quantile(likeness.new_tensor([0.05, 0.25]))
    deviation = (middling - low) / (1.64 - 0.67)
    usual = middling + 0.67 * deviation
    threshold = usual + (_LEVEL * ((examples @ direction).median() - usual)).maximum(_DEVIATIONS * deviation)
    return likeness.where(likeness > from_main(threshold).clamp(min=0), 0)
