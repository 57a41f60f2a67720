"""Every method on the simulated GPU, beside the same run on the CPU. As a script, it does so under torchrun."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import vector_runs
from helpers import noisy_vectors
from simulated_cuda import on_the_host, simulated_cuda
from torch import nn

from facenoise.distributed import is_main, job, rank
from facenoise.engine import backbone_graphs, graphs, segments
from facenoise.engine.loop import Trainer
from facenoise.recipe import Runtime

DATA = noisy_vectors(classes=vector_runs.CLASSES, each=20, spread=0.5)  # Six steps an epoch.


def backbone():
    """Return a backbone with running statistics and dropout, which a graph or a wrong mode could spoil."""
    return nn.Sequential(nn.Linear(64, 24), nn.BatchNorm1d(24), nn.Dropout(0.1), nn.Linear(24, 24), nn.Linear(24, 16))


def trainer(case, folder, device, **runtime):
    recipe = replace(vector_runs.CASES[case], runtime=Runtime(**runtime))
    return vector_runs.trainer(recipe, folder, DATA, backbone, device=device)


def outcome(run):
    """Train, and return the method's final state and each round's figures."""
    with mock.patch.object(Trainer, "save", lambda _: None):
        figures = [record["figures"] for record in run.run()]
    return {name: tensor.cpu() for name, tensor in run.method.state_dict().items()}, figures


def watched_outcome(run, gpu):
    """Return `outcome`, and for each step after the first the events since the previous step or pause."""
    steps = []
    since = None
    step, pause = run._step, run._pause

    def watched_step(round_, *arguments):
        nonlocal since
        terms = step(round_, *arguments)
        if since is not None:
            steps.append({"stage": round_.stage, "step": run.state.step, "events": gpu.events[since:]})
        since = len(gpu.events)
        return terms

    def watched_pause(*arguments, is_last_step):
        nonlocal since
        pause(*arguments, is_last_step=is_last_step)
        since = None if is_last_step else len(gpu.events)

    run._step, run._pause = watched_step, watched_pause
    return outcome(run), steps


def compare(case, folder, gpu):
    """Assert that the simulated GPU trains as the CPU does. Return the steps' events, and whether graphs were used."""
    run = trainer(case, folder / "cuda", "cuda")
    found, steps = watched_outcome(run, gpu)
    with on_the_host():
        torch.testing.assert_close(found, outcome(trainer(case, folder / "cpu", "cpu")), rtol=1e-3, atol=1e-3)
    return steps, run.stepper.used_graphs


if __name__ == "__main__":
    out, *cases = sys.argv[1:]
    segments.MIN_SEGMENT_BYTES = 1
    with simulated_cuda() as gpu, job(torch.device("cuda")):
        results = {case: compare(case, Path(out, case), gpu) for case in cases}
        if rank() == 1:  # From here on, this rank's captures fail, and the other's do not.
            backbone_graphs.capture = lambda *_: graphs.capture(lambda: torch.ones(1, device="cuda").item())
        results["one rank eager"] = compare("ce-arcface", Path(out, "one rank eager"), gpu)
        if is_main():
            Path(out, "steps.json").write_text(json.dumps(results))
