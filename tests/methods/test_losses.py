"""GCE, APL, DMI, NLNL and BoundaryFace against their formulas."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import batch_of, build, gradient, logits_of, passing_net, random_case

from facenoise import UserError
from facenoise.methods import APL, CE, DMI, GCE, NLNL, BoundaryFace
from facenoise.methods.dmi import dmi_loss
from facenoise.methods.nlnl import negative_loss
from facenoise.recipe import Head

seeds = given(st.integers(0, 1000))


def loss(options, z, labels, head=None):
    return options.loss(passing_net(z.shape[1], head), batch_of(z, labels))["loss"]


def at(values, labels):
    return values.gather(1, labels[:, None])


@seeds
def test_gce_runs_from_cross_entropy_to_one_minus_p(seed):
    z, y = random_case(seed)
    assert_close(loss(CE(), z, y), F.cross_entropy(z, y))
    assert_close(loss(GCE(q=1e-6), z, y), F.cross_entropy(z, y), rtol=1e-4, atol=0)
    assert_close(loss(GCE(q=1), z, y), 1 - at(z.softmax(1), y).mean())


@seeds
def test_gce_scales_the_gradient_of_cross_entropy(seed):
    z, y = random_case(seed)
    assert_close(gradient(loss(GCE(), z, y), z), at(z.softmax(1), y) ** 0.7 * gradient(F.cross_entropy(z, y), z))


def test_gce_weights_arcface_by_the_posterior_without_the_margin():
    z, y = random_case(0)
    head = Head(scale=4, learn_scale=False)
    weights = at((4 * F.normalize(z)).softmax(1), y)[:, 0] ** 0.7
    losses = passing_net(6, head)(z).margin_loss(y)
    assert_close(loss(GCE(), z, y, head), (weights * losses).sum() / weights.sum())


@seeds
def test_apl_sums_to_a_constant_over_all_labels(seed):
    z, y = random_case(seed)
    for options, total in ((APL(beta=0), 1.0), (APL(alpha=0), 9.21 * 5)):
        assert sum(loss(options, z, torch.full_like(y, k)).item() for k in range(6)) == pytest.approx(total, 1e-5)


@seeds
def test_dmi_shifts_by_the_noise_and_ignores_the_order_of_the_outputs(seed):
    z, _ = random_case(seed, size=60, classes=4)
    y, columns = torch.arange(60) % 4, torch.arange(4)
    p = (z + 4 * F.one_hot(y)).softmax(1).double()
    plain = dmi_loss(p, y, columns)
    assert_close(plain, -(p.T @ F.one_hot(y).double() / 60).det().abs().log().float())
    assert_close(dmi_loss(p[:, [2, 0, 3, 1]], y, columns), plain)
    # Each sample ten times, with labels in exactly the proportions of T.
    counts = torch.tensor([[7, 2, 1, 0], [0, 6, 3, 1], [1, 1, 8, 0], [2, 0, 1, 7]])
    noisy = torch.stack([columns.repeat_interleave(row) for row in counts])[y].flatten()
    assert_close(dmi_loss(p.repeat_interleave(10, 0), noisy, columns), plain - (counts / 10).det().abs().log())


def test_dmi_keeps_to_the_classes_in_the_batch():
    p, y = random_case(0)[0].softmax(1), torch.tensor([1, 4, 5] * 8)
    expected = -(p[:, [1, 4, 5]].T @ F.one_hot(y)[:, [1, 4, 5]].float() / 24).det().abs().log()
    assert_close(dmi_loss(p, y, torch.arange(6)), expected, atol=1e-4, rtol=0)
    assert_close(dmi_loss(p[:, y], y, y), expected, atol=1e-4, rtol=0)


def test_exact_dmi_is_refused_with_more_classes_than_a_batch_holds():
    with pytest.raises(UserError, match=r"method\.classes=batch"):
        build(DMI(), torch.arange(4), 2000)


def test_nlnl_draws_every_other_class_equally_and_never_the_label():
    method = build(NLNL(negatives=2), torch.arange(6), 6)
    negatives = (3 + method.draw(np.random.default_rng(0), 0.0, 25_000)["steps"]) % 6
    assert np.bincount(negatives.ravel()) / 50_000 == pytest.approx([0.2, 0.2, 0.2, 0, 0.2, 0.2], abs=0.006)


@seeds
def test_nlnl_pushes_the_negative_down_and_all_else_up(seed):
    z, y = random_case(seed, spread=1.0)
    k, p = (y + 2) % 6, z.softmax(1)
    slopes = gradient(negative_loss(logits_of(z), y, k[:, None]).sum(), z)
    assert_close(at(slopes, k), at(p, k))
    assert (slopes[F.one_hot(k, 6) == 0] < 0).all()
    assert_close(negative_loss(logits_of(z), y, None), -((1 - p).log() * (1 - F.one_hot(y, 6))).sum(1))


def slow_boundaryface(cosines, label, scale, margin):
    """Return one sample's loss, and the label that it trains on."""

    def with_margin(cosine):
        angle = math.acos(cosine.item())
        target = math.cos(angle + margin) if angle + margin <= math.pi else cosine.item() - margin * math.sin(margin)
        return cosine + (target - cosine.item())

    def nearest_other(label):
        return max((j for j in range(len(cosines)) if j != label), key=lambda j: cosines[j])

    if with_margin(cosines[nearest_other(label)]) > max(cosines[label], 0):
        label = nearest_other(label)
    logits = scale * torch.stack([with_margin(cosine) if j == label else cosine for j, cosine in enumerate(cosines)])
    hardness = max(max(cosines[nearest_other(label)], 0) - max(with_margin(cosines[label]), 0), 0)
    return logits.logsumexp(0) - logits[label] + math.pi * hardness, label


@pytest.mark.parametrize("head", [Head(scale=4, learn_scale=False), Head(learn_scale=True)])
def test_boundaryface_matches_a_slow_version(head):
    torch.manual_seed(0)
    z = torch.randn(60, 6, requires_grad=True)
    y = torch.arange(60) % 6
    terms = BoundaryFace().loss(passing_net(6, head), batch_of(z, y))

    slow = [slow_boundaryface(row, label, 4, 0.5) for row, label in zip(F.normalize(z), y.tolist(), strict=True)]
    expected = torch.stack([sample_loss for sample_loss, _ in slow]).mean()
    has_moved = torch.tensor([label for _, label in slow]) != y
    assert 0 < has_moved.sum() < 60
    assert_close(terms["relabelled"], has_moved.float().mean())
    assert_close(terms["loss"], expected)
    assert_close(gradient(terms["loss"], z), gradient(expected, z))
