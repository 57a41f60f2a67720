"""Forward, T-Revision, and Extended T with whole matrices."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import batch_of, build, gradient, random_case
from vector_runs import CASES, Vectors, run_of, trainer

from facenoise.engine.feed import Feed
from facenoise.methods import DenseExtendedT, Forward, TRevision
from facenoise.methods.dense_meta_class import estimate_open_rate, meta_cluster, soft_targets
from facenoise.methods.dense_transition import DenseMatrices, estimate_rows
from facenoise.recipe import Head

seeds = given(st.integers(0, 1000))
T = torch.tensor([[0.7, 0.2, 0.1], [0.0, 0.6, 0.4], [0.3, 0.1, 0.6]])  # Asymmetric, so a transposition shows.


def with_matrix(options, labels, matrix=T):
    method = build(options, labels, 3)
    method.matrices.estimate[0, :3] = matrix
    return method


@pytest.mark.parametrize("estimator", ["anchors", "counts"])
def test_exact_posteriors_with_anchors_give_the_matrix(estimator):
    generator = torch.Generator().manual_seed(0)
    clean = torch.cat([torch.eye(3).repeat(3000, 1), torch.rand(9000, 3, generator=generator).softmax(1)])
    labels = torch.multinomial(clean @ T, 1, generator=generator)[:, 0]
    rows, borrowed = estimate_rows(clean @ T, clean @ T, labels, torch.zeros_like(labels), 1, estimator, 0.15)
    assert_close(rows[0], T, atol=0.03 if estimator == "counts" else 1e-6, rtol=0)
    assert borrowed == 0


def test_a_cluster_without_anchors_borrows_the_whole_set_s_row():
    true = torch.arange(900) % 3
    rows, borrowed = estimate_rows(T[true], T[true], true, (true == 0).long(), 2, "anchors", 0.2)
    assert_close(rows, T.repeat(2, 1, 1))
    assert borrowed == 0.5


@seeds
def test_forward_has_the_gradient_p_minus_r(seed):
    z, y = random_case(seed, classes=3)
    assert_close(with_matrix(Forward(), y, torch.eye(3)).loss(batch_of(z, y))["loss"], F.cross_entropy(z, y))
    p = z.softmax(1)
    r = F.normalize(T.T[y] * p, p=1)
    assert_close(gradient(with_matrix(Forward(), y).loss(batch_of(z, y))["loss"], z), (p - r) / len(y))


def test_forward_on_a_margin_head_has_nearly_that_gradient():
    z, y = random_case(0, classes=3)
    method, true = (
        build(Forward(), y, 3, Head(scale=3, learn_scale=False, margin=0)),
        (y + (torch.arange(24) % 4 == 0)) % 3,
    )
    method.matrices.count(y, torch.zeros_like(y), true, (true != y).float(), torch.zeros(24))
    ours, exact = method.loss(batch_of(z, y))["loss"], -method.label_probability(method.net(z), y).log().mean()
    assert F.cosine_similarity(gradient(ours, z).flatten(), gradient(exact, z).flatten(), dim=0) > 0.99


@seeds
def test_the_weights_of_t_revision_are_bounded(seed):
    z, y = random_case(seed, size=1, classes=3)
    assert with_matrix(TRevision(), y, torch.eye(3)).loss(batch_of(z, y))["weight"] == pytest.approx(1)
    assert 0 <= with_matrix(TRevision(), y).loss(batch_of(z, y))["weight"] <= 1 / T[y, y] + 1e-6


@seeds
def test_reweighting_is_at_rest_at_the_clean_posterior(seed):
    z, y = random_case(seed, size=1, classes=3)
    method, chances = with_matrix(TRevision(), y), (z.softmax(1) @ T)[0].detach()
    expected = sum(chances[k] * method.loss(batch_of(z, torch.tensor([k])))["loss"] for k in range(3))
    assert_close(gradient(expected, z), torch.zeros(1, 3))


@seeds
def test_revised_rows_stay_distributions(seed):
    matrices = DenseMatrices(2, 4, meta=True)
    matrices.slack.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))
    assert matrices.entries().min() >= 0
    assert_close(matrices.entries().sum(2), torch.ones(2, 5))


@seeds
def test_extended_t_without_the_meta_class_is_reweighting(seed):
    z, y = random_case(seed, classes=3)
    both = DenseExtendedT(weighted="plain"), TRevision()
    ours, theirs = (with_matrix(options, y).loss(batch_of(z, y))["loss"] for options in both)
    assert_close(ours, theirs)


def test_equation_7_with_each_sample_s_own_matrix():
    z, y = random_case(0, classes=3)
    method = with_matrix(DenseExtendedT(clusters=2, weighted="corrected"), y)
    method.cluster[12:] = 1
    method.meta.bias.data.zero_()
    g, terms = torch.cat([z, method.meta(z)], 1).softmax(1), []
    for i in range(24):
        f = g[i] @ torch.cat([T if i < 12 else torch.eye(3), torch.full((1, 3), 1 / 3)])
        terms.append(-g[i, y[i]] / f[y[i]] * f[y[i]].log())
    assert_close(method.loss(batch_of(z, y))["loss"], torch.stack(terms).mean())


@seeds
def test_soft_targets_are_bayes_rule_scaled_to_the_expected_counts(seed):
    z, y = random_case(seed, classes=3)
    z = torch.cat([z.detach(), torch.zeros(24, 1)], 1)
    columns, prior = torch.cat([T, torch.full((1, 3), 1 / 3)]).T[y], torch.tensor([0.3, 0.2, 0.2, 0.3])
    assert_close(soft_targets(z, columns, prior, steps=0), F.normalize(z.softmax(1) * columns, p=1))
    aligned = soft_targets(z, columns, prior, steps=300)
    assert_close(aligned.sum(1), torch.ones(24))
    assert_close(aligned.sum(0), F.normalize(prior * columns, p=1).sum(0), atol=0.02, rtol=0)


@seeds
def test_soft_targets_are_the_labels_in_a_cluster_with_no_noise(seed):
    z, y = random_case(seed, classes=3)
    method = with_matrix(DenseExtendedT(clusters=2), y)
    method.cluster[:] = 1
    assert_close(method.loss(batch_of(z, y))["loss"], F.cross_entropy(z, y), atol=1e-3, rtol=1e-3)


@seeds
def test_the_first_view_learns_the_second_view_s_targets_and_rejected_labels_weigh_less(seed):
    (z, y), (other, _) = random_case(seed, classes=3), random_case(seed + 1, classes=3)
    method = with_matrix(DenseExtendedT(sharpen=2), y)
    with_meta = F.pad(2 * other.detach(), (0, 1), value=-1e4)
    targets = soft_targets(with_meta, method.transition().T[y], method.prior)[:, :3]
    weights = 0.3 + 0.7 * targets[torch.arange(24), y]
    expected = weights @ F.cross_entropy(z, targets, reduction="none") / weights.sum()
    assert_close(method.loss(replace(batch_of(z, y), views=(z, other)))["loss"], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("open_rate", [0, 0.15, 0.5])
@pytest.mark.parametrize("flips", ["none", "uniform", "to a similar class"])
def test_the_open_rate_is_estimated_although_the_network_is_often_wrong(open_rate, flips):
    torch.manual_seed(0)
    size = 60_000
    true, is_open = torch.randint(10, (size,)), torch.rand(size) < open_rate
    evidence = 4 * F.one_hot(true) + 2 * F.one_hot((true + 1) % 10)
    logits = torch.randn(size, 10) + evidence * ~is_open[:, None]
    steps = {"none": 0, "uniform": torch.randint(1, 10, (size,)), "to a similar class": 1}[flips]
    labels = (true + steps * (torch.rand(size) < 0.4)) % 10
    assert estimate_open_rate(logits, labels) == pytest.approx(open_rate, abs=0.04)


def test_a_network_that_knows_nothing_finds_no_open_set_images():
    assert estimate_open_rate(torch.zeros(100, 4), torch.zeros(100).long()) == 0


def test_a_large_blob_of_outsiders_is_found_where_the_smallest_cluster_is_not():
    assigned = torch.tensor([0] * 18 + [1] * 30 + [2] * 20 + [3] * 22)
    labels = torch.tensor([2] * 18 + [0, 1, 2] * 10 + [0] * 20 + [1] * 22)
    assert [meta_cluster(assigned, labels, 3, rule) for rule in ("unmatched", "smallest")] == [1, 0]


def test_a_run_estimates_the_injected_matrix(tmp_path):
    vectors, labels, _ = noisy_vectors(classes=4, each=500, closed=0.3, outside=0, spread=0.3)
    method = DenseExtendedT(warmup=0.5, top=0.15, shrink=0, revise=0, wait=False)
    recipe = replace(
        CASES["forward-linear"], method=method, runtime=replace(CASES["ce-arcface"].runtime, checkpoint_minutes=9)
    )
    run = trainer(recipe, tmp_path, (vectors, labels))
    run.run()
    assert_close(run.method.transition()[:4], 0.6 * torch.eye(4) + 0.1, atol=0.07, rtol=0)


def test_the_meta_class_keeps_its_share_where_the_paper_s_loss_loses_it(tmp_path):
    vectors, labels, true = noisy_vectors(classes=6, each=300, closed=0.15, outside=0.3, spread=0.3)
    base = CASES["forward-linear"]
    base = replace(base, schedule=replace(base.schedule, epochs=8), runtime=replace(base.runtime, checkpoint_minutes=9))
    meta = {}
    for weighted in ("posterior", "corrected"):
        method = DenseExtendedT(warmup=0.25, top=0.05, weighted=weighted, wait=False)
        run = trainer(replace(base, method=method), tmp_path / weighted, (vectors, labels))
        run.run()
        meta[weighted] = run.method.log_posteriors(vectors)[:, -1].detach().exp()
    assert float(meta["posterior"].mean()) == pytest.approx(0.3, abs=0.1)
    assert meta["posterior"][true < 0].mean() > 3 * meta["posterior"][true >= 0].mean()
    assert meta["corrected"].mean() < 0.1


@pytest.mark.parametrize("memorises", [False, True])
def test_extended_t_trains_on_the_given_labels_until_the_network_memorises(memorises, tmp_path):
    z, y = random_case(0, 600, classes=3)
    held_out = z.detach()
    method = build(DenseExtendedT(top=0.1), y, 3)
    method.setup = replace(method.setup, has_validation=True)
    run = run_of(method, held_out + memorises * 3 * F.one_hot(y), tmp_path)
    run.validation = Feed(Vectors(held_out), y, 100)
    method.estimate_when_ready(run)
    is_cross_entropy = torch.isclose(method.loss(batch_of(z, y))["loss"], F.cross_entropy(z, y), atol=1e-3)
    assert (bool(method.has_estimated), bool(is_cross_entropy)) == (memorises, not memorises)


def test_the_meta_class_starts_at_its_share_after_a_long_wait(tmp_path):
    vectors, labels, _ = noisy_vectors(classes=6, each=300, closed=0.15, outside=0.3, spread=0.3)
    base = CASES["forward-linear"]
    method = DenseExtendedT(top=0.05, open_rate=0.3, revise=0)
    recipe = replace(base, method=method, runtime=replace(base.runtime, checkpoint_minutes=9))
    run = trainer(recipe, tmp_path, (vectors, labels))
    run.method._is_memorising = lambda _: run.state.round == 2
    _, waiting, started = (record["figures"] for record in run.run())
    assert (waiting["meta_probability"], started["meta_share"]) == (0, 0.3)
    assert started["meta_probability"] == pytest.approx(0.3, abs=0.1)
