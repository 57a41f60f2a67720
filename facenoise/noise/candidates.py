"""Each image's few nearest classes. This search is the costly step, so the passes only score those again."""

from torch import Tensor

from facenoise.noise.scores import Centroids
from facenoise.noise.search import index

_CANDIDATES = 4
# Up to so many images × classes, every image is searched for, since that takes only seconds.
_EXHAUSTIVE_UP_TO = {"cpu": 1e9, "cuda": 1e12}
SURE = 0.9  # An image that is believed so far is its class's person's, and its other score will not change that.


def is_exhaustive(centroids: Centroids) -> bool:
    """Whether the set is small enough for `nearest_classes` to search for every image."""
    return len(centroids.labels) * centroids.classes <= _EXHAUSTIVE_UP_TO[centroids.labels.device.type]


def nearest_classes(centroids: Centroids, wanted: Tensor, known: Tensor | None = None) -> Tensor:
    """(N, a few) each image's nearest classes, the nearest first. Every rank calls this.

    Args:
        centroids: Of the classes, with the N images.
        wanted: (N,) bool. In a large set, only these images are compared with every class.
        known: An earlier result, which stands for the others. By default they get their own class's neighbours.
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
