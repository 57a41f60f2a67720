"""DivideMix and EvidentialMix."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noisy_vectors
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import batch_of, build, logits_of, random_case
from vector_runs import Vectors, run_of

from facenoise import load_recipe
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.engine.feed import Feed
from facenoise.methods import DivideMix, EvidentialMix
from facenoise.methods.evidentialmix import evidential_loss
from facenoise.methods.mixmatch import MixMatchStep
from facenoise.methods.mixtures import low_posterior
from facenoise.networks.head import ShardedHead
from facenoise.plugin import Net, Setup, Stream
from facenoise.recipe import Head

seeds = given(st.integers(0, 1000))


def two_streams(seed, **drawn):
    (a, y), (b, _), (c, other), (d, _) = (random_case(seed + 2000 * i, size=8) for i in range(4))
    return replace(batch_of(a, y, **drawn), views=(a, b), others=(replace(batch_of(c, other), views=(c, d)),))


def step_with(trust, head=None):
    method = build(DivideMix(), torch.arange(8) % 6, 6, head)
    return MixMatchStep(method.setup, method.options, method.net, trust)


@pytest.mark.parametrize("head", [None, Head(learn_scale=False)])
@seeds
def test_targets_sum_to_one_and_full_trust_is_one_hot(head, seed):
    batch, step = two_streams(seed), step_with(torch.tensor([1, 1, 1, 1, 0.7, 0.5, 0.2, 0]), head)
    classes, weights = step.targets(step.net(*batch.views, *batch.others[0].views), batch)
    assert_close(weights.sum(1), torch.ones(32))
    assert_close(torch.zeros(32, 6).scatter_add(1, classes, weights)[:4], F.one_hot(batch.labels[:4], 6).float())


@seeds
def test_the_step_is_the_paper_s(seed):
    keys, trust = np.random.default_rng(seed).random(32), torch.linspace(0.5, 1, 8)
    batch = two_streams(seed, share=0.7, keys=keys, weight=25.0)
    inputs, w = [*batch.views, *batch.others[0].views], trust[:, None]
    known, unknown = ((a.softmax(1) + b.softmax(1)) / 2 for a, b in (inputs[:2], inputs[2:]))
    known = w * F.one_hot(batch.labels, 6) + (1 - w) * known
    x, t = torch.cat(inputs), F.normalize(torch.cat([known, known, unknown, unknown]) ** 2, p=1)
    x, t = (0.7 * v + 0.3 * v[keys.argsort()] for v in (x, t))
    prior = (1 / 6 * (1 / 6 / x.softmax(1).mean(0)).log()).sum()
    expected = F.cross_entropy(x[:16], t[:16]) + 25 * F.mse_loss(x[16:].softmax(1), t[16:]) + prior
    assert_close(step_with(trust).loss(batch)["loss"], expected)


def test_each_network_is_split_by_the_other(tmp_path):
    y = torch.arange(300) % 6
    shown = torch.where(torch.arange(300) < 200, y, (y + 1) % 6)
    method = build(DivideMix(), y, 6)
    method.net.head.centres.data.copy_(method.net.head.centres.roll(-1, 0))  # It believes only the last third.
    method.divide(run_of(method, 4.0 * F.one_hot(shown) + 0.1 * random_case(0, 300)[0].detach(), tmp_path))
    assert torch.equal(method.trust > 0.5, torch.stack([shown == y, shown != y]))


def test_constant_losses_believe_every_label():
    assert low_posterior(torch.full((50,), 2.3), np.random.default_rng(0)).tolist() == [1] * 50


def test_an_empty_split_trains_on_all_samples():
    nobody, feed = torch.zeros(8, dtype=torch.bool), Feed(Vectors(torch.eye(8)), torch.arange(8), 8)
    streams = step_with(torch.zeros(8)).streams(nobody, ~nobody)
    assert sorted(torch.cat([batch.ids for batch in feed.batches(0, 0, 0, streams)]).tolist()) == list(range(8))
    assert [type(stream) for stream in step_with(torch.ones(8)).streams(~nobody, nobody)] == [Stream]


def test_the_evidential_loss_has_its_known_values():
    z = torch.stack([1e6 * torch.eye(10)[0], -torch.ones(10), 1e6 * torch.eye(10)[1]])
    assert evidential_loss(logits_of(z), torch.zeros(3).long()).tolist() == pytest.approx([0, 0.9818, 2], abs=1e-4)


@seeds
def test_the_evidential_loss_is_equation_2(seed):
    z, y = random_case(seed)
    alpha = z.relu() + 1
    strength = alpha.sum(1, keepdim=True)
    terms = (F.one_hot(y, 6) - alpha / strength) ** 2 + alpha * (strength - alpha) / (strength**2 * (strength + 1))
    assert_close(evidential_loss(logits_of(z), y), terms.sum(1))


def test_the_published_split_finds_three_noise_types_among_ten_classes(tmp_path):
    y = torch.arange(600) % 10
    noise_types = torch.arange(600) // 200
    shown = F.one_hot((y + (noise_types == CLOSED)) % 10) * (noise_types != OPEN)[:, None]
    z = 100.0 * shown + random_case(0, 600, 10, 0.5)[0]
    method = build(EvidentialMix(), y, 10)
    method.divide(run_of(method, z.detach(), tmp_path))
    assert torch.equal(method.probabilities.argmax(1), noise_types)


@pytest.mark.parametrize("dead_classes", [0, 1, 9])
def test_a_split_that_starves_a_class_gives_way_to_net_d_s_small_losses(dead_classes, tmp_path, caplog):
    """A weak NetS has no evidence for some classes, so all their losses lie in the middle."""
    caplog.set_level("INFO", "facenoise")
    y, is_clean = torch.arange(600) % 10, torch.arange(600) < 360
    z = 20.0 * F.one_hot(torch.where(is_clean, y, (y + 1) % 10)) + random_case(0, 600, 10, 0.5)[0].detach()
    method = build(EvidentialMix(), y, 10)
    method.net_s.head.centres.data[:dead_classes] = 0
    method.divide(run_of(method, z, tmp_path))
    assert ("too weak for the paper's split" in caplog.text) == bool(dead_classes)
    assert method.noise_estimate().settled == (not dead_classes)
    assert torch.equal(method.probabilities.argmax(1) == CLEAN, is_clean)

    mix = next(round_ for round_ in method.plan() if round_.stage == "mix")
    first, *others = mix.streams()
    assert (first.views, len(others)) == ((1, 0) if dead_classes else (2, 1))
    if dead_classes:
        assert torch.equal(first.weights > 0, is_clean)
        assert_close(mix.loss(batch_of(z, y))["loss"], F.cross_entropy(z, y))


def test_relabelling_is_the_argmax_of_the_blend(tmp_path):
    z, y = random_case(0, 200)
    method, closed = build(EvidentialMix(), y, 6), torch.linspace(0, 1, 200)[:, None]
    method.probabilities[:, CLOSED] = closed[:, 0]
    method.relabel(run_of(method, z.detach(), tmp_path))
    assert torch.equal(method.relabelled, (closed * z.softmax(1) + (1 - closed) * F.one_hot(y)).argmax(1))
    assert torch.equal(method.relabelled[:100], y[:100])
    assert (method.relabelled != y).sum() > 20


@pytest.mark.slow
def test_the_face_split_separates_three_noise_types_among_20_000_classes(tmp_path):
    """The embeddings are synthetic vectors."""
    recipe = load_recipe("ms1mv0_evidentialmix")
    vectors, labels, true = noisy_vectors(classes=20_000, each=8, closed=0.15, outside=0.15, spread=0.4)

    def new_net(head=None):
        return Net(torch.nn.Identity(), ShardedHead(recipe.head, 20_000, 64))

    method = recipe.method.build(Setup(labels=labels, classes=20_000, schedule=recipe.schedule, new_net=new_net))
    method.divide(run_of(method, vectors, tmp_path))
    noise_types = torch.where(true < 0, OPEN, torch.where(true == labels, CLEAN, CLOSED))
    found = method.probabilities.argmax(1)
    for noise_type in (CLEAN, CLOSED, OPEN):
        assert (found[noise_types == noise_type] == noise_type).float().mean() > 0.9
