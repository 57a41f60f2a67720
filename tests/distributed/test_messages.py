"""How a failed collective is explained, and how a step learns the sizes of its gathers."""

import pytest
import torch
import torch.distributed as dist

from facenoise import UserError
from facenoise.distributed import collectives
from facenoise.distributed.faults import PeerLost, explain_collective

NCCL = "NCCL error in: NCCLUtils.cpp:77, {} (run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n{}"


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:5"), PeerLost, "peer"),
        (dist.DistBackendError(NCCL.format("remote process exited", "ncclRemoteError")), PeerLost, "exited"),
        (dist.DistBackendError(NCCL.format("invalid usage", "Duplicate GPU detected")), UserError, "Duplicate GPU"),
        (
            dist.DistBackendError(NCCL.format("unhandled system error", "No space left")),
            UserError,
            "NCCL_DEBUG=INFO to",
        ),
        (dist.DistBackendError(NCCL.format("cuda error", "Cuda failure 2 'out of memory'")), RuntimeError, "memory"),
        (RuntimeError("Gloo connectFullMesh failed with Connection refused"), UserError, "GLOO_SOCKET_IFNAME"),
        (RuntimeError("DataLoader worker (pid 5) is killed by signal"), RuntimeError, "DataLoader worker"),
        (torch.OutOfMemoryError("CUDA out of memory."), torch.OutOfMemoryError, "memory"),
    ],
)
def test_only_a_lost_peer_is_called_one(error, kind, words):
    with pytest.raises(kind, match=words), explain_collective():
        raise error


@pytest.fixture
def step(monkeypatch):
    """Run a step whose gathers have these sizes on rank 0, and return how many gathers asked the other rank."""
    asked = []
    monkeypatch.setattr(collectives, "exchange_counts", lambda own: asked.append(own) or [own, own + 1])
    counts = collectives.RowCounts()

    def run(*sizes):
        asked.clear()
        with counts.step():
            assert [collectives._find_counts.get()(size) for size in sizes] == [[size, size + 1] for size in sizes]
        return len(asked)

    return run


def test_ranks_ask_each_other_until_the_sizes_repeat(step):
    assert [step(4, 8), step(3, 8), step(3, 8), step(3, 8), step(3, 8, 5), step(3, 8)] == [2, 2, 2, 0, 1, 0]


def test_a_size_that_changes_later_is_refused_and_not_misread(step):
    step(4)
    step(4)
    with pytest.raises(UserError, match="embeds 5 images where earlier steps embedded 4"):
        step(5)
