"""Draws the plots that the papers show, for one setting of a comparison."""

from itertools import cycle, product
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from facenoise.data.noise_types import NOISE_TYPES
from facenoise.report.html import COLOURS, OTHER_COLOURS
from facenoise.report.plots import draw_histograms, new_plot

_INCHES_A_RECIPE = 0.2  # A plot grows by this much for each line of its legend, or for each bar.
_LINE_STYLES = ("-", "--", ":")  # The style changes when the colours run out.


class CurvePoint(NamedTuple):
    """A run's figures at one epoch."""

    epoch: int
    accuracy: float  # This is the test accuracy, in percent.
    validation: float | None  # This is the accuracy on the noisy validation split, if there is one.


Curve = list[CurvePoint]
Arrays = dict[str, np.ndarray]


def draw_all(curves: dict[str, list[Curve]], arrays: dict[str, list[Arrays]]) -> dict[str, list[Figure]]:
    """Return every plot for which there is data, under its heading. Some headings have a plot for each recipe.

    Args:
        curves: For each recipe, each seed's accuracy by epoch.
        arrays: For each recipe, each seed's diagnostics. Losses and features are drawn for the first seed only.
    """
    with_losses = {name: seeds[0] for name, seeds in arrays.items() if "losses" in seeds[0]}
    with_points = {name: seeds[0] for name, seeds in arrays.items() if "points" in seeds[0]}
    with_errors = {name: seeds for name, seeds in arrays.items() if "transition_errors" in seeds[0]}
    figures = {}
    if any(len(curve) > 1 for seeds in curves.values() for curve in seeds):  # A curve needs at least two points.
        figures["Test accuracy by epoch"] = [_accuracy(curves)]
    if with_losses:
        figures["Final loss of the training images, by noise type"] = [_losses(*run) for run in with_losses.items()]
    if with_points:
        figures["t-SNE of the features by true class, with open-set images in black"] = [
            _features(*run) for run in with_points.items()
        ]
    if with_errors:
        figures["Error of the estimated transition matrix"] = [_transition_errors(with_errors)]
    return figures


def _accuracy(curves: dict[str, list[Curve]]) -> Figure:
    """Plot each recipe's mean accuracy over the seeds, with a band of one standard deviation."""
    figure, axes = new_plot("", "epoch", "accuracy, %")
    figure.set_figheight(figure.get_figheight() + _INCHES_A_RECIPE * len(curves))
    looks = cycle(product(_LINE_STYLES, OTHER_COLOURS))
    for (name, seeds), (style, colour) in zip(curves.items(), looks, strict=False):
        alike = [curve for curve in seeds if len(curve) == len(seeds[0])]
        points = np.array([[(point.epoch, point.accuracy) for point in curve] for curve in alike])
        epochs, mean = points.mean(0).T
        std = points[..., 1].std(0)
        axes.plot(epochs, mean, marker=".", linestyle=style, color=colour, label=name)
        axes.fill_between(epochs, mean - std, mean + std, color=colour, alpha=0.2, linewidth=0)
    legend = figure.legend(axes.lines, curves, loc="outside lower left", frameon=False, fontsize="small")
    for label in legend.get_texts():
        label.set_parse_math(False)  # A user's recipe name may contain a dollar sign.
    return figure


def _losses(name: str, arrays: Arrays) -> Figure:
    figure, axes = new_plot(name, "loss", "images")
    draw_histograms(axes, {title: arrays["losses"][arrays["kinds"] == kind] for kind, title in enumerate(NOISE_TYPES)})
    axes.legend(frameon=False, fontsize="small")
    return figure


def _features(name: str, arrays: Arrays) -> Figure:
    figure, axes = new_plot(name, "", "")
    listed = arrays["classes"] >= 0
    _, colour_numbers = np.unique(arrays["classes"][listed], return_inverse=True)
    x, y = arrays["points"].T
    axes.scatter(x[listed], y[listed], s=4, c=colormaps["tab10"](colour_numbers))
    axes.scatter(x[~listed], y[~listed], s=2, c="black")
    axes.set(xticks=[], yticks=[])
    return figure


def _transition_errors(runs: dict[str, list[Arrays]]) -> Figure:
    """Plot two bars for each recipe: the error of the listed classes' rows of T, and the error of the open-set row.

    A bar is the mean over the seeds, and its error bar is their standard deviation.
    """
    figure, axes = new_plot("", "ℓ1 error of a row", "")
    figure.set_figheight(figure.get_figheight() + _INCHES_A_RECIPE * len(runs))
    width = 0.4
    for place, seeds in enumerate(runs.values()):
        errors = np.ma.masked_invalid([arrays["transition_errors"] for arrays in seeds])  # (seeds, rows of T)
        bars = (
            ("rows of the listed classes", errors[:, :-1], place - width / 2, OTHER_COLOURS[0]),
            ("open-set row", errors[:, -1:], place + width / 2, COLOURS["open"]),
        )
        for label, rows, y, colour in bars:
            if rows.count():
                axes.barh(y, rows.mean(), width, xerr=rows.mean(1).std(), color=colour, label=label)
    axes.set_yticks(range(len(runs)), runs, parse_math=False)
    handles, labels = axes.get_legend_handles_labels()
    one_for_each_label = dict(zip(labels, handles, strict=True))
    figure.legend(one_for_each_label.values(), one_for_each_label.keys(), loc="outside lower left", frameon=False)
    return figure
