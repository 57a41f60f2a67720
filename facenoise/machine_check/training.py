"""Checks that train for a few steps. Under torchrun, all processes run them together."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from facenoise.distributed import (
    all_sum,
    barrier,
    from_main,
    gather_json,
    gather_rows,
    rank,
    side_max,
    start_sum,
    world_size,
)
from facenoise.distributed.watchdog import abort
from facenoise.engine.graphs import EAGER_STEPS, tensors_in
from facenoise.engine.loop import Trainer
from facenoise.errors import Stopped
from facenoise.machine_check.findings import Check, Finding, held_log
from facenoise.machine_check.machine import on_several_machines
from facenoise.speed.meters import seconds
from facenoise.speed.short_runs import CIFAR_CLASSES, build_trainer, method_recipes, method_row, shortened
from facenoise.speed.steps import UNTUNED, SideBySide
from facenoise.speed.suite import speed_rows, timed_recipe

_COMPARED_STEPS = EAGER_STEPS + 5
# On a GPU, `small` compiles much faster than MobileFaceNet. On a CPU nothing is compiled, and the check needs a
# backbone with a PReLU to exercise the CPU kernel.
_COMPARED_BACKBONES = {"cuda": "small", "cpu": "mobilefacenet"}
_COMPARED_IMAGES = {"cuda": 32, "cpu": 4}  # This is the batch size of each process.
# The threshold lies between two differences that were measured on a CPU with `small`. Rounding to bf16 gives 0.1, and a
# graph that replays a stale batch gives 0.37.
_MOST_WEIGHT_DIFFERENCE = 0.25
_HANG_SECONDS = 120.0  # NCCL can take most of a minute to connect many machines.
_TIMED_BYTES = 16 << 20
_SPEED_SIZES = {"cuda": (128, 100_000), "cpu": (16, 10_000)}  # These are the batch size and the class count.


def quick_checks(device: torch.device) -> list[Check]:
    return [
        Check("collectives", partial(_collectives, device), "docs/gpus.md lists the usual fixes."),
        Check("tuned steps", partial(_tuned_steps, device), UNTUNED),
    ]


def full_checks(device: torch.device, scratch: Path) -> list[Check]:
    methods = [Check(f"method {name}", partial(_method, name, device, scratch), UNTUNED) for name in method_recipes()]
    return [*methods, Check("stop and resume", partial(_resume, device, scratch), "Report this.")]


def _collectives(device: torch.device) -> Finding:
    if world_size() == 1:
        return Finding(
            "skipped",
            "There is only one process. To check several, start doctor under torchrun, as you will start train.",
        )
    # NCCL most often fails by hanging, which raises no exception. A timer therefore ends the process.
    message = (
        f"The collectives have hung for {_HANG_SECONDS:g} s. Run again with NCCL_DEBUG=INFO to see where, and "
        "try NCCL_P2P_DISABLE=1, or NCCL_SOCKET_IFNAME across machines (docs/gpus.md)."
    )
    timer = threading.Timer(_HANG_SECONDS, abort, [message])
    timer.start()
    try:
        return _try_collectives(device)
    finally:
        timer.cancel()


def _try_collectives(device: torch.device) -> Finding:
    ranks = list(range(world_size()))
    own = torch.tensor([float(rank())], device=device)
    in_background = own.clone()
    start_sum(in_background)()
    found = [all_sum(own), in_background, gather_rows(own), from_main(own + 1), torch.tensor(side_max([rank()]))]
    expected = [[sum(ranks)], [sum(ranks)], ranks, [1], [ranks[-1]]]
    library = "NCCL" if device.type == "cuda" else "gloo"
    if [tensor.tolist() for tensor in found] != expected:
        return Finding("failed", f"{library} gives wrong results. Try NCCL_P2P_DISABLE=1 (docs/gpus.md).")
    message = torch.zeros(_TIMED_BYTES // 4, device=device)
    all_sum(message)  # This call warms up, and is not timed.
    rate = _TIMED_BYTES / seconds(lambda: all_sum(message), device, times=3) / 1e9
    return Finding("ok", f"{world_size()} processes agree through {library}, and sum tensors at {rate:.2f} GB/s.")


def _tuned_steps(device: torch.device) -> Finding:
    recipe = timed_recipe(_COMPARED_BACKBONES[device.type], _COMPARED_IMAGES[device.type] * world_size(), device)
    # Without clipping, a gradient of the wrong size shows. A tiny learning rate keeps rounding errors from growing.
    recipe = replace(recipe, schedule=replace(recipe.schedule, clip=0, lr=1e-7, weight_decay=0))
    if device.type == "cpu":  # With such a small batch, bf16's rounding would hide a fault.
        recipe = replace(recipe, runtime=replace(recipe.runtime, precision="fp32"))
    with closing(SideBySide(recipe, 1000, device)) as pair, held_log() as records:
        for _ in range(_COMPARED_STEPS):
            pair.tuned_step()
            pair.plain_step()
    losses = pair.check_losses(_COMPARED_STEPS)
    weights = pair.weight_difference()
    precision = "bf16" if pair.method.net.bf16 else "fp32"
    detail = (
        f"{_COMPARED_STEPS} training steps in {precision} differ from plain PyTorch by {losses:.2%} in the loss, "
        f"and by {weights:.1%} in the weight updates."
    )
    if not weights < _MOST_WEIGHT_DIFFERENCE:
        return Finding("failed", f"{detail} {UNTUNED}")
    return _unless_eager(detail, records)


def _unless_eager(detail: str, records: list[logging.LogRecord]) -> Finding:
    """Return an "ok" finding, or a warning if the log says that compiling or a graph fell back to eager steps."""
    reasons = [record.getMessage() for record in records if "eagerly" in record.getMessage()]
    if reasons:
        return Finding(
            "warning", f"{detail} {reasons[0].rstrip('.')}. Training will be correct, but slower. Report this."
        )
    return Finding("ok", detail)


def _method(name: str, device: torch.device, scratch: Path) -> Finding:
    if name.startswith("cifar") and world_size() > CIFAR_CLASSES:
        return Finding("skipped", f"CIFAR-10 has {CIFAR_CLASSES} classes, so train it on that many processes at most.")
    with held_log() as records:
        row = method_row(name, device, scratch)
    return _unless_eager(f"It trained for {row['steps']} steps{', with CUDA graphs' if row['graph'] else ''}.", records)


class _StopsMidway(Trainer):
    def save(self) -> None:
        super().save()
        # This point comes after an estimate and two replays.
        if self.state.round == 1 and self.state.step == EAGER_STEPS + 2:
            raise Stopped


def _resume(device: torch.device, scratch: Path) -> Finding:
    if on_several_machines():
        return Finding("skipped", "This check needs a shared folder. Run doctor --full on a single machine too.")
    folder = Path(gather_json(str(scratch))[0], "resumed")
    recipe, data = shortened("ms1mv0_extended_t3")
    recipe = replace(recipe, runtime=replace(recipe.runtime, checkpoint_minutes=0))
    stopped = build_trainer(recipe, data, device, folder, validate=True, kind=_StopsMidway)
    with suppress(Stopped):
        stopped.run()
    stopped.stepper.end()  # The trainer stopped in mid-round, so it still holds its graph.
    barrier()
    resumed = build_trainer(recipe, data, device, folder, validate=True, kind=Trainer)
    same_place = (resumed.state.round, resumed.state.step) == (stopped.state.round, stopped.state.step)
    found = _state_of(resumed)
    expected = _state_of(stopped)
    same_state = len(found) == len(expected) and all(map(torch.equal, found, expected))
    resumed.run()
    if not (same_place and same_state):
        return Finding("failed", "A resumed run does not have the state that it stopped with. Report this.")
    return Finding("ok", "Extended T-3 stopped in mid-epoch, resumed with exactly the same state, and finished.")


def _state_of(trainer: Trainer) -> list[Tensor]:
    """Return the trainer's weights, the method's buffers and the optimisers' momentum."""
    momenta = [saved["state"] for saved in trainer.stepper.state().values()]
    return list(tensors_in([trainer.method.state_dict(), momenta]))


def speed_findings(device: torch.device, scratch: Path) -> Iterator[tuple[str, Finding]]:
    """Yield the name and the finding of each row of the speed test, with MobileFaceNet."""
    if world_size() > 1:
        yield "speed", Finding("skipped", "Speed is measured on one process. Run doctor --full without torchrun too.")
        return
    batch_size, classes = _SPEED_SIZES[device.type]
    for row in speed_rows([timed_recipe("mobilefacenet", batch_size, device)], classes, device, scratch):
        detail = f"{row['images_per_second']:,.1f} images/s"
        if "speedup" in row:
            detail += f", {row['speedup']:.2f}× as fast as plain PyTorch"
        if "time_against_arcface" in row:
            detail += f", in {row['time_against_arcface']:.2f}× ArcFace's time"
        sizes = f"{row['backbone']}, batch {row['batch_size']}, {row['classes']:,} classes"
        yield f"speed: {row['name']}", Finding("ok", f"{detail} ({sizes}, synthetic data).")
