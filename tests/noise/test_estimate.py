"""The noise model, on synthetic vectors whose truth is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors, rows_of
from sklearn.metrics import adjusted_rand_score, f1_score, precision_recall_curve
from torch.testing import assert_close

from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.embedding import store
from facenoise.noise import candidates
from facenoise.noise.candidates import nearest_classes
from facenoise.noise.clustering import cluster
from facenoise.noise.estimate import estimate_labels
from facenoise.noise.hard_faces import face_shifts
from facenoise.noise.score_mixture import Mixture
from facenoise.noise.scores import Centroids
from facenoise.noise.search import index
from facenoise.noise.whitening import whitened


def estimate_of(vectors, labels):
    with rows_of(vectors) as embeddings:
        return estimate_labels(embeddings, labels, int(labels.max()) + 1, np.random.default_rng(0))


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def photos(people, spread=0.8, seed=1):
    """A unit vector of each of `people`, who are numbers under 2,000."""
    return F.normalize(normal(2000, 64)[people] + spread * normal(len(people), 64, seed=seed))


@pytest.mark.parametrize(("closed", "outside"), [(0, 0), (0.2, 0.2), (0.4, 0), (0, 0.4), (0.15, 0.45)])
def test_planted_noise_is_measured_and_found(closed, outside):
    vectors, given, true = noisy_vectors(closed=closed, outside=outside, spread=0.8)
    estimate = estimate_of(vectors, given)
    assert estimate.noise_rate == pytest.approx(float((given != true).float().mean()), abs=0.005)
    assert estimate.p_closed.mean() == pytest.approx(closed, abs=0.03)
    assert ((estimate.noise_types != CLEAN) == (given != true)).float().mean() > 0.995
    moved = estimate.noise_types == CLOSED
    assert (estimate.nearest_other != true)[moved].sum() <= 0.005 * len(given)
    assert moved.float().mean() == pytest.approx(closed, abs=0.03)
    assert estimate.reliable
    assert estimate.main_class.tolist() == list(range(100))


@pytest.mark.parametrize("spread", [2, 2.5, 3])
def test_a_weak_embedder_gives_calibrated_doubt_and_moves_no_stranger(spread):
    vectors, given, true = noisy_vectors(classes=200, spread=spread)
    estimate = estimate_of(vectors, given)
    wrong = (given != true).numpy()
    p_wrong = (1 - estimate.p_clean).numpy()
    precision, recall, _ = precision_recall_curve(wrong, -estimate.own_scores)
    assert (
        f1_score(wrong, estimate.noise_types != CLEAN)
        > np.max(2 * precision * recall / (precision + recall + 1e-9)) - 0.03
    )
    assert np.abs(np.bincount((10 * p_wrong).astype(int), p_wrong - wrong)).sum() / len(wrong) < 0.04
    assert (estimate.noise_types[true < 0] == CLOSED).float().mean() < 0.01
    assert estimate.reliable == (spread == 2)


def test_flips_to_look_alikes_are_counted():
    """Classes come in pairs whose centres have the cosine 0.3, and a flip goes to the other of the pair."""
    true = torch.arange(3000) // 30
    centres = 0.3**0.5 * normal(50, 64).repeat_interleave(2, 0) + 0.7**0.5 * normal(100, 64, seed=1)
    vectors = F.normalize(centres[true] + 0.8 * normal(3000, 64, seed=2))
    given = torch.where(torch.arange(3000) % 10 < 3, true ^ 1, true)
    estimate = estimate_of(vectors, given)
    assert estimate.noise_rate == pytest.approx(0.3, abs=0.01)
    assert estimate.main_class.tolist() == list(range(100))


def test_a_second_name_is_merged_and_a_flooded_class_keeps_its_owner():
    people = torch.cat([torch.arange(1200) // 30, torch.full((200,), 1), torch.full((5,), 50), torch.full((12,), 2)])
    given = torch.cat([torch.arange(1200) // 30, torch.full((192,), 1), torch.full((13,), 40), torch.full((12,), 41)])
    flipped = torch.arange(0, 1200, 10)
    given[flipped] = (given[flipped] + 1 + flipped % 7) % 40
    estimate = estimate_of(photos(people), given)
    assert estimate.main_class[40:].tolist() == [40, 2]
    assert estimate.noise_types[1392:1405].tolist() == [CLOSED] * 8 + [CLEAN] * 5


def test_copies_have_one_vote_between_them():
    given = torch.cat([torch.arange(240) // 12, torch.zeros(15), torch.ones(15)]).long()
    vectors = torch.cat([photos(given[:240]), photos(torch.tensor([99])).expand(30, -1)])
    estimate = estimate_of(vectors, given)
    assert (estimate.noise_types != CLEAN).tolist() == [False] * 240 + [True] * 30
    assert estimate.main_class.tolist() == list(range(20))


def test_the_largest_class_is_flagged_no_more_than_the_others():
    sizes = torch.tensor([10_000, 1000, 300] + [30] * 20 + [3] * 100)
    given = torch.arange(len(sizes)).repeat_interleave(sizes)
    is_stranger = torch.arange(len(given)) % 10 == 0
    estimate = estimate_of(photos(torch.where(is_stranger, 500 + torch.arange(len(given)) // 10, given), 1), given)
    is_flagged = estimate.noise_types != CLEAN
    assert is_flagged[~is_stranger & (given == 0)].float().mean() < 0.002
    assert is_flagged[~is_stranger & (given > 0)].float().mean() < 0.005
    assert is_flagged[is_stranger].float().mean() > 0.98


def test_scores_are_those_of_a_slow_loop(monkeypatch):
    monkeypatch.setattr(store, "_CHUNK", 7)
    vectors, given, _ = noisy_vectors(classes=4, each=6)
    vectors = vectors.half().float()
    beliefs = torch.linspace(0.1, 0.9, 24)
    with rows_of(vectors) as faces:
        centroids = Centroids(faces, given, 4, beliefs, torch.ones(24))
        scores = centroids.score(nearest_classes(centroids, beliefs > 0), torch.arange(4))
    for i, vector in enumerate(vectors):
        rest = (given == given[i]) & (torch.arange(24) != i)
        others = {
            j: F.normalize(beliefs[given == j] @ vectors[given == j], dim=0) @ vector for j in range(4) if j != given[i]
        }
        assert_close(scores.own[i], F.cosine_similarity(vector, beliefs[rest] @ vectors[rest], dim=0))
        assert_close(scores.other[i], max(others.values()))
        assert scores.nearest_other[i] == max(others, key=others.get)
        assert_close(scores.support[i], 1 - (1 - beliefs[rest]).prod())


@pytest.mark.parametrize("images", [1, 3, 40])
def test_the_expected_lead_is_what_simulated_faces_score(images):
    faces = F.normalize(normal(300, 1, 256) + 1.5 * normal(300, images + 1, 256, seed=1), dim=2)
    simulated = F.cosine_similarity(faces[:, 0], faces[:, 1:].sum(1)).mean()
    mixture = Mixture.first(1 / (1 + 1.5**2), torch.device("cpu"))
    assert_close(mixture.lead(torch.tensor(images)), simulated, atol=0.01, rtol=0)


def test_a_face_s_shift_is_learned_from_other_classes():
    rows = F.normalize(normal(200, 4)).half().float()
    labels = torch.arange(200) // 10
    residuals = rows[:, 0] + 0.01 * normal(200, seed=1)
    with rows_of(rows) as faces:
        shifts = face_shifts(faces, labels, torch.arange(200), rows, residuals, torch.ones(200))
        from_noise = face_shifts(faces, labels, torch.arange(200), rows, normal(200, seed=2), torch.ones(200))
    centred = rows - rows.mean(0)
    for i in range(0, 200, 17):
        x, y = (values[labels % 4 != labels[i] % 4] for values in (centred, residuals - residuals.mean()))
        assert_close(shifts[i], centred[i] @ torch.linalg.solve(x.T @ x + torch.eye(4), x.T @ y), atol=1e-4, rtol=0)
    assert from_noise.abs().max() < 0.2


def test_whitening_shrinks_what_varies_within_a_class():
    labels = torch.arange(4000) // 20
    rows = normal(200, 16)[labels] + normal(4000, 16, seed=1)
    rows[:, 0] += 5 * normal(4000, seed=2)
    rows[0] = 0
    with rows_of(F.normalize(rows)) as embeddings, whitened(embeddings, labels, 200, np.random.default_rng(0)) as faces:
        found = faces.rows(torch.arange(4000))
    assert found.var(0).max() < 2 * found.var(0).min()  # They were 13 to 1.
    assert_close(found.norm(dim=1), (torch.arange(4000) > 0).float(), atol=1e-3, rtol=0)


def test_tiny_classes_and_unreadable_images_are_not_checked():
    vectors, given, _ = noisy_vectors(classes=20, each=10, closed=0, outside=0)
    vectors[0] = 0
    estimate = estimate_of(
        torch.cat([vectors, F.normalize(normal(300, 64))]), torch.cat([given, 20 + torch.arange(300) // 2])
    )
    assert estimate.checked.tolist() == [False] + [True] * 199 + [False] * 300
    assert estimate.noise_rate < 0.02
    assert estimate.p_open[0] == 1
    assert (estimate.noise_types[200:] == CLEAN).float().mean() > 0.99


@pytest.mark.parametrize("seed", range(5))
def test_labels_that_mean_nothing_are_not_judged(seed):
    estimate = estimate_of(F.normalize(normal(60, 8, seed=seed)), torch.arange(60) // 10)
    assert (estimate.reliable, estimate.overlap, estimate.noise_rate) == (False, 1, 0)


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


def test_a_large_set_is_searched_only_in_part_and_gets_the_same_verdicts(monkeypatch):
    vectors, given, _ = noisy_vectors(classes=200, each=20, spread=0.8)
    given[:10] = 200  # A second name.
    monkeypatch.setattr("facenoise.noise.estimate._FITTED_ON", 500)
    exhaustive = estimate_of(vectors, given)

    searched = []

    def counting_index(base, k):
        search = index(base, k)
        return lambda rows: searched.append(len(rows)) or search(rows)

    monkeypatch.setattr(candidates, "index", counting_index)
    monkeypatch.setitem(candidates._EXHAUSTIVE_UP_TO, "cpu", 0)
    partial = estimate_of(vectors, given)
    assert sum(searched) < len(given)  # Two full searches would cover twice as many.
    assert (partial.noise_types != exhaustive.noise_types).float().mean() < 0.002
    moved = exhaustive.noise_types == CLOSED
    assert torch.equal(partial.nearest_other[moved], exhaustive.nearest_other[moved])
    assert torch.equal(partial.main_class, exhaustive.main_class)
    assert partial.main_class[200] == partial.main_class[0]
