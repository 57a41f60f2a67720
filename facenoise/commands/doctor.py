"""The `doctor` command, which checks whether training will work on this machine."""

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
    """Check whether training will work on this machine or, under torchrun, on all the machines of the job.

    Args:
        full: Whether to also train every method for a few steps, stop and resume a run, and measure the speed.
        on_hang: A function that receives the rows so far if this process hangs while it waits for another. The process
            cannot return in that case, and exits with status 1 after the call.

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
        except Exception as error:  # Joining the job failed, or a check failed on one of its processes.
            findings["job"] = failure(error, "The remaining checks did not run.")
            log.error("%s", findings["job"].detail)  # Log it here, since rank 0 may be on another machine.
    return _rows(findings)


def _rows(findings: dict[str, Finding]) -> Rows:
    return [{"name": name, "status": status, "detail": detail} for name, (status, detail) in findings.items()]


def _examine(findings: dict[str, Finding], scratch: Path, *, full: bool) -> None:
    """Run all checks. Each result goes into `findings` at once, so that it survives a later error."""
    device = torch.device("cuda") if has_gpu() else CPU
    if device.type == "cuda" and under_torchrun():
        claim_gpu()
    # These checks run before the job is joined, so that they are reported even if the processes cannot connect.
    _run(machine_checks(device, scratch), findings)
    with job(device):
        findings.update(merge(gather_json(findings)))
        _run(quick_checks(device), findings)
        if full:
            _run(full_checks(device, scratch), findings)
            _measure_speed(device, scratch, findings)
        findings.update(merge(gather_json(findings)))


def _run(checks: Iterable[Check], findings: dict[str, Finding]) -> None:
    """Add each check's finding. On several processes an error ends the job, or the other ranks would hang."""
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
