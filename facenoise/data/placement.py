"""Tests whether 112×112 images are aligned crops, without a detector.

Each image gets a score from the darkness and the edge directions in a few regions, such as the eyes and the mouth. A
single score is weak evidence, because a profile or a masked face may score like an unaligned photo. The share of low
scores in a sample is strong evidence. docs/results.md gives the measured error rates.
"""

import os
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from scipy.special import bdtrc

from facenoise.data.images import CROP, BadImage, Images, decode, evenly_spaced
from facenoise.errors import require
from facenoise.progress import log

SAMPLED = 256  # Checking this many images takes a fraction of a second, so every command can afford it.
ASSUME_ALIGNED = "FACENOISE_ASSUME_ALIGNED"
WAY_PAST = f"If you know that they are aligned, set {ASSUME_ALIGNED}=1."

# Each region is a Gaussian spot and its mirror image. A row starts with the spot's distance from the crop's vertical
# centre line, its y, and its two standard deviations, all in pixels. The weights of its darkness, horizontal edges and
# vertical edges follow. The weights and the bias come from a logistic regression in benchmarks/placement.py.
_REGIONS = {
    "eyes": (18, 52, 6, 3, 1.8, 1.6, 3.8),
    "brows": (18, 42, 7, 3, 0.4, 3.3, -2.6),
    "bridge of the nose": (0, 52, 3, 6, -0.4, 0.6, 2.0),
    "cheeks": (21, 68, 7, 6, -1.6, 2.9, -2.3),
    "tip of the nose": (0, 68, 3, 5, -0.5, -4.1, 0.1),
    "nostrils": (0, 78, 7, 3, 0.7, -0.7, 0.2),
    "mouth": (0, 92, 11, 3, 1.4, 2.6, 0.9),
    "forehead": (0, 30, 16, 5, -0.5, 2.3, -1.0),
    "chin": (0, 105, 12, 3, -0.6, 0.4, -1.4),
    "jaw": (30, 88, 4, 9, -0.2, -4.8, 1.0),
    "temples": (33, 52, 3, 7, -0.1, -4.4, 0.0),
    "below the eyes": (18, 59, 6, 2, 1.7, 0.8, -0.3),
    "sides of the nose": (8, 64, 3, 6, -0.5, 2.1, 1.4),
    "between the brows": (0, 42, 4, 3, 0.9, -1.2, -0.1),
}
_BIAS = -4.5
_SIDE = CROP // 2  # Features are computed at half size.
_FINE_BLUR = 0.7  # Darkness is the difference between two Gaussian blurs, with these standard deviations at half size.
_COARSE_BLUR = 3
_CONTRAST_BLUR = 6  # Each feature is divided by the contrast in this neighbourhood, so that lighting does not count.

_LOW_SCORE = -1.5  # The set-level test counts the images below this score.
# Even aligned sets have low scores: about a tenth of profiles and masked faces do, and half of all junk images.
_DOUBTFUL_SHARE = 0.15
_UNALIGNED_SHARE = 0.4
_SIGNIFICANCE = 1e-3  # This is the significance level of the test that a sample exceeds those shares.
# An image is not a photograph if more than this share of its pixels equal their neighbour in one direction.
_MOST_FLAT_SHARE = 0.8


@dataclass(frozen=True)
class Placement:
    """The placement scores of a sample of a set's 112×112 photographs.

    Attributes:
        positions: (n,) the positions of the sampled images.
        scores: (n,) the `score` of each sampled image.
    """

    positions: np.ndarray
    scores: np.ndarray

    @property
    def is_doubtful(self) -> bool:
        """Whether more images score low than in an aligned set, as in a mix of crops and photos."""
        return clearly_exceeds(self._low_count(), len(self.scores), _DOUBTFUL_SHARE)

    @property
    def is_unaligned(self) -> bool:
        """Whether enough images score low that the set must not be used as it is."""
        return clearly_exceeds(self._low_count(), len(self.scores), _UNALIGNED_SHARE)

    @property
    def suspects(self) -> np.ndarray:
        """The positions of the sampled images that are more likely unaligned than aligned."""
        return self.positions[self.scores < 0]

    def describe(self, images: Images) -> str:
        """Return a sentence about the low scores, which names the image with the lowest score."""
        example = images.source_name(int(self.positions[self.scores.argmin()]))
        finding = "The images are not aligned" if self.is_unaligned else "Some images may not be aligned"
        return (
            f"{finding}: {self._low_count()} of {len(self.scores)} sampled images, such as {example}, "
            f"are {CROP}×{CROP} but do not show a face where an aligned crop has it."
        )

    def _low_count(self) -> int:
        return int(np.sum(self.scores < _LOW_SCORE))


def clearly_exceeds(count: int, total: int, share: float) -> bool:
    """Return whether `count` of `total` is significantly more than `share`, by a one-sided binomial test."""
    return count > 0 and bool(bdtrc(count - 1, total, share) < _SIGNIFICANCE)


def is_assumed_aligned() -> bool:
    """Return whether the user has declared the images aligned, whatever they look like."""
    return os.environ.get(ASSUME_ALIGNED, "").lower() not in ("", "0", "false", "no")


def check_placement(images: Images, cure: str, prefix: str = "") -> None:
    """Refuse 112×112 images that are clearly not aligned, and warn if some may not be, unless `is_assumed_aligned`.

    Args:
        images: The images to check.
        cure: A sentence that says how to align them.
        prefix: Text to put before the message, such as the name of a benchmark.
    """
    if is_assumed_aligned():
        return
    placement = sample_placement(images)
    if placement.is_doubtful:
        message = f"{prefix}{placement.describe(images)} {cure} {WAY_PAST}"
        require(not placement.is_unaligned, message)
        log.warning("%s", message)


def sample_placement(images: Images, among: np.ndarray | None = None) -> Placement:
    """Score an evenly spaced sample of `images`, drawn from the positions `among` if they are given.

    Images that are damaged, have another size or are not photographs are left out of the sample.
    """
    sample = images.spread(SAMPLED) if among is None else among[evenly_spaced(len(among), SAMPLED)]
    scores = {}
    for position, encoded in images.stream(sample):
        try:
            pixels = decode(encoded)
        except BadImage:
            continue
        if _is_photograph(pixels):
            scores[position] = score(pixels)
    return Placement(np.array(list(scores), np.int64), np.array(list(scores.values())))


def score(pixels: np.ndarray) -> float:
    """Return the log-odds that a (112, 112, 3) uint8 RGB image is an aligned crop."""
    weights = np.array([row[4:] for row in _REGIONS.values()])
    return float(np.sum(weights * region_features(pixels)) + _BIAS)


def region_features(pixels: np.ndarray) -> np.ndarray:
    """Return (regions, 3) the mean darkness, horizontal edges and vertical edges in each region of an RGB image."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    darkness = _blur(grey, _COARSE_BLUR) - _blur(grey, _FINE_BLUR)
    # Adding one grey level to each divisor keeps the noise in a plain area from being amplified.
    darkness /= np.sqrt(_blur(darkness**2, _CONTRAST_BLUR)) + 1
    horizontal_edges, vertical_edges = np.abs(np.gradient(grey))
    edge_contrast = _blur(horizontal_edges + vertical_edges, _CONTRAST_BLUR) + 1
    maps = np.stack([darkness, horizontal_edges / edge_contrast, vertical_edges / edge_contrast])
    return np.einsum("ryx,fyx->rf", _region_masks(), maps)


def _blur(image: np.ndarray, deviation: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), deviation)


@cache
def _region_masks() -> np.ndarray:
    """Return (regions, 56, 56) the weight of each pixel in each region. Each region's weights add up to 1."""
    y, x = np.mgrid[:_SIDE, :_SIDE] * 2 + 0.5  # These coordinates are in the full-size crop's pixels.
    masks = []
    for offset, centre_y, width, height, *_ in _REGIONS.values():
        squared_distance = ((np.abs(x - CROP / 2) - offset) / width) ** 2 + ((y - centre_y) / height) ** 2
        mask = np.exp(-squared_distance / 2)
        masks.append(mask / mask.sum())
    return np.array(masks, np.float32)


def _is_photograph(pixels: np.ndarray) -> bool:
    """Return False if the centre is flat, as in a blank or a diagram. Such an image says nothing about alignment."""
    middle = pixels[CROP // 4 : -CROP // 4, CROP // 4 : -CROP // 4, 1]
    return all(np.mean(np.diff(middle, axis=axis) == 0) <= _MOST_FLAT_SHARE for axis in (0, 1))
