"""This package has everything that the author of a method needs.

A method is a module that holds all its state, and a fixed list of rounds. A round is one pass over some of the
training set with one loss. The loop does the rest: batches, steps, evaluation, checkpoints and resuming.

For a new loss, subclass `OneLoss`. For stages or state, subclass `Method` and `MethodOptions`, as
`facenoise/methods/triage.py` does. `facenoise.plugin.maths` has the noise estimate, and other maths that spans ranks.

In shapes, N is the size of the training set, c the number of classes, d the embedding size, B the global batch size,
and b the size of this rank's part of the batch.
"""

from facenoise.errors import require
from facenoise.networks.logits import Logits
from facenoise.networks.net import Net
from facenoise.plugin.method import Method, MethodOptions, NoiseEstimate, Setup
from facenoise.plugin.one_loss import OneLoss, plain_loss, weighted_mean, with_teacher
from facenoise.plugin.ranges import Count, NonNegative, Share
from facenoise.plugin.rounds import Batch, Round, Run, Stream
from facenoise.plugin.schedule import Optim, Schedule

__all__ = [
    "Batch",
    "Count",
    "Logits",
    "Method",
    "MethodOptions",
    "Net",
    "NoiseEstimate",
    "NonNegative",
    "OneLoss",
    "Optim",
    "Round",
    "Run",
    "Schedule",
    "Setup",
    "Share",
    "Stream",
    "plain_loss",
    "require",
    "weighted_mean",
    "with_teacher",
]
