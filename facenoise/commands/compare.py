"""`facenoise compare`: trains a grid of runs, and writes tables and plots of their results."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from facenoise.devices import pick_device
from facenoise.distributed import barrier, is_main, job, world_size
from facenoise.errors import UserError, require, suggest
from facenoise.files import StrPath, is_unused, locked, read_json, write_json
from facenoise.recipe import Recipe
from facenoise.recipe.papers import TABLES
from facenoise.report.comparison import FinishedRun, write_comparison
from facenoise.training.experiment import explain_faults
from facenoise.training.grid import GridRun, plan_grid, train_all
from facenoise.training.run_folder import RunFolder

_MARK = "compare.json"  # This file marks a folder as a comparison.
_DEFAULT_SEEDS = 3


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
    """Train every recipe at every point of a grid with several seeds, and write tables and plots.

    The same call resumes a comparison that was interrupted.

    Args:
        recipes: Recipe files, shipped recipes' names, or (name, `Recipe`) pairs. The t-tests compare with the first.
        out: A new folder, or the folder of a comparison to resume.
        seeds: The number of seeds. The default is 3, or the paper's number.
        first_seed: The seed from which the seeds count up.
        grid: The recipe fields to vary, such as "data.noise_rate=0.2,0.4". With "method=arcface,triage", each method
            gets a row in the same table.
        data: The training set of every run, as for `train`.
        eval: The benchmarks of every run. A face recipe needs at least one.
        settings: Changes to every recipe, as for `train`. A field that is set here is not varied.
        paper: A paper's table, whose recipes, grid and seeds to use: "extended-t-cifar", "extended-t-faces" or
            "evidentialmix". docs/compare.md says where the recipes differ from the paper.
        jobs: The number of runs that train at the same time.

    Returns:
        The rows of results.csv. Under torchrun, ranks other than 0 get an empty list.

    Raises:
        UserError: If an argument is invalid, or if a run failed. A failure is raised at the end, once the other runs
            are in the tables.
    """
    out = Path(out)
    if paper:
        require(paper in TABLES, f"--paper '{paper}' is unknown. {suggest(paper, TABLES)}")
        table = TABLES[paper]
        recipes = recipes or table.recipes
        grid = [*table.grid, *grid]
        settings = [*table.settings, *settings]
    if seeds is None:
        seeds = TABLES[paper].seeds if paper else _DEFAULT_SEEDS
    require(recipes, "Give at least one recipe, or --paper.")
    require(min(seeds, jobs) >= 1, "--seeds and --jobs must be at least 1.")
    require(is_unused(out) or (out / _MARK).is_file(), f"{out} exists and is not a comparison. Choose another --out.")
    all_seeds = range(first_seed, first_seed + seeds)
    runs = plan_grid(recipes, axes=grid, seeds=all_seeds, data=data, benchmarks=eval, settings=[*settings], out=out)
    first_recipe, _ = runs[0].resolve()

    with job(pick_device(first_recipe.runtime.device)), explain_faults(), ExitStack() as stack:
        require(jobs == 1 or world_size() == 1, "Under torchrun the runs go one at a time. Leave out --jobs.")
        waiting = [run for run in runs if not run.is_finished()]
        if waiting:
            waiting[0].open()  # If the data is missing, this fails once, and not once for each run.
        barrier()
        if is_main():
            stack.enter_context(locked(out))
            write_json(out / _MARK, {})
        failures = train_all(waiting, jobs)
        barrier()
        rows = _write_tables(out, runs, failures) if is_main() else []
        if failures:
            raise UserError(f"{len(failures)} of {len(runs)} runs failed, and are not in the tables. {failures[0]}")
    return rows


def _write_tables(out: Path, runs: list[GridRun], failures: list[str]) -> list[dict[str, Any]]:
    finished = [
        FinishedRun(run.name, run.setting, read_json(RunFolder(run.folder).metrics), run.diagnostics)
        for run in runs
        if run.is_finished()
    ]
    return write_comparison(out, finished, failures) if finished else []
