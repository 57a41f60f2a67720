"""All that the author of a method needs.

A method is a module that holds all its state, and a fixed list of rounds. A round is one pass over some of the
training set with one loss. The loop does the rest: batches, steps, evaluation, checkpoints and resuming.
"""

from facenoise.models.logits import Logits
from facenoise.models.net import Net
from facenoise.plugin.method import Method, MethodOptions, NoiseEstimate, OneLoss, Setup, plain_loss, weighted_mean
from facenoise.plugin.rounds import Batch, Round, Run, Stream
from facenoise.plugin.schedule import Optim, Schedule

__all__ = [
    "Batch",
    "Logits",
    "Method",
    "MethodOptions",
    "Net",
    "NoiseEstimate",
    "OneLoss",
    "Optim",
    "Round",
    "Run",
    "Schedule",
    "Setup",
    "Stream",
    "plain_loss",
    "weighted_mean",
]
