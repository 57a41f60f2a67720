"""Starts jobs of several processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_all(commands, wait_for=None):
    """`commands` are (arguments of Python, environment). Returns each one's exit code and output."""
    outputs = [tempfile.TemporaryFile("w+") for _ in commands]  # noqa: SIM115
    children = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | ENVIRONMENT | {name: str(value) for name, value in env.items()},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        for (arguments, env), output in zip(commands, outputs, strict=True)
    ]
    try:
        for child in children[:wait_for]:
            child.wait(600)  # Only so that a hang fails the test.
    finally:
        for child in children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    return [(child.wait(), out.seek(0) or out.read()) for child, out in zip(children, outputs, strict=True)]


def ranks(count, *arguments, wait_for=None, **env):
    """With no torchrun above them, so each process has to end by itself."""
    env |= {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return run_all([(arguments, env | {"RANK": rank}) for rank in range(count)], wait_for)


def machines(count, *arguments, restarts=0, **env):
    """A torchrun agent for each machine, with one process each."""
    options = [
        "--nnodes",
        count,
        "--max-restarts",
        restarts,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    return run_all(
        [(["-m", "torch.distributed.run", *options, "--node-rank", i, *arguments], env) for i in range(count)]
    )


def assert_succeeded(results):
    assert [code for code, _ in results] == [0] * len(results), "\n".join(output for _, output in results)
