"""Finds images that are nearly the same picture. The embeddings propose pairs, and the pixels confirm them."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.data.images import BadImage, Images, decode_grey
from facenoise.devices import cores
from facenoise.distributed import from_main, gather_rows, is_main, own_span
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.groups import copy_cosine
from facenoise.noise.people import components
from facenoise.progress import track

# After sorting, each image is compared with at least this many that follow it. A larger number misses fewer copies, but
# takes longer.
_REACH = 128
_WINDOW = 32 * _REACH  # The number of embeddings that are read at once.
_MOST_PAIRS = 2  # Each image proposes its nearest few. A picture's further copies are linked through chains.
# The pixels are compared if two faces are closer than this share of the usual distance between photos of a person. A
# small, recompressed copy can be that far from its original.
_SUSPECT_DISTANCE = 0.65
# Two crops are copies above this correlation of their fine detail. Resized and recompressed copies nearly always exceed
# it, and different photos from one sitting reach about 0.94.
_SAME_PIXELS = 0.95
_SIDE = 56  # Crops are compared at this size, at which compression and blurring matter little.
_MARGIN = 8  # This border is left out, so that one crop can move over the other.
_DETAIL_BAND = (0.8, 2)  # The detail is the difference between Gaussian blurs of these widths, in pixels.
_MIN_DETAIL = 0.1  # A crop whose detail has a smaller standard deviation, in grey levels, is flat.
_ALIGNING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.01)
_PAIRS_AT_ONCE = 512
# A file that is twice as large counts like 15% more sharpness. Compression artefacts can pass for sharpness.
_FILE_SIZE_POWER = 0.2


def find_duplicates(
    faces: EmbeddingStore, nearest_classes: Tensor, usual_cosine: float, crops: Images | None
) -> Tensor:
    """Find near-duplicates within and across classes, without comparing all pairs. Every rank must call this.

    Args:
        faces: N unit embeddings.
        nearest_classes: (N, k) the nearest classes of each image, the nearest first.
        usual_cosine: The mean cosine between two different photos of a person.
        crops: The images. Without them, or where they are flat, only nearly equal embeddings count as copies.

    Returns:
        (N,) the first image that each image is a copy of, or −1.
    """
    surely = copy_cosine(usual_cosine)
    perhaps = min(1 - _SUSPECT_DISTANCE * (1 - usual_cosine), surely)
    pairs, cosines = _close_pairs(faces, nearest_classes, surely if crops is None else perhaps)
    is_copy = cosines > surely
    if crops is not None:
        own = _pixel_correlations(crops, pairs[own_span(len(pairs))])
        correlations = gather_rows(torch.from_numpy(own), len(pairs)).numpy()
        is_copy = np.where(np.isnan(correlations), is_copy, correlations > _SAME_PIXELS)
    picture = components(len(faces), *pairs[is_copy].T)
    first_copy = np.unique(picture, return_index=True)[1][picture]
    first_copy[first_copy == np.arange(len(faces))] = -1
    return from_main(torch.from_numpy(first_copy).to(faces.device))


def best_copies(
    first_copy: np.ndarray, sharpness: np.ndarray, file_sizes: np.ndarray, is_kept: np.ndarray
) -> np.ndarray:
    """Return (N,) the best copy of each image's picture, or −1 if that is the image itself.

    Args:
        first_copy: (N,) the result of `find_duplicates`.
        sharpness: (N,) the sharpness of each crop, or NaN.
        file_sizes: (N,) the size of each original image, in bytes.
        is_kept: (N,) whether the audit keeps the image. A dropped copy is the best only if all are dropped.
    """
    copies = np.flatnonzero(first_copy >= 0)
    ids = np.union1d(copies, first_copy[copies])
    picture = np.where(first_copy[ids] >= 0, first_copy[ids], ids)
    merit = np.nan_to_num(sharpness[ids].astype(float)) * file_sizes[ids] ** _FILE_SIZE_POWER
    best_first = np.lexsort((-merit, ~is_kept[ids], picture))
    best = ids[best_first][np.searchsorted(picture[best_first], picture)]
    best_copy = np.full_like(first_copy, -1)
    best_copy[ids] = np.where(best == ids, -1, best)
    return best_copy


def _close_pairs(faces: EmbeddingStore, nearest_classes: Tensor, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (m, 2) distinct pairs of images whose cosine exceeds `threshold`, and (m,) those cosines.

    Copies have the same nearest classes, and nearly the same projection onto any line. Sorting by those two keys
    therefore puts copies next to each other.
    """
    line = torch.randn(faces.width, generator=torch.Generator().manual_seed(0)).to(faces.device)
    along_line = from_main(faces.for_each_row(lambda _, rows: rows @ line).argsort(stable=True))
    found = []
    # A copy in a tiny class is nearest to that class, and not to its original's. So a second sort uses the lower label
    # of the two nearest classes, which both images share.
    for classes in (nearest_classes[:, 0], nearest_classes[:, :2].amin(1)):
        order = along_line[classes[along_line].argsort(stable=True)]
        for start in range(0, len(order), _WINDOW):
            ids = order[start : start + _WINDOW + _REACH]
            places, cosines = _close_rows(faces.rows(ids), threshold)
            found.append(torch.cat([ids[places].sort(1).values.double(), cosines[:, None].double()], dim=1).cpu())
    # The ranks may round differently, and must agree on the pairs.
    table = gather_rows(torch.cat(found)[: None if is_main() else 0]).numpy()
    pairs = table[:, :2].astype(np.int64)
    distinct = np.unique(pairs[:, 0] * len(faces) + pairs[:, 1], return_index=True)[1]
    return pairs[distinct], table[distinct, 2]


def _close_rows(rows: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Return (m, 2) close pairs of `rows`, within each block and with the next block, and (m,) their cosines."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % _REACH + _REACH))
    blocks = padded[:-_REACH].view(-1, _REACH, rows.shape[1])
    # Each row sees only the rows after it, so that a picture's many copies form one chain.
    cosines = (blocks @ padded.unfold(0, 2 * _REACH, _REACH)).triu_(1)
    # Few rows have a copy, so finding those rows first is much faster.
    block, row = (cosines.amax(2) > threshold).nonzero().T
    nearest = cosines[block, row].topk(_MOST_PAIRS)
    which, rank = (nearest.values > threshold).nonzero().T
    pairs = _REACH * block[which, None] + torch.stack([row[which], nearest.indices[which, rank]], dim=1)
    return pairs, nearest.values[which, rank]


def _pixel_correlations(crops: Images, pairs: np.ndarray) -> np.ndarray:
    """Return (m,) the `pixel_correlation` of each of the (m, 2) `pairs` of crops."""
    correlations = np.empty(len(pairs), np.float32)
    starts = range(0, len(pairs), _PAIRS_AT_ONCE)
    with ThreadPoolExecutor(cores()) as pool:
        for start in track(starts, len(starts), "Comparing pixels"):
            part = slice(start, start + _PAIRS_AT_ONCE)
            correlations[part] = list(pool.map(pixel_correlation, *map(crops.read, pairs[part].T)))
    return correlations


def pixel_correlation(first: bytes, second: bytes) -> float:
    """Return the correlation of two crops' fine detail, or NaN if either is flat or cannot be decoded.

    The second crop is first mirrored if that fits better, and then warped onto the first, because landmarks vary a
    little between copies. The warp maximises the enhanced correlation coefficient (Evangelidis and Psarakis, 2008).
    """
    try:
        template, moving = _detail(first), _detail(second)
    except BadImage:
        return np.nan
    if min(template.std(), moving.std()) < _MIN_DETAIL:
        return np.nan
    if np.vdot(template, moving[:, ::-1]) > np.vdot(template, moving):
        moving = moving[:, ::-1].copy()
    inner = template[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN].copy()
    warp = np.array([[1, 0, _MARGIN], [0, 1, _MARGIN]], np.float32)
    try:
        return cv2.findTransformECC(inner, moving, warp, cv2.MOTION_AFFINE, _ALIGNING, np.empty(0, np.uint8), 1)[0]
    except cv2.error:  # The search diverges if the pictures are unrelated.
        return 0


def _detail(encoded: bytes) -> np.ndarray:
    small = cv2.resize(decode_grey(encoded), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    fine = cv2.GaussianBlur(small, (0, 0), _DETAIL_BAND[0])
    return fine - cv2.GaussianBlur(fine, (0, 0), _DETAIL_BAND[1])
