"""Draws the plots that the papers show, for one setting of a comparison."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from facenoise.data.noise_types import NOISE_TYPES
from facenoise.report.html import COLOURS, OTHER_COLOURS
from facenoise.report.plots import draw_histograms

_PAGE_INCHES = 11
_PANELS_ACROSS = 4
_LINE_STYLES = ("-", "--", ":")  # The style changes when the colours run out.


class CurvePoint(NamedTuple):
    """A run's figures at one epoch."""

    epoch: int
    accuracy: float  # This is the test accuracy, in percent.
    validation: float | None  # This is the accuracy on the noisy validation split, if there is one.


Curve = list[CurvePoint]
Arrays = dict[str, np.ndarray]


def draw_all(curves: dict[str, list[Curve]], arrays: dict[str, list[Arrays]]) -> dict[str, Figure]:
    """Return every plot for which there is data, by its title.

    Args:
        curves: For each recipe, each seed's accuracy by epoch.
        arrays: For each recipe, each seed's diagnostics. Losses and features are drawn for the first seed only.
    """
    with_losses = {name: seeds[0] for name, seeds in arrays.items() if "losses" in seeds[0]}
    with_points = {name: seeds[0] for name, seeds in arrays.items() if "points" in seeds[0]}
    with_errors = {name: seeds for name, seeds in arrays.items() if "transition_errors" in seeds[0]}
    figures = {}
    if any(len(curve) > 1 for seeds in curves.values() for curve in seeds):  # A curve needs at least two points.
        figures["Test accuracy by epoch"] = _accuracy(curves)
    if with_losses:
        figures["Final loss of the training images, by noise type"] = _losses(with_losses)
    if with_points:
        figures["t-SNE of the features by true class, with open-set images in black"] = _features(with_points)
    if with_errors:
        figures["Error of the estimated transition matrix"] = _transition_errors(with_errors)
    return figures


def _wide(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_PAGE_INCHES, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _panels(figure: Figure, runs: dict[str, Arrays]) -> Iterator[tuple[Axes, Arrays]]:
    """Add a titled panel to `figure` for each run."""
    down = math.ceil(len(runs) / _PANELS_ACROSS)
    figure.set_size_inches(_PAGE_INCHES, 2.3 * down)
    for index, (name, arrays) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(down, _PANELS_ACROSS, index, yticks=[])
        axes.set_title(name, fontsize="medium", parse_math=False)
        yield axes, arrays


def _accuracy(curves: dict[str, list[Curve]]) -> Figure:
    """Plot each recipe's mean accuracy over the seeds, with a band of one standard deviation."""
    figure, axes = _wide("epoch", "accuracy, %")
    looks = cycle(product(_LINE_STYLES, OTHER_COLOURS))
    for (name, seeds), (style, colour) in zip(curves.items(), looks, strict=False):
        alike = [curve for curve in seeds if len(curve) == len(seeds[0])]
        points = np.array([[(point.epoch, point.accuracy) for point in curve] for curve in alike])
        epochs, mean = points.mean(0).T
        std = points[..., 1].std(0)
        axes.plot(epochs, mean, marker=".", linestyle=style, color=colour, label=name)
        axes.fill_between(epochs, mean - std, mean + std, color=colour, alpha=0.2, linewidth=0)
    axes.grid(alpha=0.25)
    legend = figure.legend(axes.lines, curves, loc="outside right center", frameon=False, fontsize="small")
    for label in legend.get_texts():
        label.set_parse_math(False)  # A user's recipe name may contain a dollar sign.
    return figure


def _losses(runs: dict[str, Arrays]) -> Figure:
    figure = Figure(layout="constrained")
    for axes, arrays in _panels(figure, runs):
        by_type = {name: arrays["losses"][arrays["kinds"] == kind] for kind, name in enumerate(NOISE_TYPES)}
        draw_histograms(axes, by_type)
    figure.axes[0].legend(frameon=False, fontsize="small")
    return figure


def _features(runs: dict[str, Arrays]) -> Figure:
    figure = Figure(layout="constrained")
    for axes, arrays in _panels(figure, runs):
        listed = arrays["classes"] >= 0
        _, colour_numbers = np.unique(arrays["classes"][listed], return_inverse=True)
        x, y = arrays["points"].T
        axes.scatter(x[listed], y[listed], s=4, c=colormaps["tab10"](colour_numbers))
        axes.scatter(x[~listed], y[~listed], s=2, c="black")
        axes.set_xticks([])
    return figure


def _transition_errors(runs: dict[str, list[Arrays]]) -> Figure:
    """Plot two bars for each recipe: the error of the listed classes' rows of T, and the error of the open-set row.

    A bar is the mean over the seeds, and its error bar is their standard deviation.
    """
    figure, axes = _wide("", "ℓ1 error of a row")
    width = 0.4
    for place, seeds in enumerate(runs.values()):
        errors = np.ma.masked_invalid([arrays["transition_errors"] for arrays in seeds])  # (seeds, rows of T)
        bars = (
            ("rows of the listed classes", errors[:, :-1], place - width / 2, OTHER_COLOURS[0]),
            ("open-set row", errors[:, -1:], place + width / 2, COLOURS["open"]),
        )
        for label, rows, x, colour in bars:
            if rows.count():
                axes.bar(x, rows.mean(), width, yerr=rows.mean(1).std(), color=colour, label=label)
    axes.set_xticks(range(len(runs)), runs, parse_math=False)
    handles, labels = axes.get_legend_handles_labels()
    one_for_each_label = dict(zip(labels, handles, strict=True))
    axes.legend(one_for_each_label.values(), one_for_each_label.keys(), frameon=False)
    return figure
