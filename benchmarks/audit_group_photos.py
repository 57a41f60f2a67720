"""Measures the audit on composed group photos, in which 20% of the labels are wrong.

Each photo is a row of real faces from LFW. A wrong label means that the folder's person is not in the photo. The first
part runs the whole audit on such pictures. The second part composes embeddings instead, which is quick enough to count
rare false accepts for each number of faces.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from audit_accuracy import load, unit
from PIL import Image
from sklearn.metrics import f1_score

import facenoise
from facenoise.auditing.choosing import EveryFace, choose_faces
from facenoise.auditing.judging import audit_store, stored
from facenoise.auditing.known import Extras
from facenoise.data.dataset import Dataset
from facenoise.data.noise_types import CLEAN
from facenoise.devices import CPU

WRONG_RATE = 0.2
PHOTOS = 10  # The number of photos in each folder.
CELL = 170  # Each face gets a square of this side, and is scaled to a random size within `SIZES`.
SIZES = (80, 160)
COMPANION_PHOTOS = (
    4  # Each folder has a companion, who is in up to this many of its photos, but in fewer than the owner.
)
LISTED_SHARE = 0.1  # This share of the remaining faces show listed people. The rest are strangers with one image.


class Composed(NamedTuple):
    label: int
    faces: list[int]  # The LFW images in the photo, from left to right.
    owner: int  # The owner's place among them, or −1.


def compose(lfw: Dataset, folders: int, face_counts: range, rng: np.random.Generator) -> Iterator[Composed]:
    """Yield the photos of so many `folders`. No person is twice in one photo."""
    sizes = lfw.class_sizes()
    images_of = np.split(np.argsort(lfw.labels, kind="stable"), sizes.cumsum()[:-1])
    listed = rng.permutation(np.flatnonzero(sizes >= PHOTOS))[:folders]
    companions = rng.permutation(np.flatnonzero((sizes >= 5) & (sizes < PHOTOS)))
    strangers = np.flatnonzero(sizes == 1)
    for label, owner in enumerate(listed):
        is_right = rng.random(PHOTOS) > WRONG_RATE
        companion = rng.permutation(images_of[companions[label]])[: max(min(COMPANION_PHOTOS, is_right.sum() - 2), 0)]
        for number, own_image in enumerate(rng.permutation(images_of[owner])[:PHOTOS]):
            count = rng.choice(face_counts)
            others: set[int] = set()
            while len(others) < count:
                others |= {rng.choice(listed if rng.random() < LISTED_SHARE else strangers)} - {owner}
            known = [own_image] * int(is_right[number]) + list(companion[number : number + 1])
            faces = rng.permutation(
                [*known, *(rng.choice(images_of[person]) for person in rng.permutation(sorted(others)))][:count]
            ).tolist()
            yield Composed(label, faces, faces.index(own_image) if is_right[number] else -1)


def figures(photos: list[Composed], chosen: np.ndarray, is_flagged: np.ndarray) -> np.ndarray:
    """Return the share of right faces, the F1 of wrong labels, the false accepts and the wrong labels."""
    owner = np.array([photo.owner for photo in photos])
    is_wrong = owner < 0
    right_face = np.mean((chosen == owner)[~is_wrong])
    return np.array([right_face, f1_score(is_wrong, is_flagged), np.sum(is_wrong & ~is_flagged), is_wrong.sum()])


def show(title: str, results: list[np.ndarray]) -> None:
    right_face, f1, accepted, wrong = np.mean(results, axis=0)
    counts = f"{accepted * len(results):.0f} of {wrong * len(results):.0f}"
    print(
        f"{title}: right face {right_face:.2%}, F1 {f1:.4f}, false accepts {accepted / wrong:.2%} ({counts})",
        flush=True,
    )


def audit_pictures(photos: list[Composed], files: list[Path], options: argparse.Namespace, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        for number, photo in enumerate(photos):
            canvas = Image.new("RGB", (CELL * len(photo.faces), CELL), "grey")
            for place, face in enumerate(photo.faces):
                size = int(rng.integers(*SIZES))
                margin = (CELL - size) // 2
                canvas.paste(Image.open(files[face]).resize((size, size)), (CELL * place + margin, margin))
            path = Path(scratch, f"photos/{photo.label:04d}/{number:06d}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            canvas.save(path, quality=90)
        out = Path(scratch, "audit")
        facenoise.audit(Path(scratch, "photos"), model=options.model, weights=options.weights, out=out)
        samples = facenoise.read_audit(out).samples
    boxes = np.array([box.split() or [-1] * 4 for box in samples["box"].tolist()], int)
    return figures(photos, (boxes[:, 0] + boxes[:, 2]) // 2 // CELL, samples["verdict"] != "clean")


def audit_rows(photos: list[Composed], rows: np.ndarray, *, allows_for_tries: bool) -> np.ndarray:
    """Audit composed embeddings. Every photo must have the same number of faces, and its first is the main face."""
    faces = np.array([photo.faces for photo in photos])
    labels = np.array([photo.label for photo in photos])
    count = faces.shape[1]
    classes = np.unique(labels)
    every_label = np.tile(labels, count)
    with stored([torch.from_numpy(rows[faces.T.ravel()])], every_label, len(classes), CPU) as store:
        photo_ids = torch.arange(len(photos)).repeat(count)
        every = EveryFace(store, photo_ids, torch.from_numpy(every_label), photo_ids >= 0, 0 * photo_ids)
        chosen = choose_faces(every, len(classes), unlabelled=-1)
        tried = np.full(len(photos), count if allows_for_tries else 1, np.uint8)
        with store.select(chosen) as embeddings:
            audit = audit_store(embeddings, labels, classes, Extras(faces_tried=tried))
    return figures(photos, chosen.numpy() // len(photos), audit.noise_types != CLEAN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path, help="an .npz of LFW's paths and embeddings")
    parser.add_argument("images", type=Path, help="LFW's crops")
    parser.add_argument("--model", help="the embedder for the pictures; without it, only embeddings are composed")
    parser.add_argument("--weights", type=Path, help="RetinaFace's weights")
    parser.add_argument("--folders", type=int, default=60, help="the number of folders of pictures")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12], help="tune on 0 to 2 only")
    options = parser.parse_args()
    lfw, rows, paths = load(options.embeddings)

    if options.model:
        files = [options.images / path for path in paths]
        sets = {
            seed: list(compose(lfw, options.folders, range(2, 5), np.random.default_rng(seed)))
            for seed in options.seeds
        }
        show(
            "Pictures of 2 to 4 faces", [audit_pictures(photos, files, options, seed) for seed, photos in sets.items()]
        )
        return
    for blur in (0, 1):
        noise = np.random.default_rng(0).standard_normal(rows.shape, np.float32) / rows.shape[1] ** 0.5
        blurred = unit(rows + blur * noise)
        for count in (1, 2, 4, 8):
            sets = {
                seed: list(compose(lfw, 150, range(count, count + 1), np.random.default_rng(seed)))
                for seed in options.seeds
            }
            for allows in (True, False) if count > 1 else (True,):
                results = [audit_rows(photos, blurred, allows_for_tries=allows) for photos in sets.values()]
                show(f"Embeddings, blur {blur}, {count} faces{'' if allows else ', with no allowance'}", results)


if __name__ == "__main__":
    main()
