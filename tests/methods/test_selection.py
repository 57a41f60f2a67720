"""Co-teaching, Co-teaching+, JoCoR and S2E."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import batch_of, build, gradient, logits_of, random_case

from facenoise.methods import CoTeaching, CoTeachingPlus, JoCoR
from facenoise.methods.s2e import forget_rate, newton_step

seeds = given(st.integers(0, 1000))


def loss(options, first, second, labels, forget):
    return options.loss(logits_of(first), logits_of(second), batch_of(first, labels, forget=forget, done=1.0))[0]


def pair(seed):
    return random_case(seed + 5000)[0], *random_case(seed)


@seeds
def test_co_teaching_without_forgetting_is_two_plain_runs(seed):
    a, b, y = pair(seed)
    assert_close(loss(CoTeaching(), a, b, y, 0.0), F.cross_entropy(a, y) + F.cross_entropy(b, y))


@given(st.integers(0, 1000), st.sampled_from([(0.25, 18), (0.4, 14), (0.99, 1)]))
def test_each_network_learns_from_the_other_s_smallest_losses(seed, case):
    (a, b, y), (forget, kept) = pair(seed), case
    chosen = F.cross_entropy(b, y, reduction="none").argsort()[:kept]
    assert_close(gradient(loss(CoTeaching(), a, b, y, forget), a), gradient(F.cross_entropy(a[chosen], y[chosen]), a))


def test_forgetting_rises_to_the_assumed_rate():
    method = build(CoTeaching(forget_rate=0.4, ramp=0.5), torch.arange(6), 6)
    assert [method.draw(None, epoch, 8)["forget"] for epoch in (0.9, 5, 10, 19)] == pytest.approx([0, 0.2, 0.4, 0.4])


@seeds
def test_co_teaching_plus_learns_only_where_the_networks_differ(seed):
    a, b, y = pair(seed)
    learned, differ = gradient(loss(CoTeachingPlus(), a, b, y, 0.5), a).any(1), a.argmax(1) != b.argmax(1)
    assert not learned[~differ].any()
    assert learned.sum() == differ.sum() // 2
    assert_close(loss(CoTeachingPlus(), a, a, y, 0.5), loss(CoTeaching(), a, a, y, 0.5))


@seeds
def test_jocor_is_its_formula(seed):
    a, b, y = pair(seed)
    p, q = a.softmax(1), b.softmax(1)
    divergence = (p * (p / q).log() + q * (q / p).log()).sum(1)
    each = 0.1 * (F.cross_entropy(a, y, reduction="none") + F.cross_entropy(b, y, reduction="none")) + 0.9 * divergence
    assert_close(loss(JoCoR(), a, b, y, 0.5), each.sort().values[:12].mean())
    assert_close(loss(JoCoR(), b, a, y, 0.5), loss(JoCoR(), a, b, y, 0.5))
    assert_close(loss(JoCoR(), a, a, y, 0.0), 0.2 * F.cross_entropy(a, y))


@seeds
def test_s2e_schedules_start_at_zero_and_stay_in_range(seed):
    u = np.random.default_rng(seed).uniform(1e-6, 1 - 1e-6, 12)
    rates = [forget_rate(u, done) for done in np.linspace(0, 1, 21)]
    assert rates[0] == 0
    assert 0 <= min(rates) <= max(rates) <= 0.99


@seeds
def test_s2e_steps_uphill_along_the_true_gradient(seed):
    rng = np.random.default_rng(seed)
    theta, u = torch.tensor(rng.uniform(1, 5, (12, 2)), requires_grad=True), rng.uniform(0.01, 0.99, 12)
    v, step = newton_step(theta.detach().numpy(), u)
    expected = gradient(torch.distributions.Beta(*theta.T).log_prob(torch.tensor(u)).sum(), theta)
    assert v == pytest.approx(expected.flatten().numpy())
    assert v @ step > 0
