"""On simulated vectors with half their labels wrong, each leading method gives a better embedder than ArcFace."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors
from torch import nn
from vector_runs import trainer

from facenoise import load_recipe
from facenoise.engine.loop import Trainer
from facenoise.methods import ArcFace, ExtendedT, Triage
from facenoise.methods.evidentialmix import EvidentialMixMethod
from facenoise.methods.extended_t import ExtendedTMethod
from facenoise.methods.triage import TriageMethod
from facenoise.recipe import Head, Recipe, Schedule

SEEDS = (0, 1)
SCHEDULE = Schedule(epochs=20, batch_size=100, lr=0.05, milestones=(0.7, 0.9))
MARGIN = 0.3
# These suit 20 classes. At 16, EvidentialMix's NetS collapses in its warm-up.
SCALES = {"extended_t": 16, "triage": 16, "evidentialmix": 8}
WIDTH = 32

# Each method, and a patch that gives every sample the weight 1.
METHODS = {
    "extended_t": (
        ExtendedT(),
        mock.patch.object(ExtendedTMethod, "weights", lambda _, logits, labels, clusters: torch.ones(len(labels))),
    ),
    "triage": (
        Triage(),
        mock.patch.object(TriageMethod, "weights", lambda self, ids: torch.ones(len(self.targets[ids]))),
    ),
    "evidentialmix": (
        load_recipe("ms1mv0_evidentialmix").method,
        mock.patch.object(EvidentialMixMethod, "divide", lambda *_: None),  # Every P(clean) stays 1.
    ),
}


def backbone():
    """Wide enough to memorise wrong labels."""
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, WIDTH))


def d_prime(embeddings, people):
    """By how many deviations pairs of one person score above pairs of two."""
    first, second = torch.triu_indices(len(people), len(people), 1)
    cosines = F.cosine_similarity(embeddings[first], embeddings[second])
    is_genuine = people[first] == people[second]
    genuine = cosines[is_genuine]
    impostor = cosines[~is_genuine]
    return float((genuine.mean() - impostor.mean()) / ((genuine.var() + impostor.var()) / 2).sqrt())


@mock.patch.object(Trainer, "save", lambda _: None)
def held_out_d_prime(method, scale, folder):
    """Trains on 30 noisy samples of each of 20 classes, and tests on others by their true labels. Mean of the seeds."""
    scores = []
    for seed in SEEDS:
        vectors, labels, true = noisy_vectors(classes=20, each=40, closed=0.25, outside=0.25, spread=0.7, seed=seed)
        trained = torch.arange(len(labels)) % 40 < 30
        tested = ~trained & (true >= 0)
        recipe = Recipe(method=method, head=Head(scale=scale, margin=MARGIN), schedule=SCHEDULE)
        run = trainer(recipe, folder / str(seed), (vectors[trained], labels[trained]), backbone, WIDTH)
        run.validation = None  # It would be a part of the training set.
        run.run()
        scores.append(d_prime(run.method.net.embed(vectors[tested]).detach(), true[tested]))
    return np.mean(scores)


@pytest.fixture(scope="module")
def arcface(tmp_path_factory):
    """At the better of the scales."""
    return max(held_out_d_prime(ArcFace(), scale, tmp_path_factory.mktemp("arcface")) for scale in {*SCALES.values()})


@pytest.mark.parametrize("name", ["extended_t", "triage", pytest.param("evidentialmix", marks=pytest.mark.slow)])
def test_it_beats_arcface_and_owes_that_to_its_weights(name, arcface, tmp_path):
    """Triage's in-batch negatives and EvidentialMix's further steps help too, so ArcFace alone is too low a bar."""
    method, all_weights_one = METHODS[name]
    weighted = held_out_d_prime(method, SCALES[name], tmp_path / "weighted")
    with all_weights_one:
        unweighted = held_out_d_prime(method, SCALES[name], tmp_path / "unweighted")
    assert weighted > arcface + 0.75
    assert weighted > unweighted + 0.2
