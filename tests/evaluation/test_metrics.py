import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import facenoise
from facenoise.evaluation.metrics import cross_validate, score
from facenoise.evaluation.pair_set import PairSet, assign_folds


def test_known_answers(shared, unpacked):
    results = facenoise.verify(shared / "embeddings/lfw.npz", unpacked / "lfw-112")
    results += facenoise.verify(shared / "embeddings/cfp.npz", unpacked / "cfp-112")
    assert [(r.name, r.pairs, round(r.accuracy, 3), round(r.std, 3), round(r.auc, 5)) for r in results] == [
        ("lfw", 6000, 99.017, 0.519, 0.99846),
        ("cfp_fp", 7000, 93.257, 1.448, 0.97722),
        ("cfp_ff", 7000, 98.786, 0.258, 0.99887),
    ]


@given(st.integers(0, 999), st.integers(20, 70))
def test_ten_folds_match_a_slow_version(seed, count):
    same = np.arange(count) % 2 == 0
    distances = np.random.default_rng(seed).integers(0, 20, count) * 0.1 + ~same  # Some tie with a threshold.
    thresholds = np.arange(0, 4, 0.01)
    expected = []
    for fit, test in KFold(10).split(same):
        best = max(thresholds, key=lambda t, fit=fit: ((distances[fit] < t) == same[fit]).sum())
        expected.append((((distances[test] < best) == same[test]).mean(), best))
    assert np.transpose(cross_validate(distances, same, assign_folds(same, "x"))) == pytest.approx(np.array(expected))


def scored(cosines, same):
    embeddings = np.vstack([[1, 0], np.column_stack([cosines, np.sqrt(1 - cosines**2)])])
    pairs = np.column_stack([np.zeros(len(same), int), 1 + np.arange(len(same))])
    return score(PairSet("x", None, pairs, same, assign_folds(same, "x")), embeddings)


def test_tied_and_separated_scores():
    same = np.arange(600) < 300
    tied = scored(np.full(600, 0.5), same)
    apart = scored(np.where(same, 0.903, 0.1), same)
    assert (tied.accuracy, tied.auc, tied.tar_at_far["0.01"]) == (50, 0.5, 0)
    assert (apart.accuracy, apart.auc, apart.tar_at_far["0.001"]) == (100, 1, 100)
    assert apart.threshold == pytest.approx(0.9)


def test_tar_counts_matches_above_the_allowed_false_accepts():
    rng = np.random.default_rng(0)
    same = np.arange(1200) < 200
    cosines = rng.uniform(0, 0.6, 1200) + 0.3 * same
    expected = 100 * (cosines[same] > np.sort(cosines[~same])[-11]).mean()
    assert scored(cosines, same).tar_at_far["0.01"] == pytest.approx(expected)
