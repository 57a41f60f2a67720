"""`facenoise doctor`"""

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from facenoise.devices import CPU, has_gpu
from facenoise.distributed import gather_json, job, world_size
from facenoise.distributed.faults import PeerLost
from facenoise.distributed.job import claim_gpu, under_torchrun
from facenoise.distributed.watchdog import RESUME, before_abort
from facenoise.errors import explain_memory
from facenoise.machine_check.findings import Check, Finding, failure, held_log, merge
from facenoise.machine_check.machine import machine_checks
from facenoise.machine_check.training import full_checks, quick_checks, speed_findings
from facenoise.progress import log

Rows = list[dict[str, str]]


def doctor(*, full: bool = False, on_hang: Callable[[Rows], None] | None = None) -> Rows:
    """Check whether training will work here: on this machine, or under torchrun on all of the job's.

    Args:
        full: Also train every method for a few steps, stop and resume a run, and measure the speed.
        on_hang: A process that is stuck waiting for another cannot return, and exits with status 1. It first calls
            this with the rows so far.

    Returns:
        A row for each check, with its `name`, its `status` and a `detail`. The status is "ok"; "warning" if runs
        will work, but not at their best; "failed"; or "skipped". Unless it is "ok", the detail says why, and what
        to do. A check that fails raises no error.
    """
    findings: dict[str, Finding] = {}

    def report_hang(message: str) -> None:
        if on_hang:
            on_hang(_rows(findings | {"job": Finding("failed", message.removesuffix(RESUME).strip())}))

    with tempfile.TemporaryDirectory(prefix="facenoise-") as scratch, before_abort(report_hang):
        try:
            _examine(findings, Path(scratch), full=full)
        except Exception as error:  # From joining the job, or from a check on one of its processes.
            findings["job"] = failure(error, "The remaining checks did not run.")
            log.error("%s", findings["job"].detail)  # Rank 0's rows may be on another machine.
    return _rows(findings)


def _rows(findings: dict[str, Finding]) -> Rows:
    return [{"name": name, "status": status, "detail": detail} for name, (status, detail) in findings.items()]


def _examine(findings: dict[str, Finding], scratch: Path, *, full: bool) -> None:
    """Fills `findings` as it goes, so that they outlast an error."""
    device = torch.device("cuda") if has_gpu() else CPU
    if device.type == "cuda" and under_torchrun():
        claim_gpu()
    # Before joining, so that these are reported even if the processes cannot reach each other.
    _run(machine_checks(device, scratch), findings)
    with job(device):
        findings.update(merge(gather_json(findings)))
        _run(quick_checks(device), findings)
        if full:
            _run(full_checks(device, scratch), findings)
            _measure_speed(device, scratch, findings)
        findings.update(merge(gather_json(findings)))


def _run(checks: Iterable[Check], findings: dict[str, Finding]) -> None:
    """Adds each check's finding. On several processes an error ends the job, as the others would wait for this one."""
    for check in checks:
        _announce(check.name)
        try:
            with held_log():
                findings[check.name] = check.run()
        except PeerLost:
            raise
        except Exception as error:
            findings[check.name] = failure(error, check.cure)
            if world_size() > 1:
                raise


def _measure_speed(device: torch.device, scratch: Path, findings: dict[str, Finding]) -> None:
    _announce("the speed")
    try:
        with held_log(), explain_memory("Close other programs."):
            for name, finding in speed_findings(device, scratch):
                findings[name] = finding
    except Exception as error:
        findings["speed"] = failure(error, "`facenoise benchmark` can measure smaller sizes.")


def _announce(name: str) -> None:
    """Log each check before it starts, so that the user can see which one hangs."""
    if os.environ.get("RANK", "0") == "0":
        log.info("Checking %s.", name)
