"""A second gloo group, for messages that are not in step with the job's own, or that may be hours in coming.

The thread that writes checkpoints uses it while training goes on. Later, the ranks wait on it for an audit's searches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from facenoise.distributed.collectives import world_size
from facenoise.distributed.faults import explain_collective

_TIMEOUT = timedelta(days=1)  # The watchdog is what notices a death.
_groups: list[dist.ProcessGroup] = []


@contextmanager
def side_channel() -> Iterator[None]:
    """Opens the group. All ranks do so at once, when they have joined the job."""
    group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)  # Only a rank that is left out of a group gets something else.
    _groups.append(group)
    try:
        yield
    finally:
        _groups.pop()


def side_max(numbers: Sequence[int]) -> list[int]:
    """The largest of all ranks' numbers at each place. Only one thread at a time may call this."""
    result = torch.tensor(numbers, dtype=torch.long)
    if world_size() > 1:
        with explain_collective():
            dist.all_reduce(result, dist.ReduceOp.MAX, group=_groups[-1])
    return result.tolist()
