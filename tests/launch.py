"""Starts jobs of several processes on loopback."""

import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parent
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": f"{TESTS}{os.pathsep}{TESTS.parent}"}
HANG_SECONDS = 600  # This limit only makes a hang fail the test.

# Imports take most of a short job's time, so its processes are forked from a process that has done the imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["facenoise.cli", "facenoise.commands.train", "torch._dynamo"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def act_as_python(arguments, environment, output):
    """Act as `python ARGUMENTS > output 2>&1`, in a new session."""
    import torch

    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def environment_with(variables):
    return os.environ | ENVIRONMENT | {name: str(value) for name, value in variables.items()}


def kill_all(children):
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def ranks(count, *arguments, wait_for=None, **variables):
    """Run `count` ranks, and return each rank's exit code and output.

    There is no torchrun above the ranks, so each must end by itself. With `wait_for`, only that many must end, and the
    rest are killed.
    """
    variables |= {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, str(rank)) for rank in range(count)]
        children = [
            FORKS.Process(
                target=act_as_python,
                args=([*map(str, arguments)], environment_with(variables | {"RANK": rank}), outputs[rank]),
            )
            for rank in range(count)
        ]
        for child in children:
            child.start()
        try:
            for child in children[:wait_for]:
                child.join(HANG_SECONDS)
        finally:
            kill_all(children)
        for child in children:
            child.join()
        return [(child.exitcode, output.read_text()) for child, output in zip(children, outputs, strict=True)]


def machines(count, *arguments, restarts=0, **variables):
    """Start a real torchrun agent with one process for each machine. Return their exit codes and outputs."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", count, "--max-restarts", restarts]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, str(node)) for node in range(count)]
        children = []
        for node, output in enumerate(outputs):
            command = [str(word) for word in (*torchrun, "--node-rank", node, *arguments)]
            with output.open("w") as file:
                options = {"stdout": file, "stderr": file, "start_new_session": True}
                children.append(subprocess.Popen(command, env=environment_with(variables), **options))
        try:
            for child in children:
                child.wait(HANG_SECONDS)
        finally:
            kill_all(children)
        return [(child.wait(), output.read_text()) for child, output in zip(children, outputs, strict=True)]


def assert_succeeded(results):
    assert [code for code, _ in results] == [0] * len(results), "\n".join(output for _, output in results)
