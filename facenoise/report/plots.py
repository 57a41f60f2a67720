"""Figures. They use no pyplot, so they need no display and leave no global state."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from facenoise.evaluation.metrics import Verification


def _axes(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontweight="bold", pad=14)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _legend(axes: Axes) -> None:
    for label in axes.legend(frameon=False, fontsize="small").get_texts():
        label.set_parse_math(False)  # Benchmarks are named by users.


def roc_figure(results: Sequence[Verification]) -> Figure:
    figure, axes = _axes("ROC", "false accept rate", "true accept rate")
    for result in results:
        axes.plot(*result.roc, drawstyle="steps-post", label=f"{result.name} (AUC {result.auc:.4f})")
    lowest = min(far[far > 0].min() for far, _ in (result.roc for result in results))
    floor = max(min(tar[far <= lowest].max() for far, tar in (result.roc for result in results)) - 0.05, 0)
    axes.set(xscale="log", xlim=(min(lowest, 0.1), 1), ylim=(floor, 1 + (1 - floor) / 50))
    _legend(axes)
    return figure


def curve_figure(
    title: str, unit: str, history: Sequence[dict[str, Any]], lines: Mapping[str, str], levels: Mapping[str, float]
) -> Figure | None:
    """`lines` maps a logged figure to its label. `levels` holds the true value of some, drawn dashed."""
    figure, axes = _axes(title, "epoch", unit)
    for name, label in lines.items():
        if points := [(record["epoch"], record["figures"][name]) for record in history if name in record["figures"]]:
            (line,) = axes.plot(*zip(*points, strict=True), marker=".", label=label)
            if name in levels:
                axes.axhline(levels[name], color=line.get_color(), linestyle="--", linewidth=1)
    if not axes.lines:
        return None
    stages = [(stage, next(records)["epoch"]) for stage, records in groupby(history, lambda record: record["stage"])]
    for stage, epoch in stages[1:]:
        axes.axvline(epoch - 0.5, color="grey", linewidth=0.7)
        axes.text(epoch - 0.5, 1, f" {stage}", transform=axes.get_xaxis_transform(), color="grey", fontsize="small")
    axes.set_xlim(0.5, history[-1]["epoch"] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes)
    return figure


def trust_figure(groups: Mapping[str, np.ndarray]) -> Figure:
    figure, axes = _axes("Trust in each label", "cosine to the rest of its class", "images")
    edges = np.linspace(min(part.min() for part in groups.values()) - 1e-3, 1, 50)
    for label, part in groups.items():
        axes.stairs(np.histogram(part, edges)[0], edges, fill=True, alpha=0.5, label=label)
    _legend(axes)
    return figure
