"""Methods on networks that return their input unchanged, so that a test can choose the logits."""

import torch

from facenoise.networks.head import ShardedHead
from facenoise.plugin import Batch, Net, Schedule, Setup
from facenoise.recipe import Head


def passing_net(classes, head=None):
    """Return a net whose linear head outputs its input. With a margin head, class j's centre is axis j."""
    head = ShardedHead(head or Head(kind="linear"), classes, classes)
    head.centres.data.copy_(torch.eye(*head.centres.shape))
    return Net(torch.nn.Identity(), head)


def logits_of(z):
    """Return the (B, c) tensor `z` as `Logits`."""
    return passing_net(z.shape[1])(z)


def batch_of(z, labels, **drawn):
    """Return a batch whose images are `z`, and whose ids count from 0."""
    drawn = {name: torch.as_tensor(value) for name, value in drawn.items()}
    return Batch(views=(z,), ids=torch.arange(len(labels)), labels=labels, drawn=drawn)


def random_case(seed, size=24, classes=6, spread=2.0):
    """Return (size, classes) logits that take a gradient, and (size,) labels."""
    generator = torch.Generator().manual_seed(seed)
    z = spread * torch.randn(size, classes, generator=generator)
    return z.requires_grad_(), torch.randint(classes, (size,), generator=generator)


def build(options, labels, classes, head=None):
    """Return the method that `options` builds, with networks from `passing_net`."""

    def new_net(other=None):
        return passing_net(classes, other or head)

    return options.build(Setup(labels=labels, classes=classes, schedule=Schedule(), new_net=new_net))


def gradient(loss, z):
    return torch.autograd.grad(loss, z)[0]
