"""RoG, ILON and Sub-center ArcFace."""

from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import rows_of
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import LocalOutlierFactor
from torch.testing import assert_close
from toy import random_case
from vector_runs import Vectors

from facenoise.engine.feed import Feed
from facenoise.methods.ilon import contrastive_loss, outlier_scores
from facenoise.methods.rog import robust_gaussians
from facenoise.methods.sub_center import near_dominant
from facenoise.noise.outliers import outlier_factors
from facenoise.plugin import Stream

LABELS = torch.arange(600) % 3
EVERY = torch.ones(600, dtype=torch.bool)


def blobs():
    return 3 * F.one_hot(LABELS, 5) + random_case(0, 600, 5, spread=1.0)[0].detach()


def test_rog_that_keeps_everything_is_linear_discriminant_analysis():
    means, precision = robust_gaussians(blobs(), LABELS, 3, EVERY, keep=1, refits=2)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(blobs().double(), LABELS)
    assert (means @ precision).numpy() == pytest.approx(expected.coef_)


def test_distant_outliers_barely_move_rog_s_means():
    features = blobs()
    features[:120] += 25 * F.normalize(random_case(1, 120, 5)[0].detach().abs())
    robust, plain = (
        robust_gaussians(features, LABELS, 3, EVERY, keep, 2)[0] - 3 * torch.eye(3, 5) for keep in (0.7, 1)
    )
    assert robust.abs().max() < 0.3 < 1.5 < plain.abs().max()


def test_rog_stays_finite_with_a_rank_deficient_covariance():
    features = torch.cat([blobs(), blobs(), torch.zeros(600, 2)], 1)
    assert robust_gaussians(features, LABELS, 3, EVERY, 0.7, 2)[1].abs().max() < 10


def test_outlier_factors_are_scikit_learn_s_and_a_planted_outlier_scores_highest():
    features = blobs().half().float()
    features[7] = 20
    factors = outlier_factors(rows_of(features), LABELS)
    expected = -LocalOutlierFactor(100).fit(features[LABELS == 1]).negative_outlier_factor_
    assert factors[LABELS == 1].numpy() == pytest.approx(expected, rel=1e-3)
    assert outlier_scores(factors, LABELS)[7] == outlier_scores(factors, LABELS).max() > 0.99


def test_a_large_class_takes_its_neighbours_from_a_subsample_and_gets_nearly_the_exact_factors():
    features = torch.randn(1500, 4, generator=torch.Generator().manual_seed(0)).half().float()
    expected = -LocalOutlierFactor(750).fit(features).negative_outlier_factor_
    factors = outlier_factors(rows_of(features), torch.zeros(1500).long())
    assert factors.numpy() == pytest.approx(expected, rel=0.06)


def test_lone_samples_and_classes_without_spread_have_no_outliers():
    labels = torch.tensor([0, 1, 1, 1, 1, 3, 3])
    assert outlier_scores(outlier_factors(rows_of(torch.ones(7, 4)), labels), labels).tolist() == [0] * 7


def test_the_contrastive_loss_is_its_sum_over_pairs():
    (z, y), outliers, pulled, pushed = random_case(0, classes=3), torch.arange(24) % 4 == 0, [], []
    for i, j in combinations(range(24), 2):
        distance = (z[i] / z[i].norm() - z[j] / z[j].norm()).norm()
        if y[i] == y[j] and not (outliers[i] or outliers[j]):
            pulled.append(distance**2)
        elif not (outliers[i] and outliers[j]):
            pushed.append((1 - distance).relu() ** 2)
    assert_close(contrastive_loss(z, y, outliers), torch.stack(pulled).mean() + torch.stack(pushed).mean())


def test_a_stream_can_hold_several_images_of_a_class():
    labels = torch.arange(4000) // 8
    batches = list(Feed(Vectors(torch.zeros(4000, 1)), labels, 40).batches(0, 0, 0, [Stream(per_class=4)]))
    assert len(torch.cat([batch.ids for batch in batches]).unique()) == 4000
    assert np.mean([len(batch.labels.unique()) for batch in batches]) < 17


def test_sub_center_keeps_what_is_near_the_centre_with_most_votes():
    cosines = torch.tensor([[0.9, 0.1], [0.8, 0.0], [0.2, 0.95], [0.3, 0.9], [0.7, 0.1], [0.9, 0.2], [0.1, 0.5]])
    labels = torch.tensor([0, 0, 0, 0, 0, 1, 2])
    assert near_dominant(cosines, labels, 75).tolist() == [True, True, False, True, True, True, True]
