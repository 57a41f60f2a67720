"""What the papers plot about a finished run whose true labels are known."""

from pathlib import Path

import numpy as np
import torch
from sklearn.manifold import TSNE

from facenoise.data.corruption.uniform import Truth
from facenoise.distributed import is_main
from facenoise.experiments.experiment import Experiment
from facenoise.files import FORMAT, staged
from facenoise.seeding import generator

_SCORED, _MAPPED, _MAPPED_CLASSES = 10_000, 800, 10


def true_transition(truth: Truth, given: np.ndarray, classes: int) -> np.ndarray:
    """(c + 1, c) the realised P(given | true), with the outsiders' row last. A row with no sample is NaN."""
    cells = truth.labels % (classes + 1) * classes + given
    counts = np.bincount(cells, minlength=(classes + 1) * classes).reshape(-1, classes)
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(1, keepdims=True)


def write_diagnostics(experiment: Experiment, path: Path, *, feature_map: bool) -> None:
    method, feed, data = experiment.method, experiment.feeds["train"], experiment.run_data.train
    truth, rng, arrays = experiment.run_data.truth, generator(0, "diagnostics"), {"format": np.array(FORMAT)}
    if truth:
        ids = np.sort(rng.permutation(len(data))[:_SCORED])
        losses = feed.score(lambda batch: method.sample_loss(batch)[:, None], ids)[:, 0]
        arrays |= {"losses": losses.cpu().numpy(), "kinds": truth.kinds[ids]}
    if truth and (estimate := method.transition()) is not None:
        expected = true_transition(truth, data.labels, len(data.classes))
        arrays["transition_errors"] = errors = np.full(len(expected), np.nan)
        errors[: len(estimate)] = np.abs(estimate.cpu().numpy() - expected[: len(estimate)]).sum(1)
    if truth and feature_map:
        shown = np.argsort(-data.class_sizes(), kind="stable")[:_MAPPED_CLASSES]
        pool = np.flatnonzero(np.isin(np.where(truth.labels < 0, data.labels, truth.labels), shown))
        ids = np.sort(rng.permutation(pool)[:_MAPPED])
        if len(ids) > 3:
            features = feed.score(lambda batch: torch.nn.functional.normalize(method.net.features(batch.images)), ids)
            mapper = TSNE(perplexity=min(30, (len(ids) - 1) / 3), init="random", max_iter=500, random_state=0)
            arrays |= {"points": mapper.fit_transform(features.cpu().numpy()), "classes": truth.labels[ids]}
    if is_main():
        with staged(path) as scratch:
            np.savez(scratch, allow_pickle=False, **arrays)
