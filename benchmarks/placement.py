"""Fits the weights in facenoise/data/placement.py, and measures how often that module misjudges a set.

People are split in two by their folder's name. The weights are fitted on one half, and measured on the other.
The unaligned examples are the raw photos resized to 112×112, and their faces at other scales and positions.
"""

import argparse
import zlib
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from facenoise.alignment.photos import read_photo
from facenoise.alignment.retinaface import RetinaFace
from facenoise.alignment.search import find_faces
from facenoise.alignment.warp import TEMPLATE, similarity
from facenoise.alignment.weights import load_weights
from facenoise.data.images import CROP, decode
from facenoise.data.placement import SAMPLED, Placement, region_features, score
from facenoise.data.synthetic import synthetic_faces

MOST_IMAGES = 1000  # The most images to read of each kind.
SET_SIZES = (8, 16, 64, SAMPLED)
TRIALS = 1000
# The ranges of the face's scale, and of its shift to the right and down in pixels, in each kind of unaligned image.
POSES = {
    "scale 0.35": ((0.33, 0.37), (-2, 2), (-27, -23)),
    "scale 0.7": ((0.67, 0.73), (-2, 2), (-10, -6)),
    "scale 0.85": ((0.81, 0.89), (-2, 2), (-7, -3)),
    "scale 1.3": ((1.24, 1.36), (-2, 2), (-10, -6)),
    "14 pixels up": ((0.95, 1.05), (-2, 2), (-16, -12)),
    "14 pixels right": ((0.95, 1.05), (12, 16), (-2, 2)),
    "loose boxes": ((0.5, 0.9), (-10, 10), (-20, 0)),
    "anywhere": ((0.3, 0.7), (-25, 25), (-35, 5)),
}
VIEWS = 3  # The number of random views of each photo in each pose.
MOST_TILT = 8  # The largest rotation, in degrees.

Kinds = dict[str, list[np.ndarray]]


def read_half(pattern: str, half: int) -> list[np.ndarray]:
    """Return the images of one half of the people in `pattern`. The first wildcard's folder is the person."""
    depth = next(place for place, part in enumerate(Path(pattern).parts) if "*" in part)
    paths = [path for path in sorted(Path().glob(pattern)) if zlib.crc32(path.parts[depth].encode()) % 2 == half]
    return [read_photo(path) for path in paths[:: -(-len(paths) // MOST_IMAGES)]]


def shrunk(photo: np.ndarray) -> np.ndarray:
    return cv2.resize(photo, (CROP, CROP), interpolation=cv2.INTER_AREA)


def misplaced(photos: list[np.ndarray], detector: RetinaFace, rng: np.random.Generator) -> Kinds:
    """Return the faces of `photos` in each of the `POSES`."""
    faces = zip(photos, find_faces(detector, photos), strict=True)
    warps = [(photo, np.vstack([similarity(found[0].landmarks), [0, 0, 1]])) for photo, found in faces if found]
    kinds: Kinds = {name: [] for name in POSES}
    for name, ranges in POSES.items():
        for photo, warp in warps * VIEWS:
            scale, right, down = (rng.uniform(*bounds) for bounds in ranges)
            move = cv2.getRotationMatrix2D(TEMPLATE.mean(0).tolist(), rng.uniform(-MOST_TILT, MOST_TILT), scale)
            move[:, 2] = move[:, 2] + (right, down)
            large = cv2.warpAffine(photo, 2 * move @ warp, (2 * CROP, 2 * CROP), borderMode=cv2.BORDER_REPLICATE)
            kinds[name].append(shrunk(large))
    return kinds


def examples(options: argparse.Namespace, half: int) -> tuple[Kinds, Kinds]:
    """Return the aligned and the unaligned images of one half of the people."""
    aligned = {pattern: read_half(pattern, half) for pattern in options.crops}
    drawn = synthetic_faces(100, 3, seed=half).images
    aligned["drawn faces"] = list(map(decode, drawn.read(np.arange(len(drawn)))))
    photos = {pattern: read_half(pattern, half) for pattern in options.photos}
    unaligned = {pattern: list(map(shrunk, images)) for pattern, images in photos.items()}
    detector = RetinaFace(load_weights(options.weights), torch.device("cpu"))
    return aligned, unaligned | misplaced(photos[options.photos[0]], detector, np.random.default_rng(half))


def fit(aligned: Kinds, unaligned: Kinds) -> None:
    """Print the weights. Each kind of image counts as much as 200 images."""
    kinds = [(images, 1) for images in aligned.values()] + [(images, 0) for images in unaligned.values()]
    features = [region_features(image).ravel() for images, _ in kinds for image in images]
    labels = [label for images, label in kinds for _ in images]
    weights = [200 / len(images) for images, _ in kinds for _ in images]
    model = LogisticRegression(max_iter=1000).fit(features, labels, sample_weight=weights)
    print(model.coef_.reshape(-1, 3).round(1).tolist(), model.intercept_.round(1), sep="\n")


def print_row(name: str, sets_by_size: Iterable[list[np.ndarray]]) -> None:
    cells = []
    for sets in sets_by_size:
        tests = [Placement(np.arange(len(scores)), scores) for scores in sets]
        doubted = np.mean([test.is_doubtful for test in tests])
        refused = np.mean([test.is_unaligned for test in tests])
        cells.append(f"{100 * doubted:.1f} / {100 * refused:.1f}")
    print("|", " | ".join([name, *cells]), "|")


def measure(aligned: Kinds, unaligned: Kinds) -> None:
    """Print the percentages of sets that are doubted and refused. A set is consecutive images, so has few people."""
    rng = np.random.default_rng(0)
    scores = {name: np.array(list(map(score, images))) for name, images in (aligned | unaligned).items()}

    def run_of(name: str, size: int) -> np.ndarray:
        return scores[name].take(rng.integers(len(scores[name])) + np.arange(size), mode="wrap")

    print("| Images in the set |", " | ".join(map(str, SET_SIZES)), "|")
    for name in scores:
        print_row(name, ([run_of(name, size) for _ in range(TRIALS)] for size in SET_SIZES))
    crops = next(iter(aligned))
    photos = next(iter(unaligned))
    for share in (0.125, 0.25, 0.5):
        counts = [(round(share * size), size - round(share * size)) for size in SET_SIZES]
        mixes = ([np.append(run_of(photos, bad), run_of(crops, good)) for _ in range(TRIALS)] for bad, good in counts)
        print_row(f"{share:.1%} unaligned", mixes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crops", nargs="+", required=True, help="relative glob patterns, each of one kind of crops")
    parser.add_argument("--photos", nargs="+", required=True, help="the same for raw photos; the first must be loose")
    parser.add_argument("--weights", type=Path, help="RetinaFace's weights")
    parser.add_argument("--fit", action="store_true", help="print new weights, and measure nothing")
    arguments = parser.parse_args()
    if arguments.fit:
        fit(*examples(arguments, half=0))
    else:
        measure(*examples(arguments, half=1))
