"""Assertions that need two real processes. One job runs them all, as starting it is most of their time."""

from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from helpers import noisy_vectors
from torch import nn
from torch.utils.checkpoint import checkpoint

from facenoise.devices import CPU
from facenoise.distributed import all_sum, alone, job, rank
from facenoise.embedding.store import EmbeddingStore
from facenoise.engine import segments
from facenoise.engine.gradients import GradientSums
from facenoise.networks.head import ShardedHead
from facenoise.noise.estimate import estimate_labels
from facenoise.plugin import Net
from facenoise.recipe import Head


def three_layers():
    torch.manual_seed(0)
    backbone = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)))
    return Net(backbone.to(memory_format=torch.channels_last), ShardedHead(Head(learn_scale=False), 2, 4))


def gradients_are_summed_whichever_layers_a_step_uses():
    net = three_layers()
    first, middle, last = net.backbone
    sums = GradientSums(net, {net.head.centres})
    images = torch.randn(2, 4, 3, 3, generator=torch.Generator().manual_seed(rank()))
    losses = [
        *[lambda: last(middle(first(images)))] * 3,
        *[lambda: last(first(images))] * 2,
        lambda: first(images),
        *[lambda: first(middle(last(images)))] * 2,
        # The last layer's gradient comes in two parts.
        *[lambda: last(checkpoint(last, first(images), use_reentrant=True))] * 2,
    ]
    for loss in losses:
        (loss().square().sum() / 2).backward()
        expected = [None if each.grad is None else all_sum(each.grad) for each in net.parameters()]
        net.zero_grad()
        sums.backward(loss().square().sum())
        torch.testing.assert_close([each.grad for each in net.parameters()], expected)
        net.zero_grad()


def buckets_leave_during_an_eager_backward_pass():
    net = three_layers()
    sums = GradientSums(net, {net.head.centres})
    events = []
    net.backbone[0].weight.register_hook(lambda _: events.append("first layer"))
    all_reduce = dist.all_reduce
    with mock.patch.object(dist, "all_reduce", lambda *args, **kw: events.append("sent") or all_reduce(*args, **kw)):
        for _ in range(2):
            events.clear()
            sums.backward(net.backbone(torch.ones(1, 4, 3, 3)).sum())
            net.zero_grad()
    assert events == ["sent", "sent", "first layer", "sent"], events


def a_shared_estimate_is_a_local_one():
    def estimate(vectors, labels, classes):
        with EmbeddingStore.by_class(labels, classes) as store:
            store.append(vectors)
            return estimate_labels(store, labels, classes, np.random.default_rng(0))

    vectors, labels, _ = noisy_vectors(classes=20, spread=0.8)
    labels[:12] = 20  # Class 20 is a second name of class 0, and belongs to the other rank.
    for classes in (21, 60):  # With 60, the second rank has no image.
        shared = estimate(vectors, labels, classes)
        with alone():
            local = estimate(vectors, labels, classes)
        assert shared.main_class[20] == 0
        torch.testing.assert_close(shared.probabilities, local.probabilities, atol=1e-3, rtol=0)
        assert torch.equal(shared.nearest_other, local.nearest_other)


if __name__ == "__main__":
    segments.MIN_SEGMENT_BYTES = 1
    with job(CPU):
        gradients_are_summed_whichever_layers_a_step_uses()
        buckets_leave_during_an_eager_backward_pass()
        a_shared_estimate_is_a_local_one()
