"""report.html: one file that opens offline."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.data.corruption.uniform import Truth
from facenoise.data.dataset import Dataset
from facenoise.data.images import BadImage, decode, encode_jpeg, size_of
from facenoise.data.noise_types import NOISE_TYPES
from facenoise.evaluation.metrics import Verification
from facenoise.plugin import NoiseEstimate
from facenoise.progress import duration
from facenoise.recipe.settings import flatten
from facenoise.report import plots
from facenoise.report.html import data_url, figure_url, write_page

_GALLERY = 36
_RATES = {"noise_rate": "All wrong labels", "closed_rate": "Closed-set", "open_rate": "Open-set"}


def write_report(
    path: Path,
    metrics: dict[str, Any],
    results: list[Verification],
    data: Dataset,
    estimate: NoiseEstimate | None,
    truth: Truth | None,
) -> None:
    history = metrics["history"]
    accuracies = {f"accuracy/{name}": name for name in metrics["accuracy"]}
    figures = {
        "Loss by epoch": plots.curve_figure("Training loss", "loss", history, {"loss": "loss"}, {}),
        "Accuracy by epoch": plots.curve_figure("Test accuracy", "accuracy, %", history, accuracies, {}),
        "Validation by epoch": plots.curve_figure(
            "Noisy validation", "share predicted", history, {"validation": "given labels"}, {}
        ),
        "ROC curves": plots.roc_figure(results) if results else None,
        "Estimated noise by epoch": plots.curve_figure(
            "Estimated noise", "share of images" + " (dashed: injected)" * bool(truth), history, _RATES,
            metrics["injected_noise"] or {},
        ),
    }  # fmt: skip
    gallery = []
    if estimate:
        trust = estimate.trust.float().cpu().numpy()
        groups = {kind: trust[truth.kinds == i] for i, kind in enumerate(NOISE_TYPES)} if truth else {"all": trust}
        figures["Trust in each label"] = plots.trust_figure({k: part for k, part in groups.items() if len(part)})
        gallery = _gallery(data, trust, truth)

    write_page(
        path,
        "run",
        name=path.resolve().parent.name,
        metrics=metrics,
        time=duration(sum(record["seconds"] for record in history)),
        rates=_RATES,
        figures={title: figure_url(figure) for title, figure in figures.items() if figure},
        gallery=gallery,
        recipe=flatten(metrics["recipe"]),
    )


def _gallery(data: Dataset, trust: np.ndarray, truth: Truth | None) -> list[dict[str, Any]]:
    """The least trusted images, each beside the most trusted image of its class."""
    cards = []
    for position in np.argsort(trust, kind="stable")[:_GALLERY]:
        label = data.labels[position]
        members = np.flatnonzero(data.labels == label)
        typical = members[trust[members].argmax()]
        with suppress(BadImage):
            suspect, reference = (
                encode_jpeg(decode(raw, size_of(raw)), 85) for raw in data.images.read(np.array([position, typical]))
            )
            cards.append(
                {
                    "suspect": data_url("image/jpeg", suspect),
                    "reference": data_url("image/jpeg", reference),
                    "name": data.images.name(position),
                    "label": data.classes[label],
                    "trust": float(trust[position]),
                    "truth": truth and NOISE_TYPES[truth.kinds[position]],
                }
            )
    return cards
