import logging
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from facenoise.data.loading.loader import explain_dead_workers
from facenoise.devices import cores, pick_device
from facenoise.distributed import barrier, is_main, job, world_size
from facenoise.errors import UserError, require, suggest
from facenoise.experiments.diagnostics import write_diagnostics
from facenoise.experiments.experiment import Experiment
from facenoise.experiments.run_folder import RunFolder
from facenoise.files import StrPath, is_unused, locked, read_json, write_json
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.loading import resolve_recipe
from facenoise.recipe.papers import TABLES
from facenoise.report.comparison import Finished, write_comparison

_MARK = "compare.json"


@dataclass(frozen=True)
class _Cell:
    """One run. A worker loads the recipe itself, since a recipe file may define classes."""

    name: str
    setting: str
    source: Recipe | StrPath
    changes: tuple[StrPath | None, Sequence[StrPath], list[str]]
    folder: Path
    is_first_seed: bool

    def recipe(self) -> Recipe:
        return resolve_recipe(self.source, *self.changes)

    @property
    def diagnostics(self) -> Path:
        return self.folder / "diagnostics.npz"


def compare(
    *recipes: StrPath | tuple[str, Recipe],
    out: StrPath,
    seeds: int | None = None,
    first_seed: int = 0,
    grid: Iterable[str] = (),
    data: StrPath | None = None,
    eval: Sequence[StrPath] = (),
    settings: Iterable[str] = (),
    paper: str | None = None,
    jobs: int = 1,
) -> list[dict[str, Any]]:
    """Train every recipe on every setting of `grid` ("a.b=x,y") and seed, or carry on. Returns the table's rows."""
    out = Path(out)
    if paper:
        require(paper in TABLES, f"--paper '{paper}' is unknown. {suggest(paper, TABLES)}")
        table = TABLES[paper]
        recipes, grid, settings = recipes or table.recipes, [*table.grid, *grid], [*table.settings, *settings]
        seeds = table.seeds if seeds is None else seeds
    seeds = 3 if seeds is None else seeds
    require(recipes, "Give at least one recipe, or --paper.")
    require(min(seeds, jobs) >= 1, "--seeds and --jobs must be at least 1.")
    require(is_unused(out) or (out / _MARK).is_file(), f"{out} exists and is not a comparison. Choose another --out.")
    sources = [item if isinstance(item, tuple) else (Path(item).stem, item) for item in recipes]
    require(len(dict(sources)) == len(sources), "Two recipes have one name. Rename one of the files.")
    fixed = list(settings)
    cells = [
        _Cell(
            name,
            ", ".join(point),
            source,
            (data, eval, [*fixed, *point, f"seed={seed}"]),
            out.joinpath("runs", *(quote(part, "=,+ ") for part in (name, ",".join(point), f"seed-{seed}"))),
            seed == first_seed,
        )
        for seed in range(first_seed, first_seed + seeds)  # Outermost, so that an early look has every recipe.
        for point in _points(grid, fixed)
        for name, source in sources
    ]
    for cell in cells:
        RunFolder(cell.folder).check_recipe(cell.recipe())

    with job(pick_device(cells[0].recipe().runtime.device)), ExitStack() as stack:
        require(jobs == 1 or world_size() == 1, "Under torchrun the runs go one at a time. Leave out --jobs.")
        waiting = [cell for cell in cells if not cell.diagnostics.exists()]
        if waiting:  # Missing data gets one message, not one for each run.
            _open(waiting[0])
        barrier()
        if is_main():
            stack.enter_context(locked(out))
            write_json(out / _MARK, {})
        failures = _run_all(waiting, jobs)
        barrier()
        finished = [
            Finished(cell.name, cell.setting, read_json(RunFolder(cell.folder).metrics), cell.diagnostics)
            for cell in cells
            if cell.diagnostics.exists()
        ]
        rows = write_comparison(out, finished) if finished and is_main() else []
        if failures:
            raise UserError(f"{len(failures)} of {len(cells)} runs failed, and are not in the tables. {failures[0]}")
    return rows


def _points(grid: Iterable[str], settings: list[str]) -> list[tuple[str, ...]]:
    axes = {}
    for axis in grid:
        field, equals, values = axis.partition("=")
        require(equals and values, f"--grid takes FIELD=A,B, such as data.noise_rate=0.2,0.4, not '{axis}'.")
        axes[field.strip()] = list(dict.fromkeys(value.strip() for value in values.split(",")))
    fixed = {setting.partition("=")[0].strip() for setting in settings}
    require("seed" not in fixed | axes.keys(), "Choose the seeds with --seeds and --first-seed.")
    return list(
        product(*([f"{field}={value}" for value in values] for field, values in axes.items() if field not in fixed))
    )


def _run_all(cells: list[_Cell], jobs: int) -> list[str]:
    """Returns what went wrong. One diverging baseline must not stop a week-long grid."""
    with ExitStack() as stack:
        outcomes: Iterable[str | None] = map(_run, cells)
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (jobs,))
            stack.callback(pool.shutdown, cancel_futures=True)
            outcomes = pool.map(_run, cells)
        failures = []
        for count, (cell, failure) in enumerate(zip(cells, outcomes, strict=True), 1):
            log.info(
                "Run %d of %d %s: %s", count, len(cells), "failed" if failure else "is done", failure or cell.folder
            )
            failures += [failure] if failure else []
        return failures


def _start_worker(jobs: int) -> None:
    torch.set_num_threads(max(cores() // jobs, 1))
    log.setLevel(logging.WARNING)


def _open(cell: _Cell) -> Experiment:
    recipe = cell.recipe()
    experiment = Experiment(recipe, RunFolder(cell.folder), pick_device(recipe.runtime.device))
    require(
        experiment.run_data.benchmarks or experiment.run_data.test,
        f"{cell.name} has nothing to be tested on. Add --eval.",
    )
    return experiment


def _run(cell: _Cell) -> str | None:
    try:
        experiment = _open(cell)
        with experiment.folder.claim(experiment.recipe, experiment.run_data.train), explain_dead_workers():
            metrics = experiment.run()
            if is_main():
                write_json(experiment.folder.metrics, metrics)
            write_diagnostics(experiment, cell.diagnostics, feature_map=cell.is_first_seed)
    except UserError as error:
        if world_size() > 1:
            raise  # The other ranks may be anywhere.
        return f"{cell.folder}: {error}"
    return None
