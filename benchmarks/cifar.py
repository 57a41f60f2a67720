"""Produces the CIFAR tables of docs/results.md: the two papers' grids, on frozen features. Run it again to resume."""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from facenoise import compare, load_recipe
from facenoise.devices import cores
from facenoise.files import read_json

FIRST_SEED = 10  # Seeds 0 to 2 are for tuning.
AS_PUBLISHED = ["estimator=anchors", "top=0.03", "shrink=0", "meta=smallest", "weighted=corrected"]
# Each of these rows is a shipped recipe with further settings. Every other row is the recipe frozen_cifar10_ROW.
VARIANTS = {
    "extended_t3_as_published": ("extended_t3", [f"method.{option}" for option in AS_PUBLISHED]),
    "extended_t3_no_meta": ("extended_t3", ["method.open_rate=0"]),
    "gce_0.7": ("gce", ["method.q=0.7"]),
    "evidentialmix_no_unlabelled": ("evidentialmix", ["method.unlabelled_weight=0"]),
    "dividemix_no_unlabelled": ("dividemix", ["method.unlabelled_weight=0"]),
    "oracle": ("ce", ["data.clean_only=true"]),
}


class Table(NamedTuple):
    """A part of a paper's grid. The `leading` rows get every seed, and the `others` get one."""

    paper: str
    open_fractions: str
    leading: tuple[str, ...]
    others: tuple[str, ...] = ()


EXTENDED_T = ("extended_t3", "extended_t2", "extended_t", "extended_t3_no_meta", "extended_t3_as_published")
RIVALS = ("gce", "gce_0.7", "t_revision", "apl", "dmi", "co_teaching", "jocor")
TABLES = {
    "extended-t": Table(
        paper="extended-t-cifar",
        open_fractions="0.5",
        leading=(*EXTENDED_T, *RIVALS, "ce", "oracle"),
        others=("nlnl", "co_teaching_plus", "s2e", "forward"),
    ),
    "open-shares": Table(
        paper="extended-t-cifar", open_fractions="0.25,0.75", leading=("extended_t3", "gce", "t_revision", "ce")
    ),
    "evidentialmix": Table(
        paper="evidentialmix",
        open_fractions="1,0.5,0",
        leading=("evidentialmix", "dividemix", "ce"),
        others=("evidentialmix_no_unlabelled", "dividemix_no_unlabelled", "ilon", "rog"),
    ),
}


def run_rows(table: Table, names: tuple[str, ...], seeds: int, out: Path, **options: Any) -> list[dict[str, Any]]:
    """Train the rows `names` at each point of the table, and return the rows of the comparison's results.csv."""
    recipes = []
    for name in names:
        method, settings = VARIANTS.get(name, (name, []))
        recipes.append((name, load_recipe(f"frozen_cifar10_{method}", settings)))
    return compare(
        *recipes,
        paper=table.paper,
        grid=[f"data.open_fraction={table.open_fractions}"],
        settings=["data.outside=cifar100"],
        seeds=seeds,
        first_seed=FIRST_SEED,
        out=out,
        **options,
    )


def print_accuracies(rows: list[dict[str, Any]], measure: str) -> None:
    """Print a table of `measure`, with a line for each method and a column for each point of the grid."""
    cells = defaultdict(list)
    for row in rows:
        spread = row[f"{measure}_std"]
        cells[row["recipe"]].append(f"{row[measure]:.1f}" + ("" if spread is None else f" ± {spread:.1f}"))
    print(f"\n| {measure} | {' | '.join(dict.fromkeys(row['setting'] for row in rows))} |")
    for name, line in cells.items():
        print(f"| {name} | {' | '.join(line)} |")


def print_estimates(out: Path) -> None:
    """Print Extended T's mean meta probability in the last epoch, and the ℓ1 errors of the rows of its matrix."""
    print("\n| Method | Setting | Meta probability | Error of a listed class's row | Error of the meta row |")
    for point in sorted(out.glob("runs/extended_t*/*")):
        figures = []
        for path in point.glob("*/diagnostics.npz"):
            history = read_json(path.with_name("metrics.json"))["history"]
            errors = np.load(path)["transition_errors"]
            figures.append([history[-1]["figures"]["meta_probability"], errors[:-1].mean(), errors[-1]])
        means = " | ".join(f"{value:.3f}" for value in np.mean(figures, axis=0))
        print(f"| {point.parent.name} | {point.name} | {means} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", help="the folder with CIFAR-10 and CIFAR-100")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), help="the tables to run")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds for the leading methods")
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("--out", type=Path, default=Path("runs/cifar"))
    options = parser.parse_args()
    for name in options.only:
        table = TABLES[name]
        out = options.out / name
        shared = {"data": options.cifar, "jobs": options.jobs}
        rows = run_rows(table, table.leading, options.seeds, out, **shared)
        if table.others:
            rows += run_rows(table, table.others, 1, options.out / f"{name}-others", **shared)
        print_accuracies(rows, "last")
        print_accuracies(rows, "selected")
        if "extended_t3" in table.leading:
            print_estimates(out)


if __name__ == "__main__":
    main()
