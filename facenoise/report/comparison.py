"""Writes the results of a comparison as Markdown, CSV and HTML."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
from scipy.stats import ttest_ind

from facenoise.data.formats.text import csv_line
from facenoise.files import staged
from facenoise.report import comparison_plots
from facenoise.report.comparison_plots import Curve, CurvePoint
from facenoise.report.html import figure_url, shell_command, write_page

_MEAN_OF_ALL = "mean of all"  # This is the name of the mean over several benchmarks.

_Row = dict[str, Any]
_Cells = list[list[str]]  # This is a table as text, with the header row first.


@dataclass(frozen=True)
class FinishedRun:
    """One finished run of a comparison.

    Attributes:
        name: The name of the run's recipe.
        setting: The run's point in the grid, as text. Runs with the same setting share a table.
        metrics: The content of the run's metrics.json.
        diagnostics: The .npz file with the arrays for the run's plots.
    """

    name: str
    setting: str
    metrics: dict[str, Any]
    diagnostics: Path

    def curve(self, benchmark: str) -> Curve:
        """Return the accuracy at each tested epoch. If the run lacks `benchmark`, use the mean of its benchmarks."""
        points = []
        for record in self.metrics["history"]:
            figures = record["figures"]
            accuracies = {
                name.removeprefix("accuracy/"): value for name, value in figures.items() if name.startswith("accuracy/")
            }
            if accuracies:
                accuracy = accuracies.get(benchmark, mean(accuracies.values()))
                points.append(CurvePoint(record["epoch"], accuracy, figures.get("validation")))
        return points

    def seconds(self) -> float:
        """Return the run's training time."""
        return sum(record["seconds"] for record in self.metrics["history"])

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays in `diagnostics`."""
        with np.load(self.diagnostics) as stored:
            return dict(stored)


_Recipes = dict[str, list[FinishedRun]]  # This maps each recipe's name to its runs, one for each seed.


def write_comparison(folder: Path, runs: list[FinishedRun], failures: Sequence[str] = ()) -> list[_Row]:
    """Write results.csv, results.md and results.html in `folder`. The page also lists the `failures` of other runs.

    Returns:
        The rows of results.csv: one for each setting, benchmark and recipe. Each p-value compares a recipe with the
        first recipe.
    """
    by_setting: defaultdict[str, _Recipes] = defaultdict(dict)
    for run in runs:
        by_setting[run.setting].setdefault(run.name, []).append(run)

    rows: list[_Row] = []
    sections: list[dict[str, Any]] = []
    for setting, recipes in by_setting.items():
        benchmarks = _benchmarks(recipes)
        tables = {}
        for benchmark in benchmarks:
            table_rows = _rows(recipes, setting, benchmark)
            title = f"{benchmark}, {setting}" if setting else benchmark
            tables[title] = _cells(table_rows)
            rows += table_rows
        headline = _MEAN_OF_ALL if len(benchmarks) > 1 else benchmarks[0]
        figures = _figure_urls(recipes, benchmarks[0])
        sections.append({"setting": setting, **_findings(recipes, headline), "tables": tables, "figures": figures})

    lines = [csv_line(rows[0].keys()), *(csv_line(row.values()) for row in rows)]
    _write_text(folder / "results.csv", "".join(lines))
    markdown = [_markdown(title, cells) for section in sections for title, cells in section["tables"].items()]
    _write_text(folder / "results.md", "\n".join(markdown))
    last = sections[-1]
    next_step = _next_step(folder, by_setting[last["setting"]][last["leaders"][0]["name"]][0])
    name = f"Comparison: {folder.resolve().name}"
    write_page(folder / "results.html", "comparison", name=name, sections=sections, failures=failures, **next_step)
    return rows


def _next_step(folder: Path, leader: FinishedRun) -> dict[str, str]:
    """Return the page's last command and its purpose. `leader` is the first run of the recipe that leads."""
    if not leader.metrics["verification"]:
        command = shell_command("--logdir", folder, program="tensorboard")
        return {"purpose": "see every recorded figure of every run", "next_command": command}
    run = leader.diagnostics.parent
    purpose = f"export the first seed of {leader.name}" + (f" at {leader.setting}" if leader.setting else "")
    return {"purpose": purpose, "next_command": shell_command("export", run, "--output", folder / "leader.onnx")}


def _write_text(path: Path, text: str) -> None:
    with staged(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _benchmarks(recipes: _Recipes) -> list[str]:
    """Return the benchmarks that any recipe was tested on, and the name of their mean if there are several."""
    names = list(dict.fromkeys(name for runs in recipes.values() for name in runs[0].metrics["accuracy"]))
    return [*names, _MEAN_OF_ALL] if len(names) > 1 else names


def _findings(recipes: _Recipes, benchmark: str) -> dict[str, Any]:
    """Return the facts that the page states above a setting's tables: the two leaders, the noise and the oracles."""
    data = {name: runs[0].metrics["recipe"]["data"] for name, runs in recipes.items()}
    oracles = {name: kind for name in recipes for kind in ("clean_only", "correct_labels") if data[name].get(kind)}
    # An oracle knows the true labels, so it is only a reference and cannot win.
    contenders = [name for name in recipes if name not in oracles] or list(recipes)
    last = {name: [run.curve(benchmark)[-1].accuracy for run in recipes[name]] for name in contenders}
    leaders = sorted(contenders, key=lambda name: -mean(last[name]))[:2]
    noises = {(each["noise_rate"], each["open_fraction"], bool(each.get("look_alikes"))) for each in data.values()}
    return {
        "benchmark": benchmark,
        "leaders": [{"name": name, "accuracy": mean(last[name])} for name in leaders],
        "p_value": _p_value(last[leaders[0]], last[leaders[-1]]),
        "seeds": min(len(last[name]) for name in leaders),
        "noises": sorted(noises),
        "oracles": oracles,
    }


def _figure_urls(recipes: _Recipes, benchmark: str) -> dict[str, list[str]]:
    curves = {name: [run.curve(benchmark) for run in runs] for name, runs in recipes.items()}
    arrays = {name: [run.arrays() for run in runs] for name, runs in recipes.items()}
    figures = comparison_plots.draw_all(curves, arrays)
    return {title: [figure_url(figure, "png") for figure in alike] for title, alike in figures.items()}


def _rows(recipes: _Recipes, setting: str, benchmark: str) -> list[_Row]:
    """Return a row for each recipe that was tested on `benchmark`."""
    rows: list[_Row] = []
    reference: list[float] = []
    for name, runs in recipes.items():
        if benchmark != _MEAN_OF_ALL and benchmark not in runs[0].metrics["accuracy"]:
            continue
        measures = _measures([run.curve(benchmark) for run in runs])
        row: _Row = {"setting": setting, "benchmark": benchmark, "recipe": name, "seeds": len(runs)}
        for measure, values in measures.items():
            row[measure] = mean(values) if values else None
            row[f"{measure}_std"] = stdev(values) if len(values) > 1 else None
        reference = reference or measures["last"]  # The first row is the reference for the t-tests.
        row["p_value"] = _p_value(measures["last"], reference) if rows else None
        row["minutes"] = mean(run.seconds() for run in runs) / 60
        rows.append(row)
    return rows


def _measures(curves: list[Curve]) -> dict[str, list[float]]:
    """Return each seed's accuracy at the last epoch, at the best epoch, and at the epoch that validation selects."""
    return {
        "last": [curve[-1].accuracy for curve in curves],
        "best": [max(point.accuracy for point in curve) for curve in curves],
        "selected": [_selected(curve).accuracy for curve in curves if curve[-1].validation is not None],
    }


def _selected(curve: Curve) -> CurvePoint:
    """Return the point with the best validation accuracy. The latest point wins a tie."""
    return max(reversed(curve), key=lambda point: point.validation or 0)


def _p_value(ours: list[float], theirs: list[float]) -> float | None:
    """Return the p-value of Welch's two-sided t-test, or None if it is undefined."""
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if there is one seed or no variance.
        value = float(ttest_ind(ours, theirs, equal_var=False).pvalue)
    return value if np.isfinite(value) and min(len(ours), len(theirs)) > 1 else None


def _cells(rows: list[_Row]) -> _Cells:
    """Format the rows as a table for people to read, without any empty column."""

    def mean_and_std(row: _Row, measure: str) -> str:
        return " ± ".join(f"{value:.2f}" for value in (row[measure], row[f"{measure}_std"]) if value is not None)

    columns = {
        "Recipe": [row["recipe"] for row in rows],
        "Seeds": [str(row["seeds"]) for row in rows],
        "Last": [mean_and_std(row, "last") for row in rows],
        "Best": [mean_and_std(row, "best") for row in rows],
        "Selected": [mean_and_std(row, "selected") for row in rows],
        f"p against {rows[0]['recipe']}": ["" if row["p_value"] is None else f"{row['p_value']:.2g}" for row in rows],
        "Minutes": [f"{row['minutes']:.1f}" for row in rows],
    }
    filled = [[title, *cells] for title, cells in columns.items() if any(cells)]
    return [list(line) for line in zip(*filled, strict=True)]


def _markdown(title: str, cells: _Cells) -> str:
    def escaped(value: str) -> str:
        return re.sub(r"[\\|<>*`\[\]&]", r"\\\g<0>", value)

    header, *body = (f"| {' | '.join(map(escaped, line))} |" for line in cells)
    rule = "|---" * len(cells[0]) + "|"
    return "\n".join([f"## {escaped(title)}", "", header, rule, *body]) + "\n"
