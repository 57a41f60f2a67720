import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors, rows_of
from sklearn.metrics import adjusted_rand_score

from facenoise.noise import evidence, store
from facenoise.noise.clustering import cluster
from facenoise.noise.evidence import estimate_labels, own_scores


def estimate_of(vectors, labels, function=estimate_labels):
    with rows_of(vectors) as embeddings:
        return function(embeddings, labels, int(labels.max()) + 1, np.random.default_rng(0))


@pytest.mark.parametrize(("closed", "outside"), [(0, 0), (0.2, 0.2), (0.4, 0), (0, 0.4), (0.15, 0.45)])
def test_planted_noise_is_measured_and_found(closed, outside):
    vectors, given, true = noisy_vectors(closed=closed, outside=outside, spread=0.8)
    estimate = estimate_of(vectors, given)
    assert estimate.noise_rate == pytest.approx(closed + outside, abs=0.04)
    assert estimate.p_closed.mean() == pytest.approx(closed, abs=0.05)
    assert ((estimate.p_clean < 0.5) == (given != true)).float().mean() > 0.95
    flipped = (true >= 0) & (true != given)
    assert (estimate.nearest_other != true)[flipped].sum() <= 0.03 * flipped.sum()
    assert estimate.overlap < 0.1


def test_a_weak_embedder_shows_as_overlap():
    assert estimate_of(*noisy_vectors(spread=4)[:2]).overlap > 0.3


def test_own_scores_leave_the_sample_out(monkeypatch):
    monkeypatch.setattr(evidence, "_PASSES", 1)
    monkeypatch.setattr(store, "_CHUNK", 7)
    vectors, given, _ = noisy_vectors(classes=5, each=6)
    rests = torch.stack([vectors[(given == given[i]) & (torch.arange(30) != i)].sum(0) for i in range(30)])
    scores = estimate_of(vectors, given).own_scores
    torch.testing.assert_close(scores, F.cosine_similarity(vectors, rests), atol=1e-3, rtol=0)
    assert torch.equal(estimate_of(vectors, given, own_scores), scores)


def test_tiny_classes_and_unreadable_images_are_not_checked():
    vectors, given, _ = noisy_vectors(classes=20, each=10, closed=0, outside=0)
    vectors[0] = 0
    strangers = F.normalize(torch.randn(300, 64))
    estimate = estimate_of(torch.cat([vectors, strangers]), torch.cat([given, 20 + torch.arange(300) // 2]))
    assert estimate.checked.tolist() == [False] + [True] * 199 + [False] * 300
    assert estimate.noise_rate < 0.02


@pytest.mark.parametrize("labels", [torch.arange(12), torch.arange(12) % 2, torch.arange(12) % 3])
@pytest.mark.parametrize("vectors", [F.normalize(torch.ones(12, 4)), torch.zeros(12, 4)])
def test_degenerate_input_gives_probabilities(vectors, labels):
    probabilities = estimate_of(vectors, labels).probabilities
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(12))


def test_planted_blobs_are_found():
    vectors, given, _ = noisy_vectors(classes=3, each=50, closed=0, outside=0, spread=0.3)
    with rows_of(vectors) as features:
        assert adjusted_rand_score(given, cluster(features, 3, np.random.default_rng(0))) == 1
