"""The tables of a comparison, as Markdown, CSV and HTML."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
from scipy.stats import ttest_ind

from facenoise.data.formats.text import csv_line
from facenoise.files import staged
from facenoise.report import comparison_plots
from facenoise.report.html import figure_url, write_page


@dataclass(frozen=True)
class Finished:
    name: str
    setting: str
    metrics: dict[str, Any]
    diagnostics: Path

    def curve(self, benchmark: str) -> list[tuple[int, float, float | None]]:
        """(epoch, test accuracy, noisy validation accuracy) wherever the run was tested."""
        points = []
        for record in self.metrics["history"]:
            tested = {
                name.partition("/")[2]: v for name, v in record["figures"].items() if name.startswith("accuracy/")
            }
            if tested:
                accuracy = tested.get(benchmark, mean(tested.values()))
                points.append((record["epoch"], accuracy, record["figures"].get("validation")))
        return points

    def arrays(self) -> dict[str, np.ndarray]:
        with np.load(self.diagnostics) as stored:
            return dict(stored)


def write_comparison(folder: Path, runs: list[Finished]) -> list[dict[str, Any]]:
    by_setting: defaultdict[str, dict[str, list[Finished]]] = defaultdict(dict)
    for run in runs:
        by_setting[run.setting].setdefault(run.name, []).append(run)
    rows: list[dict[str, Any]] = []
    sections: list[dict[str, Any]] = []
    for setting, recipes in by_setting.items():
        tested = {name: list(seeds[0].metrics["accuracy"]) for name, seeds in recipes.items()}
        benchmarks = list(dict.fromkeys(benchmark for names in tested.values() for benchmark in names))
        tables = {}
        for benchmark in benchmarks + ["mean of all"] * (len(benchmarks) > 1):
            having = {name: seeds for name, seeds in recipes.items() if benchmark in (*tested[name], "mean of all")}
            part = _rows(having, setting, benchmark)
            tables[", ".join(filter(None, (benchmark, setting)))] = _cells(part)
            rows += part
        curves = {name: [run.curve(benchmarks[0]) for run in seeds] for name, seeds in recipes.items()}
        arrays = {name: [run.arrays() for run in seeds] for name, seeds in recipes.items()}
        figures = comparison_plots.draw_all(curves, arrays)
        sections.append({"tables": tables, "figures": {title: figure_url(f, "png") for title, f in figures.items()}})

    with staged(folder / "results.csv") as scratch:
        scratch.write_text(csv_line(rows[0]) + "".join(csv_line(row.values()) for row in rows), encoding="utf-8")
    with staged(folder / "results.md") as scratch:
        parts = (_markdown(title, cells) for section in sections for title, cells in section["tables"].items())
        scratch.write_text("\n".join(parts), encoding="utf-8")
    write_page(folder / "results.html", "comparison", name=folder.resolve().name, sections=sections)
    return rows


def _rows(recipes: dict[str, list[Finished]], setting: str, benchmark: str) -> list[dict[str, Any]]:
    rows, reference = [], None
    for name, seeds in recipes.items():
        curves = [run.curve(benchmark) for run in seeds]
        measures = {
            "last": [curve[-1][1] for curve in curves],
            "best": [max(point[1] for point in curve) for curve in curves],
            "selected": [max(c[::-1], key=lambda point: point[2] or 0)[1] for c in curves if c[-1][2] is not None],
        }
        row: dict[str, Any] = {"setting": setting, "benchmark": benchmark, "recipe": name, "seeds": len(seeds)}
        for measure, values in measures.items():
            row |= {measure: mean(values) if values else None, f"{measure}_std": stdev(values) if values[1:] else None}
        row["p_value"] = reference and _p_value(measures["last"], reference)
        row["minutes"] = mean(sum(record["seconds"] for record in run.metrics["history"]) for run in seeds) / 60
        rows.append(row)
        reference = reference or measures["last"]
    return rows


def _p_value(ours: list[float], theirs: list[float]) -> float | None:
    """Welch's two-sided t-test."""
    with warnings.catch_warnings(action="ignore"):  # One seed, or no spread: there is no answer.
        value = float(ttest_ind(ours, theirs, equal_var=False).pvalue)
    return value if np.isfinite(value) and min(len(ours), len(theirs)) > 1 else None


def _cells(rows: list[dict[str, Any]]) -> list[list[str]]:
    def spread(row: dict[str, Any], measure: str) -> str:
        return " ± ".join(f"{value:.2f}" for value in (row[measure], row[f"{measure}_std"]) if value is not None)

    columns = {
        "Recipe": [row["recipe"] for row in rows],
        "Seeds": [str(row["seeds"]) for row in rows],
        **{measure.title(): [spread(row, measure) for row in rows] for measure in ("last", "best", "selected")},
        f"p against {rows[0]['recipe']}": ["" if row["p_value"] is None else f"{row['p_value']:.2g}" for row in rows],
        "Minutes": [f"{row['minutes']:.1f}" for row in rows],
    }
    return [
        list(line) for line in zip(*([title, *cells] for title, cells in columns.items() if any(cells)), strict=True)
    ]


def _markdown(title: str, cells: list[list[str]]) -> str:
    def text(value: str) -> str:
        return re.sub(r"[\\|<>*`\[\]&]", r"\\\g<0>", value)

    header, *lines = (f"| {' | '.join(map(text, line))} |\n" for line in cells)
    return f"## {text(title)}\n\n{header}{'|---' * len(cells[0])}|\n{''.join(lines)}"
