"""Measures how well the audit sorts real faces into people when their labels are hidden."""

import argparse
from pathlib import Path

import numpy as np
from audit_accuracy import load
from sklearn.metrics.cluster import contingency_matrix

from facenoise import audit_embeddings
from facenoise.data.dataset import NO_LABEL
from facenoise.data.noise_types import CLOSED


def bcubed(people: np.ndarray, groups: np.ndarray) -> str:
    """Return the BCubed F-score, precision and recall of the (N,) `groups`, given each face's true person."""
    table = contingency_matrix(people, groups, sparse=True)
    squares = table.multiply(table)
    precision, recall = (np.sum(squares.sum(axis) / table.sum(axis)) / len(people) for axis in (0, 1))
    return (
        f"BCubed F {2 * precision * recall / (precision + recall):.3f} (precision {precision:.3f}, recall {recall:.3f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path, nargs="+", help=".npz files whose paths have a folder for each person")
    for path in parser.parse_args().embeddings:
        data, rows, _ = load(path)
        audit = audit_embeddings(rows)
        found = f"{len(audit.found_in):,} identities for {len(data.classes):,} people"
        print(f"{path.stem}, no labels: {bcubed(data.labels, audit.nearest_other)}, {found}", flush=True)

        # Half of the people lose all their labels, and the others lose a fifth.
        rng = np.random.default_rng(10)
        is_loose = (rng.random(len(data.classes)) < 0.5)[data.labels] | (rng.random(len(data)) < 0.2)
        names = data.classes[data.labels]
        audit = audit_embeddings(rows, np.where(is_loose, NO_LABEL, names))
        joined = is_loose & (audit.noise_types == CLOSED) & (audit.nearest_other < audit.listed)
        has_folder = is_loose & np.isin(data.labels, data.labels[~is_loose])
        is_right = joined & (audit.suggested_label == names)
        print(
            f"{path.stem}, some labels: {is_right.sum() / has_folder.sum():.1%} of listed people's loose faces join "
            f"them, {is_right.sum() / joined.sum():.1%} of the joins are right, and "
            f"{np.mean(audit.noise_types[is_loose] != CLOSED):.1%} of the loose faces are left in doubt",
            flush=True,
        )


if __name__ == "__main__":
    main()
