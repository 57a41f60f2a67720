"""What the papers plot about a finished run whose true labels are known."""

from pathlib import Path

import numpy as np
import torch.nn.functional as F
from sklearn.manifold import TSNE

from facenoise.data.corruption.uniform import Truth
from facenoise.distributed import is_main
from facenoise.files import FORMAT, staged
from facenoise.seeding import generator
from facenoise.training.experiment import Experiment

_SCORED = 10_000  # Samples in the histogram of losses.
_MAPPED = 800  # Samples in the t-SNE map, from so many of the largest classes:
_MAPPED_CLASSES = 10


def true_transition(truth: Truth, given: np.ndarray, classes: int) -> np.ndarray:
    """(c + 1, c) the realised P(given | true), with the outsiders' row last. A row with no sample is NaN."""
    cells = truth.labels % (classes + 1) * classes + given
    counts = np.bincount(cells, minlength=(classes + 1) * classes).reshape(-1, classes)
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(1, keepdims=True)


def write_diagnostics(experiment: Experiment, path: Path, *, feature_map: bool) -> None:
    """Writes an .npz for `compare`'s plots, which is nearly empty if the truth is unknown. All ranks call this."""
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
    ids = np.sort(rng.permutation(len(truth.labels))[:_SCORED])
    losses = experiment.feeds["train"].score(lambda batch: experiment.method.sample_loss(batch)[:, None], ids)
    return {"losses": losses[:, 0].cpu().numpy(), "kinds": truth.noise_types[ids]}


def _transition_errors(experiment: Experiment, truth: Truth) -> dict[str, np.ndarray]:
    """The ℓ1 error of each row of the method's matrix; NaN for an outsiders' row that it lacks."""
    estimate = experiment.method.transition()
    if estimate is None:
        return {}
    data = experiment.run_data.train
    expected = true_transition(truth, data.labels, len(data.classes))
    errors = np.full(len(expected), np.nan)
    errors[: len(estimate)] = np.abs(estimate.cpu().numpy() - expected[: len(estimate)]).sum(1)
    return {"transition_errors": errors}


def _feature_map(experiment: Experiment, truth: Truth, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A t-SNE map of the largest classes, with the outsiders that carry their labels."""
    data = experiment.run_data.train
    shown = np.argsort(-data.class_sizes(), kind="stable")[:_MAPPED_CLASSES]
    classes = np.where(truth.labels < 0, data.labels, truth.labels)
    ids = np.sort(rng.permutation(np.flatnonzero(np.isin(classes, shown)))[:_MAPPED])
    if len(ids) <= 3:
        return {}
    net = experiment.method.net
    features = experiment.feeds["train"].score(lambda batch: F.normalize(net.features(batch.images)), ids)
    mapper = TSNE(perplexity=min(30, (len(ids) - 1) / 3), init="random", max_iter=500, random_state=0)
    return {"points": mapper.fit_transform(features.cpu().numpy()), "classes": truth.labels[ids]}
