"""`facenoise train`: turns a recipe into a finished run folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from facenoise.errors import require
from facenoise.files import StrPath
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.training.finishing import run_to_the_end
from facenoise.training.resolving import resolve_recipe
from facenoise.training.run_folder import RunFolder


def train(
    recipe: Recipe | StrPath,
    *,
    data: StrPath | None = None,
    eval: Sequence[StrPath] = (),
    out: StrPath | None = None,
    settings: Iterable[str] = (),
    extend: StrPath | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train, verify, export and report, or resume the run that is in `out`.

    A method that handles noise also leaves an audit of the labels. Under torchrun, every process calls this.

    Args:
        recipe: A `Recipe`, a Python file that defines `recipe`, or a shipped recipe's name, such as "demo".
        data: Aligned 112×112 crops: a RecordIO folder or file, a folder of class folders, or a list file.
        eval: The benchmarks to verify on after each epoch. The default is the .bin files beside the records.
        out: The run folder. The default is runs/RECIPE.
        settings: Changes to the recipe's fields, such as "schedule.epochs=4" or "method=triage".
        extend: An earlier run to start from. The new run takes its backbone, and its class centres for the people
            who are still in the data. This sets `model.init` and `head.init`.
        dry_run: Whether to check everything without training or writing.

    Returns:
        The content of metrics.json: `accuracy`, `verification`, `estimated_noise`, each epoch's `history`, and more.
        With `dry_run`, only the resolved `recipe`, the `data` and the `stages`.

    Raises:
        UserError: If the recipe, the data or a benchmark is invalid, `out` holds another run, memory runs out, or
            the loss stops being finite. Earlier checkpoints stay intact.
    """
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    folder = RunFolder(Path(out or Path("runs", name)))
    if extend:
        require(
            folder.path.resolve() != Path(extend).resolve(),
            "--out must differ from --extend, because the original run is never modified.",
        )
        settings = [*settings, f"model.init={extend}", f"head.init={extend}"]
    recipe, kept = resolve_recipe(recipe, folder, data=data, benchmarks=eval, settings=settings)
    if kept:
        old_settings = " and ".join(item.setting for item in kept)
        log.warning("Defaults have changed since %s began. The run keeps %s.", folder.path, old_settings)
    return run_to_the_end(recipe, folder, dry_run=dry_run)
