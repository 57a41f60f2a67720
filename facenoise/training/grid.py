"""A grid of runs: every recipe on every setting and seed."""

import logging
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path
from urllib.parse import quote

import torch

from facenoise.devices import cores, pick_device
from facenoise.distributed import is_main, world_size
from facenoise.errors import UserError, require
from facenoise.files import StrPath, write_json
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.loading import resolve_recipe
from facenoise.training.diagnostics import write_diagnostics
from facenoise.training.experiment import Experiment, explain_faults
from facenoise.training.former_settings import former_settings
from facenoise.training.run_folder import RunFolder


@dataclass(frozen=True)
class GridRun:
    """One run. A worker loads the recipe itself, since a recipe file may define classes."""

    name: str  # Of the recipe.
    setting: str  # Its point of the grid, such as "data.noise_rate=0.2".
    source: Recipe | StrPath
    data: StrPath | None
    benchmarks: Sequence[StrPath]
    settings: list[str]
    folder: Path
    is_first_seed: bool

    def recipe(self) -> Recipe:
        return resolve_recipe(self.source, self.data, self.benchmarks, self.settings)

    @property
    def diagnostics(self) -> Path:
        """The last file that a run writes."""
        return self.folder / "diagnostics.npz"

    def is_finished(self) -> bool:
        return self.diagnostics.exists()

    def open(self) -> Experiment:
        """Checks the recipe and its data, and writes nothing."""
        recipe = self.recipe()
        experiment = Experiment(recipe, RunFolder(self.folder), pick_device(recipe.runtime.device))
        has_test = experiment.run_data.pair_sets or experiment.run_data.test
        require(has_test, f"{self.name} has nothing to be tested on. Add --eval.")
        return experiment


def plan_grid(
    recipes: Sequence[StrPath | tuple[str, Recipe]],
    *,
    axes: Iterable[str],
    seeds: range,
    data: StrPath | None,
    benchmarks: Sequence[StrPath],
    settings: list[str],
    out: Path,
) -> list[GridRun]:
    """The runs in order. `axes` are "a.b=x,y", and `settings` fix a field for all runs, even one that is an axis."""
    sources = dict(item if isinstance(item, tuple) else (Path(item).stem, item) for item in recipes)
    require(len(sources) == len(recipes), "Two recipes have one name. Rename one of the files.")
    runs = []
    # The seed changes slowest, so that an early look has every recipe.
    for seed, point, name in product(seeds, _points(axes, settings), sources):
        folder_names = [quote(part, safe="=,+ ") for part in (name, ",".join(point), f"seed-{seed}")]
        run = GridRun(
            name=name,
            setting=", ".join(point),
            source=sources[name],
            data=data,
            benchmarks=benchmarks,
            settings=[*settings, *point, f"seed={seed}"],
            folder=out.joinpath("runs", *folder_names),
            is_first_seed=seed == seeds[0],
        )
        runs.append(run)
    return _as_begun(runs, out)


def _as_begun(runs: list[GridRun], out: Path) -> list[GridRun]:
    """If an earlier facenoise began the grid, its other runs train as the first did, or a mean would mix two kinds."""
    begun = [run for run in runs if run.folder.exists()]
    absent = {name for run in begun for name in RunFolder(run.folder).absent_fields(run.recipe())}
    if not absent:
        return runs
    kept = [former_settings(run.recipe(), absent) for run in runs]
    log.info("%s was begun by an earlier facenoise, so its runs keep %s.", out, " and ".join(sorted({*chain(*kept)})))
    return [replace(run, settings=[*run.settings, *settings]) for run, settings in zip(runs, kept, strict=True)]


def _points(axes: Iterable[str], settings: list[str]) -> list[tuple[str, ...]]:
    """Every combination of the axes' values, as settings."""
    values_of = {}
    for axis in axes:
        field, equals, values = axis.partition("=")
        require(equals and values, f"--grid takes FIELD=A,B, such as data.noise_rate=0.2,0.4, not '{axis}'.")
        values_of[field.strip()] = list(dict.fromkeys(value.strip() for value in values.split(",")))
    fixed = {setting.partition("=")[0].strip() for setting in settings}
    require("seed" not in fixed | values_of.keys(), "Choose the seeds with --seeds and --first-seed.")
    choices = [[f"{field}={value}" for value in values] for field, values in values_of.items() if field not in fixed]
    return list(product(*choices))


def train_all(runs: list[GridRun], jobs: int) -> list[str]:
    """Trains `jobs` at a time, and returns what went wrong. One diverging baseline must not stop a week-long grid."""
    with ExitStack() as stack:
        outcomes: Iterable[str | None] = map(_train, runs)
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker, (jobs,))
            stack.callback(pool.shutdown, cancel_futures=True)
            outcomes = pool.map(_train, runs)
        failures = []
        for count, (run, failure) in enumerate(zip(runs, outcomes, strict=True), 1):
            if failure:
                log.info("Run %d of %d failed: %s", count, len(runs), failure)
                failures.append(failure)
            else:
                log.info("Run %d of %d is done: %s", count, len(runs), run.folder)
        return failures


def _start_worker(jobs: int) -> None:
    torch.set_num_threads(max(cores() // jobs, 1))
    log.setLevel(logging.WARNING)


def _train(run: GridRun) -> str | None:
    """Returns why the run failed, or None."""
    try:
        with explain_faults():
            experiment = run.open()
            with experiment.folder.claim(experiment.recipe, experiment.run_data.train):
                metrics = experiment.run()
                if is_main():
                    write_json(experiment.folder.metrics, metrics)
                write_diagnostics(experiment, run.diagnostics, feature_map=run.is_first_seed)
    except UserError as error:
        if world_size() > 1:
            raise  # The other ranks may be anywhere.
        return f"{run.folder}: {error}"
    return None
