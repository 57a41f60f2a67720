"""These functions need every rank's data. A method cannot implement them, because it never calls a collective.

Each function gives the same result on every rank. All but `mix_images` are for a round's `prepare`, and take the
`EmbeddingStore` that `run.scan` returns. `CLEAN`, `CLOSED` and `OPEN` are the columns of any (N, 3) probabilities.
"""

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.embedding.store import EmbeddingStore
from facenoise.noise.clustering import cluster
from facenoise.noise.estimate import MIN_CLASS_SIZE, estimate_labels
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.noise.outliers import outlier_factors
from facenoise.plugin.mixup import mix_images

__all__ = [
    "CLEAN",
    "CLOSED",
    "MIN_CLASS_SIZE",
    "OPEN",
    "EmbeddingStore",
    "LabelEstimate",
    "cluster",
    "estimate_labels",
    "mix_images",
    "outlier_factors",
]
