"""Computes the data for `compare`'s plots of a finished run whose true labels are known."""

from pathlib import Path

import numpy as np
import torch.nn.functional as F
from sklearn.manifold import TSNE

from facenoise.data.corruption.uniform import Truth
from facenoise.distributed import is_main
from facenoise.files import FORMAT, staged
from facenoise.seeding import generator
from facenoise.training.experiment import Experiment

_HISTOGRAM_SAMPLES = 10_000  # The histogram of losses shows at most this number of samples.
# The t-SNE map shows at most this number of samples, from this number of the largest classes.
_MAP_SAMPLES = 800
_MAP_CLASSES = 10


def true_transition(truth: Truth, given: np.ndarray, classes: int) -> np.ndarray:
    """Return (c + 1, c) the observed P(given | true). The last row is for strangers, and an empty row is NaN."""
    cells = truth.labels % (classes + 1) * classes + given
    counts = np.bincount(cells, minlength=(classes + 1) * classes).reshape(-1, classes)
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(1, keepdims=True)


def write_diagnostics(experiment: Experiment, path: Path, *, feature_map: bool) -> None:
    """Write the .npz for `compare`'s plots. It has no data if the true labels are unknown. Every rank calls this."""
    arrays = {"format": np.array(FORMAT)}
    if truth := experiment.run_data.truth:
        rng = generator(0, "diagnostics")
        arrays |= _losses(experiment, truth, rng)
        arrays |= _transition_errors(experiment, truth)
        if feature_map:
            arrays |= _feature_map(experiment, truth, rng)
    if is_main():
        with staged(path) as scratch:
            np.savez(scratch, allow_pickle=False, **arrays)


def _losses(experiment: Experiment, truth: Truth, rng: np.random.Generator) -> dict[str, np.ndarray]:
    ids = np.sort(rng.permutation(len(truth.labels))[:_HISTOGRAM_SAMPLES])
    losses = experiment.feeds["train"].score(lambda batch: experiment.method.sample_loss(batch)[:, None], ids)
    return {"losses": losses[:, 0].cpu().numpy(), "kinds": truth.noise_types[ids]}


def _transition_errors(experiment: Experiment, truth: Truth) -> dict[str, np.ndarray]:
    """Return the ℓ1 error of each row of the method's transition matrix, with NaN if it has no row for strangers."""
    estimate = experiment.method.transition()
    if estimate is None:
        return {}
    data = experiment.run_data.train
    expected = true_transition(truth, data.labels, len(data.classes))
    errors = np.full(len(expected), np.nan)
    errors[: len(estimate)] = np.abs(estimate.cpu().numpy() - expected[: len(estimate)]).sum(1)
    return {"transition_errors": errors}


def _feature_map(experiment: Experiment, truth: Truth, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return a t-SNE map of the largest classes, including the strangers who have those classes' labels."""
    data = experiment.run_data.train
    shown = np.argsort(-data.class_sizes(), kind="stable")[:_MAP_CLASSES]
    classes = np.where(truth.labels < 0, data.labels, truth.labels)
    ids = np.sort(rng.permutation(np.flatnonzero(np.isin(classes, shown)))[:_MAP_SAMPLES])
    if len(ids) <= 3:
        return {}
    net = experiment.method.net
    features = experiment.feeds["train"].score(lambda batch: F.normalize(net.features(batch.images)), ids)
    mapper = TSNE(perplexity=min(30, (len(ids) - 1) / 3), init="random", max_iter=500, random_state=0)
    return {"points": mapper.fit_transform(features.cpu().numpy()), "classes": truth.labels[ids]}
