"""Writes a training run's report.html, a single file that opens offline."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from facenoise.data.corruption.uniform import Truth
from facenoise.data.dataset import Dataset
from facenoise.data.images import BadImage, decode, encode_jpeg, size_of
from facenoise.data.noise_types import CLEAN, NOISE_TYPES
from facenoise.evaluation.metrics import Verification
from facenoise.plugin import NoiseEstimate
from facenoise.progress import duration
from facenoise.recipe.settings import flatten
from facenoise.report import plots
from facenoise.report.html import beside, data_url, figure_url, shell_command, write_page
from facenoise.weights.pretrained import DEFAULT_PACK
from facenoise.weights.provenance import RUN_ONNX

_GALLERY_CARDS = 36  # This number and the JPEG quality keep the page small.
_GALLERY_QUALITY = 85
_RATES = {"noise_rate": "All wrong labels", "closed_rate": "Closed-set", "open_rate": "Open-set"}


def write_report(
    path: Path,
    metrics: dict[str, Any],
    results: list[Verification],
    data: Dataset,
    estimate: NoiseEstimate | None,
    truth: Truth | None,
    has_audit: bool = False,
) -> None:
    """Write a run's curves, results, least trusted images and recipe as one page.

    Args:
        path: The file to write. The name of its folder is in the page's title.
        metrics: The content of the run's metrics.json.
        results: The final verification on each pair set.
        data: The training set.
        estimate: The method's verdict on each label, if it estimates noise.
        truth: The true label and noise type of each training sample, if noise was injected.
        has_audit: Whether the run has, or is about to get, the folder audit/.
    """
    figures = _training_figures(metrics, results, injected=truth is not None)
    gallery = []
    trust_unit = None
    if estimate:
        trust_unit = _unit_of_trust(estimate, metrics)
        trust = estimate.trust.float().cpu().numpy()
        figures["Trust in each label"] = plots.trust_figure(_by_noise_type(trust, truth), trust_unit)
        gallery = _gallery(data, trust, truth)

    write_page(
        path,
        "run",
        name=f"Training report: {path.resolve().parent.name}",
        metrics=metrics,
        time=duration(sum(record["seconds"] for record in metrics["history"])),
        rates=_RATES,
        verification=_verification_table(metrics["verification"]),
        commands=_next_commands(path.parent, metrics, has_audit=has_audit),
        figures={title: figure_url(figure) for title, figure in figures.items() if figure},
        gallery=gallery,
        trust_unit=trust_unit,
        has_model=(path.parent / RUN_ONNX).exists(),
        has_audit=has_audit,
        recipe=flatten(metrics["recipe"]),
    )


def _verification_table(results: list[dict[str, Any]]) -> list[list[str]]:
    """Return a header, and a row of text for each benchmark."""
    fars = list(dict.fromkeys(far for result in results for far in result["tar_at_far"]))
    header = ["Benchmark", "Pairs", "Ten-fold accuracy, %", "Balanced accuracy, %", "AUC"]
    rows = [header + [f"TAR at FAR {far}, %" for far in fars]]
    for result in results:
        unsupported = result.get("unsupported_fars", ())
        tars = {far: f"{tar:.2f}{'*' if far in unsupported else ''}" for far, tar in result["tar_at_far"].items()}
        formats = ("{name}", "{pairs:,}", "{accuracy:.2f} ± {std:.2f}", "{balanced_accuracy:.2f}", "{auc:.4f}")
        rows.append([cell.format(**result) for cell in formats] + [tars.get(far, "") for far in fars])
    return rows


def _next_commands(run: Path, metrics: dict[str, Any], *, has_audit: bool) -> dict[str, str]:
    """Return the commands that are worth running after this run, by their purpose. The most useful comes last."""
    recipe = metrics["recipe"]
    commands = {"see every recorded figure": shell_command("--logdir", run, program="tensorboard")}
    if not (run / RUN_ONNX).exists():
        return commands
    if recipe["data"]["path"] and not metrics["injected_noise"]:
        data = Path(recipe["data"]["path"])
        if has_audit:
            commands = {"check the labels that seem wrong": shell_command("review", run / "audit")}
        else:
            commands = {"find the wrong labels": shell_command("audit", data, "--out", beside(data, "audit"))}
    if benchmarks := [Path(benchmark) for benchmark in recipe["eval"]]:
        if (metrics.get("outcome") or {}).get("use_it"):
            commands["compare it with a strong pretrained model"] = shell_command("verify", DEFAULT_PACK, *benchmarks)
        else:
            worst = ("--worst", run / "worst.html")
            commands["see the pairs that this model gets most wrong"] = shell_command(
                "verify", run, *benchmarks, *worst
            )
    return commands


def _unit_of_trust(estimate: NoiseEstimate, metrics: dict[str, Any]) -> str:
    if estimate.kinds is not None and estimate.trust.equal(estimate.kinds[:, CLEAN]):
        return "P(clean)"
    return "cosine" if metrics["recipe"]["method"]["class"] == "ExtendedT" else "trust"


def _training_figures(
    metrics: dict[str, Any], results: list[Verification], *, injected: bool
) -> dict[str, Figure | None]:
    """Return the run's plots by title. A plot is None if the run has no data for it."""
    history = metrics["history"]
    accuracies = {f"accuracy/{name}": name for name in metrics["accuracy"]}
    fit = {"label_auc": "training images"}
    validation = {"validation": "held-out images"}
    spread = {"directions": "training images"}
    noise_unit = "share of images (dashed: injected)" if injected else "share of images"
    injected_rates = metrics["injected_noise"] or {}
    return {
        "Fit by epoch": plots.curve_figure("Fit to the given labels", "fit (0.5 is guessing)", history, fit, {}),
        "Loss by epoch": plots.curve_figure("Training loss", "loss", history, {"loss": "loss"}, {}),
        "Accuracy by epoch": plots.curve_figure("Test accuracy", "accuracy, %", history, accuracies, {}),
        "Validation by epoch": plots.curve_figure("Validation on noisy labels", "accuracy", history, validation, {}),
        "Directions by epoch": plots.curve_figure("Directions that the embeddings use", "count", history, spread, {}),
        "ROC curves": plots.roc_figure(results) if results else None,
        "Estimated noise by epoch": plots.curve_figure("Estimated noise", noise_unit, history, _RATES, injected_rates),
    }


def _by_noise_type(trust: np.ndarray, truth: Truth | None) -> dict[str, np.ndarray]:
    """Return the values of `trust` grouped by true noise type, or as one group if the truth is unknown."""
    if not truth:
        return {"all": trust}
    groups = {name: trust[truth.noise_types == noise_type] for noise_type, name in enumerate(NOISE_TYPES)}
    return {name: group for name, group in groups.items() if len(group)}


def _gallery(data: Dataset, trust: np.ndarray, truth: Truth | None) -> list[dict[str, Any]]:
    """Return a card for each of the least trusted images, with the most trusted image of its class."""
    cards = []
    for position in np.argsort(trust, kind="stable")[:_GALLERY_CARDS]:
        label = data.labels[position]
        members = np.flatnonzero(data.labels == label)
        most_trusted = members[trust[members].argmax()]
        suspect, reference = data.images.read(np.array([position, most_trusted]))
        with suppress(BadImage):
            card = {
                "suspect": _image_url(suspect),
                "reference": _image_url(reference),
                "name": data.images.source_name(position),
                "label": data.classes[label],
                "trust": float(trust[position]),
                "truth": NOISE_TYPES[truth.noise_types[position]] if truth else None,
            }
            cards.append(card)
    return cards


def _image_url(encoded: bytes) -> str:
    pixels = decode(encoded, size_of(encoded))
    return data_url("image/jpeg", encode_jpeg(pixels, _GALLERY_QUALITY))
