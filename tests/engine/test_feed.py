"""How a stream's weights decide what a round draws."""

import numpy as np
import pytest
import torch
from vector_runs import Vectors

from facenoise.data.loading.augment import Augment
from facenoise.engine.feed import Feed
from facenoise.plugin import Stream

COUNT = 200


def batches_of(stream, seed=0, first_step=0):
    feed = Feed(Vectors(torch.zeros(COUNT, 3, 2, 2)), torch.arange(COUNT) % 7, 10, Augment(colour=0.5))
    return list(feed.batches(seed, 0, first_step, [stream]))


def draws_of(stream, seed=0):
    return torch.cat([batch.ids for batch in batches_of(stream, seed)]).bincount(minlength=COUNT)


@pytest.mark.parametrize("seed", range(5))
def test_each_sample_comes_as_often_as_its_weight_asks(seed):
    rng = np.random.default_rng(seed)
    weights = torch.from_numpy(rng.random(COUNT) ** 3 * (rng.random(COUNT) < 0.7)).float()
    draws = draws_of(Stream(weights=weights), seed)
    assert draws.sum() == COUNT
    assert (draws - COUNT * weights / weights.sum()).abs().max() < 1
    assert not draws[weights == 0].any()


@pytest.mark.parametrize("weight", [0.0, 0.3])
def test_equal_weights_draw_each_sample_once(weight):
    assert (draws_of(Stream(weights=torch.full((COUNT,), weight))) == 1).all()


def test_weights_choose_among_the_members_only():
    ids = torch.arange(COUNT)
    draws = draws_of(Stream(members=ids < 100, weights=(ids % 2).float()))
    assert torch.equal(draws, 2 * (ids % 2) * (ids < 100))


def test_a_sample_that_recurs_gets_a_new_view_which_a_resumed_round_repeats():
    stream = Stream(weights=torch.eye(COUNT)[5])
    views = [batch.images[0] for batch in batches_of(stream)]
    assert len(torch.stack(views).unique(dim=0)) == len(views)
    assert torch.equal(batches_of(stream, first_step=7)[0].images[0], views[7])
