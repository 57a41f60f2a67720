"""Plans and trains a grid of runs: every recipe at every point of the grid, with every seed."""

import logging
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from urllib.parse import quote

import torch

from facenoise.devices import cores, pick_device
from facenoise.distributed import is_main, world_size
from facenoise.errors import UserError, require
from facenoise.files import StrPath, write_json
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.settings import parse_settings
from facenoise.training.diagnostics import write_diagnostics
from facenoise.training.experiment import Experiment, explain_faults
from facenoise.training.resolving import ChangedDefault, resolve_recipe
from facenoise.training.run_folder import RunFolder


@dataclass(frozen=True)
class GridRun:
    """One run of a grid. It holds the recipe's source, because a class from a recipe file cannot be sent to a worker.

    Attributes:
        name: The name of the run's row in the tables.
        setting: The point of the grid, such as "data.noise_rate=0.2". Runs at the same point share a table.
        source: A recipe, a recipe file, or a shipped recipe's name.
        data: The value of --data.
        benchmarks: The values of --eval.
        settings: The values of --set, followed by the point of the grid and the seed.
        folder: The run folder.
        is_first_seed: Whether the run has the grid's first seed. Only those runs draw a map of their features.
        inherited: The old defaults that the run takes from the runs that have already begun.
    """

    name: str
    setting: str
    source: Recipe | StrPath
    data: StrPath | None
    benchmarks: Sequence[StrPath]
    settings: list[str]
    folder: Path
    is_first_seed: bool
    inherited: Sequence[ChangedDefault] = ()

    def resolve(self) -> tuple[Recipe, list[ChangedDefault]]:
        """Return the result of `resolve_recipe` for this run."""
        return resolve_recipe(
            self.source,
            RunFolder(self.folder),
            data=self.data,
            benchmarks=self.benchmarks,
            settings=self.settings,
            inherited=self.inherited,
        )

    @property
    def diagnostics(self) -> Path:
        """The last file that a run writes."""
        return self.folder / "diagnostics.npz"

    def is_finished(self) -> bool:
        return self.diagnostics.exists()

    def open(self) -> Experiment:
        """Check the recipe and its data, and return the experiment. This writes nothing."""
        recipe, _ = self.resolve()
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
    """Return the runs of a grid in the order in which to train them.

    Args:
        recipes: Recipe files, shipped recipes' names, or (name, `Recipe`) pairs.
        axes: The fields to vary, each as "a.b=x,y".
        seeds: The seeds of each recipe at each point.
        data: The value of --data.
        benchmarks: The values of --eval.
        settings: The settings of every run. A field that is set here is not varied, even if it is an axis.
        out: The comparison's folder.

    Raises:
        UserError: If any run's recipe is invalid, or its folder holds a run of another recipe.
    """
    sources = dict(item if isinstance(item, tuple) else (Path(item).stem, item) for item in recipes)
    require(len(sources) == len(recipes), "Two recipes have one name. Rename one of the files.")
    runs = []
    # The seed changes slowest, so that every recipe has a result early on.
    for seed, point, name in product(seeds, _points(axes, settings), sources):
        folder_names = [quote(part, safe="=,+ ") for part in (name, ",".join(point), f"seed-{seed}")]
        # The methods of a grid are rows of one table, so that they are tested against each other.
        method = [setting for setting in point if setting.startswith("method=")]
        run = GridRun(
            name=" ".join([name, *method]),
            setting=", ".join(setting for setting in point if setting not in method),
            source=sources[name],
            data=data,
            benchmarks=benchmarks,
            settings=[*settings, *point, f"seed={seed}"],
            folder=out.joinpath("runs", *folder_names),
            is_first_seed=seed == seeds[0],
        )
        runs.append(run)
    return _with_inherited_defaults(runs, out)


def _with_inherited_defaults(runs: list[GridRun], out: Path) -> list[GridRun]:
    """Give new runs the old defaults that the begun runs keep, so that a table does not mix old and new settings.

    A new run follows the begun runs of its row. If its row has none, it follows what all begun runs have in common.
    """
    kept_by_row: dict[str, list[list[ChangedDefault]]] = {}
    for run in runs:
        _, kept = run.resolve()  # This also finds a mistake in any recipe before the first run trains.
        if RunFolder(run.folder).has_run:
            kept_by_row.setdefault(run.name, []).append(kept)
    kept_by_run = [kept for row in kept_by_row.values() for kept in row]
    if old_settings := sorted({item.setting for kept in kept_by_run for item in kept}):
        log.warning("Defaults have changed since %s began. Its runs keep %s.", out, " and ".join(old_settings))

    # Another row may have another method, whose options mean something else.
    shared = [item for item in _common_items(kept_by_run) if not item.field.startswith("method.")]
    of_row = {name: _common_items(row) for name, row in kept_by_row.items()}
    return [replace(run, inherited=of_row.get(run.name, shared)) for run in runs]


def _common_items(lists: list[list[ChangedDefault]]) -> list[ChangedDefault]:
    return [item for item in lists[0] if all(item in other for other in lists)] if lists else []


def _points(axes: Iterable[str], settings: list[str]) -> list[tuple[str, ...]]:
    """Return every combination of the axes' values, each as a tuple of settings."""
    values_of = {}
    for axis in axes:
        field, equals, values = axis.partition("=")
        require(equals and values, f"--grid takes FIELD=A,B, such as data.noise_rate=0.2,0.4, not '{axis}'.")
        values_of[field.strip()] = list(dict.fromkeys(value.strip() for value in values.split(",")))
    fixed = parse_settings(settings).keys()
    require("seed" not in fixed | values_of.keys(), "Choose the seeds with --seeds and --first-seed.")
    choices = [[f"{field}={value}" for value in values] for field, values in values_of.items() if field not in fixed]
    return list(product(*choices))


def train_all(runs: list[GridRun], jobs: int) -> list[str]:
    """Train `jobs` runs at a time, and return a message for each run that failed.

    A failure does not stop the other runs, because one diverging baseline should not end a week-long grid.
    """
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
    """Train one run. Return why it failed, or None if it finished."""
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
            raise  # The other ranks may not have failed, so the job cannot go on to the next run together.
        return f"{run.folder}: {error}"
    return None
