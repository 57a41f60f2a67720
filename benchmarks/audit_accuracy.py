"""Measures the audit's accuracy on real embeddings with injected noise, for strong and weak embedders.

If cleanlab is installed, it is measured too.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score
from sklearn.model_selection import KFold

from facenoise import audit_embeddings
from facenoise.data.corruption.uniform import Truth, inject_noise
from facenoise.data.corruption.web import inject_web_noise
from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import TEXT, FileImages, MemoryImages, Selection
from facenoise.data.noise_types import CLEAN, CLOSED, OPEN
from facenoise.devices import pick_device
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.opening import open_embedder
from facenoise.noise import candidates, estimate, search

NOISE_RATE = 0.4
OPEN_FRACTION = 0.5
MIN_PHOTOS = 5  # LFW's people with fewer photos serve as strangers.
# The length of the Gaussian noise that is added to unit vectors. The celebs' vectors have four times the dimensions.
BLURS = {"LFW": (1, 2, 3.5), "Celebs": (3.5, 7)}
CALIBRATION_BINS = 10


class FaceSet(NamedTuple):
    data: Dataset  # The data set's "images" are row numbers.
    rows: np.ndarray  # A strong model's embeddings, which also decide who looks like whom.
    paths: np.ndarray
    listed: np.ndarray  # Whether each person is listed. The others supply the open-set images.


def load(path: Path) -> tuple[Dataset, np.ndarray, np.ndarray]:
    """Return a data set whose "images" are row numbers, the unit embeddings, and their paths."""
    with np.load(path) as stored:
        paths = stored["paths"]
        rows = stored["embeddings"].astype(np.float32)
    people = np.array([name.replace("/frontal", "").replace("/profile", "").split("/")[-2] for name in paths])
    images = MemoryImages([b"%d" % row for row in range(len(paths))])
    return Dataset(images, *remap(people)), unit(rows), paths


def row_numbers(data: Dataset) -> np.ndarray:
    """Return the row that each of the set's "images" stands for."""
    return np.array([int(row) for row in data.images.read(np.arange(len(data)))])


def corrupt(data: Dataset, rows: np.ndarray, listed: np.ndarray, noise: str, seed: int) -> tuple[Dataset, Truth]:
    """Return the `listed` people's images with the `noise` "uniform", "web" or "none". The others are the strangers."""
    is_listed = listed[data.labels]
    inside = data.select(np.flatnonzero(is_listed)).without_empty_classes()
    outside = data.select(np.flatnonzero(~is_listed))
    rate = 0.0 if noise == "none" else NOISE_RATE
    if noise == "web":
        own = rows[row_numbers(inside)]
        return inject_web_noise(inside, outside, own, noise_rate=rate, open_fraction=OPEN_FRACTION, seed=seed)
    return inject_noise(inside, outside.images, noise_rate=rate, open_fraction=OPEN_FRACTION, seed=seed)


def plain_scores(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's cosine to the mean of the rest of its class, with no model of the noise."""
    centred = unit(unit(rows) - unit(rows).mean(0))
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, centred)
    return np.sum(centred * unit(sums[labels] - centred), axis=1)


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9)


def best_f1(wrong: np.ndarray, scores: np.ndarray) -> float:
    """Return the F1 score at the best threshold on `scores`, chosen with the true labels."""
    precision, recall, _ = precision_recall_curve(wrong, -scores)
    return np.max(2 * precision * recall / (precision + recall).clip(min=1e-9))


def calibration_error(wrong: np.ndarray, p_wrong: np.ndarray) -> float:
    bins = (p_wrong * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)
    return np.abs(np.bincount(bins, p_wrong - wrong)).sum() / len(wrong)


def measure(rows: np.ndarray, labels: np.ndarray, truth: Truth) -> dict[str, float]:
    """Audit the set, and compare the result with the `truth`."""
    audit = audit_embeddings(rows, labels)
    flagged = audit.noise_types != CLEAN
    wrong = truth.noise_types != CLEAN
    p_clean = audit.probabilities[:, CLEAN]
    figures = {
        "flagged": np.mean(flagged),
        "calibration error": calibration_error(wrong, 1 - p_clean),
        "overlap": audit.overlap,
        "reliable": audit.reliable,
        "contested": audit.contested.sum(),
    }
    person = np.arange(labels.max() + 1) if truth.person is None else truth.person
    claimed = audit.same_as >= 0
    right = np.sum(person[audit.classes[claimed]] == person[audit.classes[audit.same_as[claimed]]])
    figures["false merges"] = claimed.sum() - right
    if wrong.any():
        is_closed = audit.noise_types == CLOSED
        kept_apart = is_closed & (audit.nearest_other >= audit.listed)
        moved = is_closed & ~kept_apart
        is_flipped = truth.noise_types == CLOSED
        put_right = moved & is_flipped & (person[np.where(moved, audit.suggested_label, labels)] == truth.labels)
        figures["F1"] = f1_score(wrong, flagged)
        figures["best F1"] = max(best_f1(wrong, plain_scores(rows, labels)), best_f1(wrong, audit.own_scores))
        figures["AUC"] = roc_auc_score(wrong, -p_clean)
        figures["wrong believed"] = np.mean(p_clean[wrong] > 0.5)
        figures["strangers moved"] = np.mean(moved[truth.noise_types == OPEN])
        figures["strangers kept apart"] = np.mean(kept_apart[truth.noise_types == OPEN])
        figures["listed faces kept apart"] = np.mean(kept_apart[truth.noise_types != OPEN])
        figures["flips put right"] = put_right.sum() / is_flipped.sum()
    if truth.person is not None:
        figures["split recall"] = right / np.sum(person != np.arange(len(person)))
    return {name: float(value) for name, value in figures.items()}


def measure_cleanlab(rows: np.ndarray, labels: np.ndarray, truth: Truth) -> dict[str, float]:
    """Measure cleanlab's default flags, from a cross-validated logistic regression as in its tutorials."""
    from cleanlab.filter import find_label_issues

    labels, _ = remap(labels)
    wrong = truth.noise_types != CLEAN
    probabilities = np.zeros((len(labels), labels.max() + 1))
    for fitted, held_out in KFold(5, shuffle=True, random_state=0).split(rows):
        model = LogisticRegression(C=30).fit(rows[fitted], labels[fitted])
        probabilities[np.ix_(held_out, model.classes_)] = model.predict_proba(rows[held_out])
    flagged = find_label_issues(labels, probabilities, n_jobs=1)
    figures = {"flagged": flagged.mean()}
    if wrong.any():
        figures["F1"] = f1_score(wrong, flagged)
        figures["AUC"] = roc_auc_score(wrong, -probabilities[np.arange(len(labels)), labels])
    return figures


def open_lfw(path: Path) -> FaceSet:
    data, rows, paths = load(path)
    return FaceSet(data, rows, paths, data.class_sizes() >= MIN_PHOTOS)


def open_celebs(path: Path, folder: Path) -> FaceSet:
    """Open the celebrity set. The people in `folder`'s train.txt are listed, unlike the people in strangers.txt."""
    data, rows, paths = load(path)

    def is_in(name: str) -> np.ndarray:
        lines = (folder / name).read_text(encoding="utf-8").splitlines()
        return np.isin(paths, [line.split()[0].removeprefix("images/") for line in lines])

    listed = np.isin(np.arange(len(data.classes)), data.labels[is_in("train.txt")])
    return FaceSet(data.select(np.flatnonzero(is_in("train.txt") | is_in("strangers.txt"))), rows, paths, listed)


def cases(
    faces: FaceSet, noise: str, seeds: list[int], rows: np.ndarray | None = None, blur: float = 0
) -> Iterator[tuple[np.ndarray, np.ndarray, Truth]]:
    """Yield the embeddings, their noisy labels and the truth for each seed. `rows` may replace the set's embeddings."""
    if noise == "none":  # Then every seed gives the same set.
        seeds = seeds[:1]
    for seed in seeds:
        noisy, truth = corrupt(faces.data, faces.rows, faces.listed, noise, seed)
        chosen = (faces.rows if rows is None else rows)[row_numbers(noisy)]
        blurring = np.random.default_rng(seed).standard_normal(chosen.shape, np.float32) / chosen.shape[1] ** 0.5
        yield chosen + blur * blurring, noisy.labels, truth


def class_size_false_alarms(faces: FaceSet, seed: int) -> dict[str, float]:
    """Return the share of right labels that are flagged under uniform noise, by the size of their class."""
    rows, labels, truth = next(cases(faces, "uniform", [seed]))
    flagged = audit_embeddings(rows, labels).noise_types != CLEAN
    is_right = truth.noise_types == CLEAN
    sizes = np.bincount(labels)[labels]
    bands = {"under 10": sizes < 10, "10 to 99": (sizes >= 10) & (sizes < 100), "100 or more": sizes >= 100}
    return {name: float(flagged[is_right & band].mean()) for name, band in bands.items()}


def cfp_false_alarms(path: Path, noise: str, seed: int) -> dict[str, float]:
    """Return the share of right labels that are flagged, by pose. 400 of the 500 people are listed."""
    data, rows, paths = load(path)
    noisy, truth = corrupt(data, rows, np.arange(len(data.classes)) % 5 > 0, noise, seed)
    numbers = row_numbers(noisy)
    flagged = audit_embeddings(rows[numbers], noisy.labels).noise_types != CLEAN
    poses = {pose: np.strings.find(paths[numbers], pose) >= 0 for pose in ("profile", "frontal")}
    return {pose: float(flagged[(truth.noise_types == CLEAN) & shown].mean()) for pose, shown in poses.items()}


def show(title: str, results: list[dict[str, float]]) -> None:
    """Print the mean of each figure."""
    means = {name: np.mean([case[name] for case in results]) for name in results[0]}
    print(f"{title}:", ", ".join(f"{name} {mean:.4f}" for name, mean in means.items()), flush=True)


def measure_set(name: str, faces: FaceSet, weaker: dict[str, np.ndarray], seeds: list[int]) -> None:
    """Print the figures for the set's embeddings, for blurred copies of them, and for each `weaker` model's."""
    for noise in ("uniform", "web", "none"):
        strong = list(cases(faces, noise, seeds))
        show(f"{name}, {noise}", [measure(*case) for case in strong])
        if find_spec("cleanlab"):
            show(f"{name}, {noise}, cleanlab", [measure_cleanlab(*case) for case in strong])
        for blur in BLURS[name]:
            show(f"{name}, {noise}, blur {blur}", [measure(*case) for case in cases(faces, noise, seeds, blur=blur)])
        for model, rows in weaker.items():
            show(f"{name}, {noise}, {model}", [measure(*case) for case in cases(faces, noise, seeds, rows)])


def embed_with(models: list[Path], images: Path, faces: FaceSet) -> dict[str, np.ndarray]:
    device = pick_device()
    files = FileImages(images, faces.paths.astype(TEXT))
    labelled = replace(faces.data, images=Selection([files], row_numbers(faces.data)))
    embeddings = {}
    for model in models:
        embedder = open_embedder(model, device, lambda: labelled)
        embeddings[model.name] = torch.cat(list(embed_batches(embedder, files, device))).half().float().cpu().numpy()
    return embeddings


def take_shortcuts() -> None:
    """Make these small sets use a large set's approximate search, and fit the mixture on a sample of the images."""
    candidates._EXHAUSTIVE_UP_TO["cpu"] = 0
    search._CODED_FROM = 1 << 7
    estimate._FITTED_ON = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="an .npz of LFW's paths and embeddings")
    parser.add_argument("cfp", type=Path, help="an .npz of CFP's paths and embeddings")
    parser.add_argument("--celebs", type=Path, nargs=2, metavar=("NPZ", "FOLDER"), help="a set with 80 images a person")
    parser.add_argument("--lfw-images", type=Path, default=Path("lfw-112/images"), help="LFW's crops")
    parser.add_argument("--weak-on-lfw", type=Path, nargs="+", default=[], help="models that never saw LFW")
    parser.add_argument("--weak-on-celebs", type=Path, nargs="+", default=[], help="models that never saw the celebs")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10, 20)), help="tune on 0 to 9 only")
    parser.add_argument("--celebs-seeds", type=int, default=3, help="the number of seeds for the celebs")
    parser.add_argument("--shortcuts", action="store_true", help="search as in a large set")
    options = parser.parse_args()
    if options.shortcuts:
        take_shortcuts()

    lfw = open_lfw(options.lfw)
    measure_set("LFW", lfw, embed_with(options.weak_on_lfw, options.lfw_images, lfw), options.seeds)
    show("LFW, right labels flagged, by class size", [class_size_false_alarms(lfw, seed) for seed in options.seeds])
    for noise, seeds in (("uniform", options.seeds), ("none", [0])):
        show(f"CFP, {noise}, right labels flagged", [cfp_false_alarms(options.cfp, noise, seed) for seed in seeds])
    if options.celebs:
        celebs = open_celebs(*options.celebs)
        weaker = embed_with(options.weak_on_celebs, options.celebs[1] / "images", celebs)
        measure_set("Celebs", celebs, weaker, options.seeds[: options.celebs_seeds])


if __name__ == "__main__":
    main()
