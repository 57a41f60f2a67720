"""Finds the few nearest classes of each image.

This search is the most expensive step of the noise model, so later passes only rescore these candidates.
"""

from torch import Tensor

from facenoise.noise.scores import Centroids
from facenoise.noise.search import index

_CANDIDATES = 4
# While images × classes stays below this limit, comparing every image with every class takes only seconds.
_EXHAUSTIVE_UP_TO = {"cpu": 1e9, "cuda": 1e12}
SURE = 0.9  # Above this P(clean), no score against another class would change an image's verdict.


def is_exhaustive(centroids: Centroids) -> bool:
    """Return whether the set is small enough to compare every image with every class."""
    return len(centroids.labels) * centroids.classes <= _EXHAUSTIVE_UP_TO[centroids.labels.device.type]


def nearest_classes(centroids: Centroids, wanted: Tensor, known: Tensor | None = None) -> Tensor:
    """Return (N, k) the nearest classes of each image, the nearest first. Every rank must call this.

    Args:
        centroids: The class centroids, which also hold the N images.
        wanted: (N,) bool. In a large set, only these images are compared with every class.
        known: The result of an earlier search, which is reused for the other images. By default, the candidates of
            those images are the neighbours of their given class.
    """
    search = index(centroids.directions, _CANDIDATES)
    if is_exhaustive(centroids):
        return centroids.faces.for_each_row(lambda _, rows: search(rows)[1].int())
    fallback = centroids.neighbours[1][:, :_CANDIDATES].int()[centroids.labels] if known is None else known

    def find(ids: Tensor, rows: Tensor) -> Tensor:
        classes = fallback[ids].long()
        classes = classes.gather(1, centroids.cosines(rows, classes).argsort(dim=1, descending=True))
        is_wanted = wanted[ids]
        classes[is_wanted] = search(rows[is_wanted])[1]
        return classes.int()

    return centroids.faces.for_each_row(find)
