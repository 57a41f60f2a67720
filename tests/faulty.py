"""`facenoise`, with the fault named in $FAULT injected on rank $VICTIM. It skips the slow report, export and audit."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

from facenoise.cli import main
from facenoise.commands import train
from facenoise.distributed import barrier, watchdog
from facenoise.engine.loop import Trainer


def fill_disk(_):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fail


def kill_worker(_):
    multiprocessing.active_children()[0].kill()
    time.sleep(5)  # The epoch is tiny, and would otherwise end before anyone noticed.


def die_once(_):
    mark = Path(os.environ["MARK"])
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {
    "killed": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "killed once": die_once,
    "frozen": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "sigterm": lambda _: os.killpg(0, signal.SIGTERM),
    "worker": kill_worker,
    "disk": fill_disk,
    "nan": lambda method: method.net.head.centres.data.fill_(float("nan")),
}


def inject_after_step(count, fault):
    step, calls = Trainer._step, []

    def wrapped(self, *arguments):
        terms = step(self, *arguments)
        calls.append(1)
        if len(calls) == count:
            self.checkpoints.wait()  # The tests must know which checkpoint is the last.
            barrier()
            if is_victim():
                fault(self.method)
        return terms

    Trainer._step = wrapped


def is_victim():
    return os.environ["RANK"] == os.environ.get("VICTIM", "1")


def die_at_line(count, function):
    """Send SIGKILL once `count` lines have run in functions with this name."""
    lines = []

    def trace(frame, *_):
        if frame.f_code.co_name != function or "facenoise" not in frame.f_code.co_filename:
            return None
        lines.append(1)
        if len(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)
    threading.settrace(trace)  # Checkpoints are written in a thread.


if __name__ == "__main__":
    train.export_backbone = train.write_report = train._final_audit = lambda *_: None
    fault = os.environ.get("FAULT", "")
    if fault == "frozen":
        watchdog.SILENT_SECONDS = 8
    if fault in FAULTS:
        inject_after_step(5, FAULTS[fault])
    elif fault and is_victim():
        function, count = fault.split(":")
        die_at_line(int(count), function)
    main()
