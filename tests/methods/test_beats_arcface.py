"""On simulated vectors with half their labels wrong, each leading method's shipped settings beat ArcFace's.

The method, the head and the schedule come unchanged from the noisy-LFW recipes, which are meant for small sets.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors
from torch import nn
from vector_runs import trainer

from facenoise import load_recipe
from facenoise.engine.loop import Trainer
from facenoise.methods.evidentialmix import EvidentialMixMethod
from facenoise.methods.extended_t import ExtendedTMethod
from facenoise.methods.triage import TriageMethod

WIDTH = 32

# For each shipped recipe, a patch that makes the method trust every label.
TRUSTING = {
    "extended_t3": mock.patch.object(
        ExtendedTMethod, "weights", lambda _, logits, labels, clusters: torch.ones(len(labels))
    ),
    "triage": mock.patch.object(TriageMethod, "update_labels", lambda *_: None),
    "evidentialmix": mock.patch.object(EvidentialMixMethod, "divide", lambda *_: None),  # Every P(clean) stays 1.
}


def backbone():
    """Return a network that is wide enough to memorise wrong labels."""
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, WIDTH))


def d_prime(embeddings, people):
    """Return by how many standard deviations genuine pairs score above impostor pairs."""
    first, second = torch.triu_indices(len(people), len(people), 1)
    cosines = F.cosine_similarity(embeddings[first], embeddings[second])
    is_genuine = people[first] == people[second]
    genuine = cosines[is_genuine]
    impostor = cosines[~is_genuine]
    return float((genuine.mean() - impostor.mean()) / ((genuine.var() + impostor.var()) / 2).sqrt())


@mock.patch.object(Trainer, "save", lambda _: None)
def held_out_d_prime(name, folder):
    """Train noisy_lfw_NAME on 30 noisy samples of each of 20 classes. Return d' on further samples."""
    vectors, labels, true = noisy_vectors(classes=20, each=40, closed=0.25, outside=0.25, spread=0.7)
    trained = torch.arange(len(labels)) % 40 < 30
    tested = ~trained & (true >= 0)
    run = trainer(load_recipe(f"noisy_lfw_{name}"), folder, (vectors[trained], labels[trained]), backbone, WIDTH)
    run.validation = None  # It would be a part of the training set.
    run.run()
    return d_prime(run.method.net.embed(vectors[tested]).detach(), true[tested])


@pytest.fixture(scope="module")
def arcface(tmp_path_factory):
    return held_out_d_prime("arcface", tmp_path_factory.mktemp("arcface"))


@pytest.mark.parametrize("name", ["extended_t3", "triage", pytest.param("evidentialmix", marks=pytest.mark.slow)])
def test_it_beats_arcface_and_owes_that_to_its_noise_estimate(name, arcface, tmp_path):
    """EvidentialMix's further steps help too, so ArcFace alone is too low a bar."""
    shipped = held_out_d_prime(name, tmp_path / "shipped")
    with TRUSTING[name]:
        trusting = held_out_d_prime(name, tmp_path / "trusting")
    assert shipped > arcface + 0.75
    assert shipped > trusting + 0.2
