"""Whether the audit keeps a folder's owner when somebody else has more photos in it, on real embeddings.

Each trial has 40 clean folders of 20 photos, and one more folder that the owner shares with an intruder.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from audit_accuracy import open_celebs, row_numbers, unit

from facenoise import audit_embeddings
from facenoise.data.noise_types import OPEN

CLEAN_FOLDERS = 40
PHOTOS = 20
LEAST_PHOTOS = 70  # A person needs this many photos to take part.
FRAME_COSINES = {"video 0.8": 0.8, "video 0.9": 0.9}
# The intruder, and the numbers of the owner's and the intruder's photos.
CASES = [
    *(("listed", own, intruding) for own, intruding in ((10, 30), (10, 12), (5, 20), (3, 30), (20, 45))),
    *(("unlisted", own, intruding) for own, intruding in ((9, 10), (10, 30), (5, 10))),
    *((video, 8, 30) for video in FRAME_COSINES),
]


def trial(people: list[np.ndarray], intruder: str, own: int, intruding: int, seed: int) -> dict[str, float]:
    """Audit one random set. `people` has each person's embeddings."""
    rng = np.random.default_rng(seed)
    owner, stranger, *listed = (rng.permutation(people[i]) for i in rng.permutation(len(people))[: CLEAN_FOLDERS + 2])
    intruders = listed[0][PHOTOS:][:intruding] if intruder == "listed" else stranger[:intruding]
    if cosine := FRAME_COSINES.get(intruder):  # The frames are simulated, around one real photo.
        intruders = cosine**0.5 * stranger[0] + (1 - cosine) ** 0.5 * unit(rng.normal(size=intruders.shape))
    rows = np.concatenate([owner[:own], intruders, *(photos[:PHOTOS] for photos in listed)])
    labels = np.repeat(np.arange(CLEAN_FOLDERS + 1), [own + intruding, *[PHOTOS] * CLEAN_FOLDERS])

    audit = audit_embeddings(rows, labels)
    final = np.where(audit.noise_types == OPEN, -1, audit.person[audit.suggested_label])
    owners_label, kept = Counter(final[:own].tolist()).most_common(1)[0]
    is_kept = owners_label >= 0
    return {
        "owner's photos kept": kept / own * is_kept,
        "owner keeps the name": owners_label == 0,
        "intruder's photos mixed in": float(np.mean(final[own : own + intruding] == owners_label)) * is_kept,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path, help="an .npz of the celebs' paths and embeddings")
    parser.add_argument("folder", type=Path, help="the folder with their train.txt and strangers.txt")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10, 30)), help="tune on 0 to 9 only")
    options = parser.parse_args()
    faces = open_celebs(options.embeddings, options.folder)
    rows = faces.rows[row_numbers(faces.data)]
    people = [rows[faces.data.labels == label] for label in np.flatnonzero(faces.data.class_sizes() >= LEAST_PHOTOS)]
    for intruder, own, intruding in CASES:
        results = [trial(people, intruder, own, intruding, seed) for seed in options.seeds]
        means = ", ".join(f"{name} {np.mean([result[name] for result in results]):.1%}" for name in results[0])
        print(f"{own} of the owner, {intruding} {intruder}: {means}", flush=True)


if __name__ == "__main__":
    main()
