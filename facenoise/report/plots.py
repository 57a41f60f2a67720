"""Draws the plots of one run. They avoid pyplot, so they need no display and leave no global state."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from facenoise.evaluation.metrics import Verification
from facenoise.report.html import COLOURS, OTHER_COLOURS

_LINE_COLOURS = {"closed_rate": COLOURS["closed"], "open_rate": COLOURS["open"]}


def new_plot(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Return an empty plot. It is small enough that its text can be read when it is as wide as a phone."""
    figure = Figure(figsize=(4.4, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontweight="bold", fontsize="medium", pad=14, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_prop_cycle(color=OTHER_COLOURS)
    return figure, axes


def _legend(axes: Axes) -> None:
    for label in axes.legend(frameon=False, fontsize="small").get_texts():
        label.set_parse_math(False)  # A user's benchmark name may contain a dollar sign.


def roc_figure(results: Sequence[Verification]) -> Figure:
    """Plot a ROC curve for each result, zoomed to the region that the curves cover."""
    figure, axes = new_plot("ROC", "false accept rate", "true accept rate")
    for result in results:
        axes.plot(*result.roc, drawstyle="steps-post", label=f"{result.name} (AUC {result.auc:.4f})")
    curves = [result.roc for result in results]
    lowest_far = min(far[far > 0].min() for far, _ in curves)
    lowest_tar = min(tar[far <= lowest_far].max() for far, tar in curves)
    bottom = max(lowest_tar - 0.05, 0)
    top = 1 + (1 - bottom) / 50  # This margin keeps a curve at 1 visible.
    axes.set(xscale="log", xlim=(min(lowest_far, 0.1), 1), ylim=(bottom, top))
    axes.tick_params(which="minor", labelbottom=False)  # Within one decade, these labels would overlap.
    _legend(axes)
    return figure


def curve_figure(
    title: str, unit: str, history: Sequence[dict[str, Any]], lines: Mapping[str, str], levels: Mapping[str, float]
) -> Figure | None:
    """Plot recorded figures by epoch. Return None if no figure has the two points that a curve needs.

    Args:
        title: The title above the plot.
        unit: The label of the y axis.
        history: The run's records, as in metrics.json.
        lines: The name of each figure to draw, with its label in the legend.
        levels: The true values of some of the figures, by name. They are drawn as dashed lines.
    """
    figure, axes = new_plot(title, "epoch", unit)
    for name, label in lines.items():
        records = [record for record in history if name in record["figures"]]
        if len(records) < 2:
            continue
        epochs = [record["epoch"] for record in records]
        values = [record["figures"][name] for record in records]
        (line,) = axes.plot(epochs, values, marker=".", label=label, color=_LINE_COLOURS.get(name))
        if name in levels:
            axes.axhline(levels[name], color=line.get_color(), linestyle="--", linewidth=1)
    if not axes.lines:
        return None
    _mark_stages(axes, history)
    axes.set_xlim(0.5, history[-1]["epoch"] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(axes)
    return figure


def _mark_stages(axes: Axes, history: Sequence[dict[str, Any]]) -> None:
    """Draw a labelled vertical line wherever a new stage begins."""
    for before, record in pairwise(history):
        if record["stage"] != before["stage"]:
            x = record["epoch"] - 0.5
            axes.axvline(x, color="grey", linewidth=0.7)
            axes.text(x, 1, f" {record['stage']}", transform=axes.get_xaxis_transform(), color="grey", fontsize="small")


def trust_figure(groups: Mapping[str, np.ndarray], unit: str) -> Figure:
    """Plot a histogram of the scores in each group, which is a noise type or "all". No group may be empty."""
    figure, axes = new_plot("Trust in each label", unit, "images")
    draw_histograms(axes, groups)
    _legend(axes)
    return figure


def draw_histograms(axes: Axes, groups: Mapping[str, np.ndarray]) -> None:
    """Draw a histogram of each group's values over the same bins. A noise type's group has that type's colour."""
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), bins=50)
    for label, values in groups.items():
        counts, _ = np.histogram(values, edges)
        axes.stairs(counts, edges, fill=True, alpha=0.5, label=label, color=COLOURS.get(label, OTHER_COLOURS[0]))
