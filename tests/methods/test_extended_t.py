import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors, rows_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from facenoise.methods import ArcFace, ExtendedT
from facenoise.methods.calibration import meta_logit_for
from facenoise.methods.sparse_transition import ExtendedMatrices
from facenoise.networks.head import ShardedHead
from facenoise.networks.logits import Head
from facenoise.plugin import Batch, Net, Schedule, Setup


def build(labels, classes, width=64, **options):
    def new_net():
        return Net(nn.Identity(), ShardedHead(Head(learn_scale=False), classes, width))

    return ExtendedT(**options).build(Setup(labels=labels, classes=classes, schedule=Schedule(), new_net=new_net))


def dense(matrices):
    """Build the dense (k, c + 1, c) matrices, entry by entry."""
    entries, c = matrices.entries(), matrices.classes
    result = torch.zeros(matrices.clusters, c + 1, c)
    for k, i, j in np.ndindex(matrices.clusters, c, c):
        listed = entries.listed[k, j][matrices.sources[k, j] == i].sum()
        result[k, i, j] = listed + (entries.diagonal[k, i] if i == j else entries.floor[k, i] / (c - 1))
    result[:, c] = entries.meta
    return result.detach()


def random_method(seed, slack=0.0):
    torch.manual_seed(seed)
    labels = torch.randint(7, (400,))
    method = build(labels, 7, width=5, clusters=3)
    method.cluster.copy_(torch.randint(3, (400,)))
    closed, outside = torch.rand(2, 400) / 2
    # The matrices are asymmetric, so that a transposition shows.
    nearest_other = (labels + 1 + (torch.rand(400) ** 3 * 6).long()) % 7
    method.matrices.count(labels, method.cluster.long(), nearest_other, closed, outside)
    nn.init.uniform_(method.matrices.slack, -slack, slack)
    method.inverse_temperature.fill_(0.3)
    method.meta_logit.fill_(6)
    return method, Batch(views=(torch.randn(32, 5),), ids=torch.arange(32), labels=labels[:32])


@given(st.integers(0, 999), st.sampled_from([0, 0.2]))
def test_rows_sum_to_one_and_beta_matches_the_dense_formula(seed, slack):
    method, batch = random_method(seed, slack)
    matrices, clusters = dense(method.matrices), method.cluster[:32].long()
    assert (matrices >= 0).all()
    torch.testing.assert_close(matrices.sum(2), torch.ones(3, 8))

    cosines = F.normalize(batch.images) @ F.normalize(method.net.head.centres).T
    g = torch.cat([0.3 * 32 * cosines, torch.full((32, 1), 6.0)], 1).softmax(1)
    expected = torch.stack([g[n, y] / (matrices[clusters[n]].T @ g[n])[y] for n, y in enumerate(batch.labels)])
    beta = method.weights(method.net(batch.images), batch.labels, clusters)
    torch.testing.assert_close(beta, expected, rtol=1e-3, atol=1e-6)
    assert (beta <= 1.001 / matrices[clusters, batch.labels, batch.labels]).all()


def test_with_no_noise_it_is_arcface():
    labels = torch.arange(32) % 7
    method, batch = build(labels, 7), Batch(views=(torch.randn(32, 64),), ids=torch.arange(32), labels=labels)
    torch.testing.assert_close(method.reweighted_loss(batch)["loss"], ArcFace().loss(method.net, batch)["loss"])


def test_only_revision_learns_through_beta():
    method, batch = random_method(0)
    method.reweighted_loss(batch)["loss"].backward()
    assert method.matrices.slack.grad is None
    method.reweighted_loss(batch, revising=True)["loss"].backward()
    assert method.matrices.slack.grad.isfinite().all()
    assert method.matrices.slack.grad.abs().sum() > 0


def test_counting_recovers_each_clusters_matrix():
    rng, count = np.random.default_rng(0), 120_000
    planted = np.tile(np.vstack([0.7 * np.eye(6) + 0.05, np.full(6, 1 / 6)]), (2, 1, 1))
    planted[1, 2] = [0.02, 0.02, 0.5, 0.02, 0.42, 0.02]
    planted[1, 6] = [0.5, 0.1, 0.1, 0.1, 0.1, 0.1]
    clusters, true = rng.integers(2, size=count), rng.integers(7, size=count)
    labels = (planted[clusters, true].cumsum(1)[:, :-1] < rng.random((count, 1))).sum(1)
    closed, outside = ((true != labels) & (true < 6)).astype("f"), (true == 6).astype("f")
    matrices = ExtendedMatrices(2, 6, per_column=5)
    borrowed = matrices.count(*map(torch.from_numpy, (labels, clusters, true % 6, closed, outside)))
    assert borrowed == 0
    assert dense(matrices).numpy() == pytest.approx(planted, abs=0.02)


def test_a_cluster_without_a_class_borrows_its_rate_and_one_cluster_is_the_ungrouped_method():
    labels, nearest_other = torch.arange(200) % 4, (torch.arange(200) + 1) % 4
    evidence = labels, torch.zeros(200, dtype=torch.long), nearest_other, torch.rand(200) / 2, torch.rand(200) / 2
    one, two = ExtendedMatrices(1, 4, 2), ExtendedMatrices(2, 4, 2)
    assert (one.count(*evidence), two.count(*evidence)) == (0, 0.5)
    torch.testing.assert_close(dense(two)[0], dense(one)[0])
    torch.testing.assert_close(dense(two)[1].diagonal(), dense(one)[0].diagonal())


def test_three_matrices_of_100_000_classes_are_small():
    with torch.device("meta"):
        matrices = build(torch.zeros(1, dtype=torch.long), 100_000, clusters=3).matrices
    assert sum(tensor.nbytes for tensor in matrices.state_dict().values()) < 30e6


@pytest.mark.parametrize("share", [0, 1e-5, 0.2, 0.95])
def test_the_meta_logit_gives_the_wanted_share(share):
    totals = 10 + 5 * torch.randn(500)
    assert torch.sigmoid(meta_logit_for(totals, share) - totals).mean() == pytest.approx(share, rel=1e-3)


class VectorRun:
    def __init__(self, vectors):
        self.vectors, self.rng, self.figures, self.whole_scans = vectors, np.random.default_rng(0), {}, 0

    def scan(self, function, ids=None):
        self.whole_scans += ids is None
        return rows_of(function(self.vectors if ids is None else self.vectors[ids]))

    def log(self, figures):
        self.figures |= figures


def refreshed(trained, **noise):
    vectors, labels, true = noisy_vectors(spread=0.7 if trained else 20, **noise)
    method, run = build(labels, 100, clusters=3), VectorRun(vectors)
    if trained:
        method.net.head.centres.data.zero_().index_add_(0, labels, vectors)
    method.refresh(run)
    method.refresh(run)
    return run, method.weights(method.net(vectors), labels, method.cluster.long()), labels == true


def test_wrong_labels_lose_their_weight_and_the_estimate_settles():
    run, beta, right = refreshed(trained=True)
    assert run.figures["noise_rate"] == pytest.approx(0.4, abs=0.04)
    assert run.figures["meta_probability"] == pytest.approx(run.figures["open_rate"], abs=1e-3)
    assert beta[right].mean() > 1 > 0.3 > beta[~right].mean()
    assert run.whole_scans == 1


@pytest.mark.parametrize("noise", [{}, {"closed": 0.5, "outside": 0.45}])
def test_a_network_that_knows_nothing_keeps_training_on_everything(noise):
    run, beta, _ = refreshed(trained=False, **noise)
    assert beta.sum() ** 2 / beta.square().sum() > 0.5 * len(beta)  # The effective number of samples.
    assert run.whole_scans == 2


def test_samples_are_drawn_by_the_dense_formula_s_beta_from_one_scan():
    vectors, labels, true = noisy_vectors(spread=0.7)
    method = build(labels, 100, clusters=3)
    method.net.head.centres.data.zero_().index_add_(0, labels, vectors)
    run = VectorRun(vectors)
    first = next(round_ for round_ in method.plan() if round_.stage == "reweight")
    first.prepare(run)

    cosines = F.normalize(vectors) @ F.normalize(method.net.head.centres.detach()).T
    logits = Head(learn_scale=False).scale * method.inverse_temperature * cosines
    posterior = F.pad(logits, (0, 1), value=float(method.meta_logit)).softmax(1)
    columns = dense(method.matrices)[method.cluster.long(), :, labels]
    expected = posterior.gather(1, labels[:, None])[:, 0] / (posterior * columns).sum(1)

    [stream] = first.streams()
    torch.testing.assert_close(stream.weights, expected, rtol=0.02, atol=1e-3)  # A scan keeps its rows in fp16.
    assert stream.weights[labels != true].sum() < 0.15 * stream.weights.sum()
    assert run.whole_scans == 1


@pytest.mark.parametrize("resample", [True, False])
def test_beta_is_in_the_draws_or_in_the_loss_and_never_in_both(resample):
    labels = torch.arange(32) % 7
    method = build(labels, 7, width=5, resample=resample)
    batch = Batch(views=(torch.randn(32, 5),), ids=torch.arange(32), labels=labels)
    plain = method.net(batch.images).margin_loss(labels).mean()
    method.weights = lambda logits, labels, clusters: labels.float()
    rounds = [round_ for round_ in method.plan() if round_.stage == "reweight"]

    for round_ in rounds:
        assert (round_.streams()[0].weights is not None) == resample
        assert torch.allclose(round_.loss(batch)["loss"], plain) == resample
    assert [round_.prepare is not None for round_ in rounds[:4]] == [True, not resample, True, not resample]
