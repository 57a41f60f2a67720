"""The audit's accuracy on real embeddings with injected noise, beside cleanlab's (pip install cleanlab)."""

import argparse
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import KFold

from facenoise import audit_embeddings
from facenoise.data.corruption.uniform import Truth, inject_noise
from facenoise.data.corruption.web import inject_web_noise
from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import MemoryImages
from facenoise.data.noise_types import CLEAN, CLOSED

NOISE_RATE = 0.4
OPEN_FRACTION = 0.5
MIN_PHOTOS = 5  # LFW's people with fewer are the unlisted ones.


def load(path: Path) -> tuple[Dataset, np.ndarray, np.ndarray]:
    """A set whose "images" are row numbers; the rows; and their paths."""
    with np.load(path) as stored:
        paths = stored["paths"]
        rows = stored["embeddings"].astype(np.float32)
    people = np.array([name.replace("/frontal", "").replace("/profile", "").split("/")[-2] for name in paths])
    images = MemoryImages([b"%d" % row for row in range(len(paths))])
    return Dataset(images, *remap(people)), rows / np.linalg.norm(rows, axis=1, keepdims=True), paths


def row_numbers(data: Dataset) -> np.ndarray:
    """The row that each of the set's "images" stands for."""
    return np.array([int(row) for row in data.images.read(np.arange(len(data)))])


def corrupt(data: Dataset, rows: np.ndarray, listed: np.ndarray, noise: str, seed: int) -> tuple[Dataset, Truth]:
    """The `listed` people's images, with "uniform" or "web" noise, or "none". The others are the open-set images."""
    is_listed = listed[data.labels]
    inside = data.select(np.flatnonzero(is_listed)).without_empty_classes()
    outside = data.select(np.flatnonzero(~is_listed))
    rate = 0.0 if noise == "none" else NOISE_RATE
    if noise == "web":
        own = rows[row_numbers(inside)]
        return inject_web_noise(inside, outside, own, noise_rate=rate, open_fraction=OPEN_FRACTION, seed=seed)
    return inject_noise(inside, outside.images, noise_rate=rate, open_fraction=OPEN_FRACTION, seed=seed)


def measure(rows: np.ndarray, labels: np.ndarray, truth: Truth) -> dict[str, float]:
    """Audits the set, and compares the result with the `truth`."""
    audit = audit_embeddings(rows, labels)
    flagged = audit.noise_types != CLEAN
    wrong = truth.noise_types != CLEAN
    figures = {"flagged": np.mean(flagged), "three-way": np.mean(audit.noise_types == truth.noise_types)}
    person = np.arange(labels.max() + 1) if truth.person is None else truth.person
    if wrong.any():
        found_closed = (audit.noise_types == CLOSED) & (truth.noise_types == CLOSED)
        figures["F1"] = f1_score(wrong, flagged)
        figures["AUC"] = roc_auc_score(wrong, -audit.probabilities[:, CLEAN])
        figures["suggestion"] = np.mean(person[audit.suggested_label[found_closed]] == truth.labels[found_closed])
    if truth.person is not None:
        claimed = audit.same_as >= 0
        right = np.sum(person[audit.classes[claimed]] == person[audit.classes[audit.same_as[claimed]]])
        figures["split recall"] = right / np.sum(person != np.arange(len(person)))
        figures["split precision"] = right / max(claimed.sum(), 1)
    return {name: float(value) for name, value in figures.items()}


def measure_cleanlab(rows: np.ndarray, labels: np.ndarray, truth: Truth) -> dict[str, float]:
    """Its default flags, from a cross-validated logistic regression, as its tutorials have it."""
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


def lfw_cases(path: Path, noise: str, seeds: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray, Truth]]:
    """For each seed: the embeddings, their noisy labels, and the truth."""
    data, rows, _ = load(path)
    if noise == "none":  # Then every seed gives the same set.
        seeds = seeds[:1]
    for seed in seeds:
        noisy, truth = corrupt(data, rows, data.class_sizes() >= MIN_PHOTOS, noise, seed)
        yield rows[row_numbers(noisy)], noisy.labels, truth


def cfp_false_alarms(path: Path, noise: str, seed: int) -> dict[str, float]:
    """The share of right labels that are flagged, by pose. 400 of the 500 people are listed."""
    data, rows, paths = load(path)
    noisy, truth = corrupt(data, rows, np.arange(len(data.classes)) % 5 > 0, noise, seed)
    numbers = row_numbers(noisy)
    flagged = audit_embeddings(rows[numbers], noisy.labels).noise_types != CLEAN
    poses = {pose: np.strings.find(paths[numbers], pose) >= 0 for pose in ("profile", "frontal")}
    return {pose: float(flagged[(truth.noise_types == CLEAN) & shown].mean()) for pose, shown in poses.items()}


def show(title: str, cases: list[dict[str, float]]) -> None:
    """Prints the mean of each figure."""
    means = {name: np.mean([case[name] for case in cases]) for name in cases[0]}
    print(f"{title}:", ", ".join(f"{name} {mean:.4f}" for name, mean in means.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="an .npz of LFW's paths and embeddings")
    parser.add_argument("cfp", type=Path, help="the same of CFP")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10, 20)), help="tune on 0 to 9 only")
    options = parser.parse_args()
    for noise in ("uniform", "web", "none"):
        cases = list(lfw_cases(options.lfw, noise, options.seeds))
        show(f"LFW, {noise}", [measure(*case) for case in cases])
        if find_spec("cleanlab"):
            show(f"LFW, {noise}, cleanlab", [measure_cleanlab(*case) for case in cases])
    for noise, seeds in (("uniform", options.seeds), ("none", [0])):
        show(f"CFP, {noise}, right labels flagged", [cfp_false_alarms(options.cfp, noise, seed) for seed in seeds])


if __name__ == "__main__":
    main()
