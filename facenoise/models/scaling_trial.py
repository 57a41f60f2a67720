"""Finds how an ONNX embedder wants its pixels scaled, by trying each usual way on some of the user's faces.

A wrong scaling raises no error. It only makes a good model a poor one.
"""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor

from facenoise.data.dataset import rank_in_class
from facenoise.data.images import BadImage, Images, decode
from facenoise.data.loading.augment import to_inputs
from facenoise.distributed import gather_json, is_main
from facenoise.errors import UserError, require
from facenoise.files import cache_subfolder, read_json, write_json
from facenoise.models.conventions import SCALINGS
from facenoise.models.embedders import ImageEmbedder
from facenoise.models.onnx_embedder import OnnxEmbedder
from facenoise.progress import log, track
from facenoise.seeding import generator

_FACES = 240
_EACH = 4  # Of a person. Their six pairs keep some of one person, even where half the labels are wrong.
_BATCH = 48
_LEAST_PAIRS = 10  # Of each kind, to choose a scaling;
_LEAST_PAIRS_TO_REFUSE = 100  # and of one person, to call a model useless.
_CLEARLY_BETTER = 1.1  # Than the likeliest scaling's separation. Two scalings that are nearly alike differ by less.
_STANDARD_ERRORS = 3


class _Result(NamedTuple):
    separation: float  # By how many of their deviations the pairs of two people score under those of one.
    auc: float


def settle_scaling(embedder: object, images: Images, labels: np.ndarray) -> None:
    """Settles an ONNX embedder's scaling if that is unknown, and says how it is fed. Every rank calls this.

    Args:
        embedder: Any model. Only an `OnnxEmbedder` needs this.
        images: N crops.
        labels: (N,) numbers from 0 that say who is in each. Many may be wrong.

    Raises:
        UserError: If with no scaling it tells these people apart.
    """
    if not isinstance(embedder, OnnxEmbedder):
        return
    basis = ""
    if not embedder.convention.is_scaling_known:
        scaling, basis = gather_json(_choose(embedder, images, labels) if is_main() else None)[0]
        require(scaling, basis)
        embedder.convention = replace(embedder.convention, scaling=scaling, is_scaling_known=True)
        basis = f" {basis} --scaling and --channels overrule this."
    log.info("%s: %s.%s", embedder.path.name, embedder.convention.describe(), basis)


def _choose(embedder: OnnxEmbedder, images: Images, labels: np.ndarray) -> tuple[str | None, str]:
    """The scaling and a sentence on why; or None and the reason to refuse the model."""
    pixels, people = _sample(images, labels, embedder)
    is_same = (people[:, None] == people)[np.triu_indices(len(people), 1)]
    likeliest = embedder.convention.scaling
    if min(is_same.sum(), (~is_same).sum()) < _LEAST_PAIRS:
        return likeliest, "That scaling is a guess, since too few people have two images to try it on."

    results = _cached_trials(embedder, pixels, is_same)
    best = max(results, key=lambda scaling: results[scaling].separation)
    chance = 0.5 + _STANDARD_ERRORS * math.sqrt((1 / is_same.sum() + 1 / (~is_same).sum()) / 12)  # Mann and Whitney's.
    highest = max(result.auc for result in results.values())
    is_useless = all(result == (0, 0.5) for result in results.values())
    if is_useless or (highest < chance and is_same.sum() >= _LEAST_PAIRS_TO_REFUSE):
        return None, (
            f"{embedder.path} tells nobody apart: on {len(people)} of these faces, its best AUC with any scaling is "
            f"{highest:.2f}, where chance is 0.5. Check that it is a face embedder, and that the labels go with the "
            "images. To use it all the same, give --scaling."
        )
    is_better = (
        results[best].auc > chance and results[best].separation > _CLEARLY_BETTER * results[likeliest].separation
    )
    aucs = ", ".join(f"{scaling} {result.auc:.3f}" for scaling, result in results.items())
    return best if is_better else likeliest, f"Each scaling's AUC on {len(people)} of these faces: {aucs}."


def _sample(images: Images, labels: np.ndarray, embedder: ImageEmbedder) -> tuple[np.ndarray, np.ndarray]:
    """(n, H, W, 3) a few images each of random people who have two or more, and (n,) their labels."""
    rng = generator(0, "scaling")
    people = rng.permutation(np.flatnonzero(np.bincount(labels) > 1))[:_FACES]
    ids = rng.permutation(np.flatnonzero(np.isin(labels, people)))
    if len(ids):
        ids = ids[rank_in_class(labels[ids]) < max(_EACH, _FACES // len(people))]
    ids = ids[np.argsort(labels[ids], kind="stable")][:_FACES]
    size = embedder.size_for(images)
    decoded = {}
    for i, encoded in images.stream(ids):
        with suppress(BadImage):
            decoded[i] = decode(encoded, size)
    return np.array(list(decoded.values()), np.uint8), labels[list(decoded)]


def _cached_trials(embedder: OnnxEmbedder, pixels: np.ndarray, is_same: np.ndarray) -> dict[str, _Result]:
    """By scaling. With a large model they take a minute on a CPU, so a second command reads them from the cache."""
    key = hashlib.sha256(embedder.fingerprint().encode() + pixels.tobytes() + is_same.tobytes()).hexdigest()
    with suppress(UserError, OSError):
        stored = read_json(cache_subfolder("trials") / key)
        return {scaling: _Result(*stored[scaling]) for scaling in SCALINGS}

    batches = to_inputs(torch.from_numpy(pixels)).split(_BATCH)
    results = {
        scaling: _try(embedder, scaling, batches, is_same)
        for scaling in track(SCALINGS, len(SCALINGS), "Trying scalings")
    }
    with suppress(UserError, OSError):
        write_json(cache_subfolder("trials") / key, results)
    return results


def _try(embedder: OnnxEmbedder, scaling: str, batches: Sequence[Tensor], is_same: np.ndarray) -> _Result:
    convention = embedder.convention
    embedder.convention = replace(convention, scaling=scaling)
    try:
        unit = F.normalize(torch.cat([embedder.forward(batch) for batch in batches]).double()).numpy()
    finally:
        embedder.convention = convention
    cosines = (unit @ unit.T)[np.triu_indices(len(unit), 1)]
    deviation = cosines[~is_same].std()
    if not (np.isfinite(cosines).all() and deviation > 1e-9):
        return _Result(0, 0.5)
    separation = (cosines[is_same].mean() - cosines[~is_same].mean()) / deviation
    return _Result(float(separation), float(roc_auc_score(is_same, cosines)))
