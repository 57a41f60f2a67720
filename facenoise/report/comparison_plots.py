"""The papers' plots, for one setting of a comparison."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from facenoise.data.noise_types import NOISE_TYPES

Arrays = dict[str, np.ndarray]
_ACROSS = 4
_KIND_COLOURS = ("tab:green", "tab:blue", "tab:orange")


def draw_all(curves: dict[str, list[Any]], arrays: dict[str, list[Arrays]]) -> dict[str, Figure]:
    """Both map a recipe to a list with an item for each seed."""
    figures = {"Test accuracy by epoch": _accuracy(curves)}
    if scored := {name: seeds[0] for name, seeds in arrays.items() if "losses" in seeds[0]}:
        figures["Final loss by kind of noise"] = _losses(scored)
    if mapped := {name: seeds[0] for name, seeds in arrays.items() if "points" in seeds[0]}:
        figures["t-SNE of the features by true class, with outsiders in black"] = _features(mapped)
    if estimating := {name: seeds for name, seeds in arrays.items() if "transition_errors" in seeds[0]}:
        figures["Error of the estimated T"] = _transition_errors(estimating)
    return figures


def _wide(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _panels(figure: Figure, runs: dict[str, Arrays]) -> Iterator[tuple[Axes, Arrays]]:
    down = -(-len(runs) // _ACROSS)
    figure.set_size_inches(11, 2.3 * down)
    for index, (name, arrays) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(down, _ACROSS, index, yticks=[])
        axes.set_title(name, fontsize="medium", parse_math=False)
        yield axes, arrays


def _accuracy(curves: dict[str, list[Any]]) -> Figure:
    figure, axes = _wide("epoch", "accuracy, %")
    for (name, seeds), colour in zip(curves.items(), cycle(colormaps["tab20"](np.r_[0:20:2, 1:20:2]))):
        points = np.array([[point[:2] for point in curve] for curve in seeds if len(curve) == len(seeds[0])])
        (epochs, middle), spread = points.mean(0).T, points[..., 1].std(0)
        axes.plot(epochs, middle, marker=".", color=colour, label=name)
        axes.fill_between(epochs, middle - spread, middle + spread, color=colour, alpha=0.2, linewidth=0)
    axes.grid(alpha=0.25)
    legend = figure.legend(axes.lines, curves, loc="outside right center", frameon=False, fontsize="small")
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


def _losses(runs: dict[str, Arrays]) -> Figure:
    figure = Figure(layout="constrained")
    for axes, arrays in _panels(figure, runs):
        edges = np.histogram_bin_edges(arrays["losses"], 50)
        for kind, (label, colour) in enumerate(zip(NOISE_TYPES, _KIND_COLOURS, strict=True)):
            counts = np.histogram(arrays["losses"][arrays["kinds"] == kind], edges)[0]
            axes.stairs(counts, edges, fill=True, alpha=0.5, color=colour, label=label)
    figure.axes[0].legend(frameon=False, fontsize="small")
    return figure


def _features(runs: dict[str, Arrays]) -> Figure:
    figure = Figure(layout="constrained")
    for axes, arrays in _panels(figure, runs):
        listed = arrays["classes"] >= 0
        colours = colormaps["tab10"](np.unique(arrays["classes"][listed], return_inverse=True)[1])
        x, y = arrays["points"].T
        axes.scatter(x[listed], y[listed], s=4, c=colours)
        axes.scatter(x[~listed], y[~listed], s=2, c="black")
        axes.set_xticks([])
    return figure


def _transition_errors(runs: dict[str, list[Arrays]]) -> Figure:
    figure, axes = _wide("", "ℓ1 error of a row")
    for place, seeds in enumerate(runs.values()):
        errors = np.ma.masked_invalid([arrays["transition_errors"] for arrays in seeds])
        parts = {
            "classes' rows": (errors[:, :-1], -0.2, "tab:blue"),
            "outsiders' row": (errors[:, -1:], 0.2, "tab:orange"),
        }
        for label, (part, offset, colour) in parts.items():
            if part.count():
                axes.bar(place + offset, part.mean(), 0.4, yerr=part.mean(1).std(), color=colour, label=label)
    axes.set_xticks(range(len(runs)), runs, parse_math=False)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles, frameon=False)
    return figure
