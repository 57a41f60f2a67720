import csv
import pickle

import cv2
import numpy as np
import torch

from facenoise.data.formats.recordio import frame_record
from facenoise.embedding.store import EmbeddingStore
from facenoise.engine.checkpoint import load_checkpoint
from facenoise.weights.checkpoint_files import list_checkpoints

TINY = [
    "model.backbone=small",
    "model.embedding_size=32",
    "model.dropout=0.1",
    "schedule.epochs=3",
    "schedule.batch_size=16",
    "schedule.lr=0.02",
    "data.validation=0.1",
    "data.augment.rotate=5",
    "data.augment.colour=0.1",
    "runtime.device=cpu",
]


def picture(rgb=(255, 0, 0), size=112, suffix=".jpg"):
    return cv2.imencode(suffix, np.full((size, size, 3), rgb[::-1], np.uint8))[1].tobytes()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_folders(root, data):
    for position, encoded in data.images.stream(np.arange(len(data))):
        write(root / data.images.name(position), encoded)
    return root


def write_rec(folder, records):
    """Write a RecordIO file. Each record is (key, label, payload)."""
    framed = [frame_record(*record) for record in records]
    offsets = np.cumsum([0, *map(len, framed)])
    write(folder / "train.rec", b"".join(framed))
    write(folder / "train.idx", "".join(f"{r[0]}\t{offset}\n" for r, offset in zip(records, offsets, strict=False)))
    return folder


def read_all(data):
    return data.images.read(np.arange(len(data.images)))


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def latest(run):
    return load_checkpoint(list_checkpoints(run / "checkpoints")[-1])


def final(run):
    """Return the method's state, and each round's figures."""
    content = latest(run)
    return content["method"], [record["figures"] for record in content["state"]["history"]]


def read_csv(path):
    """Return the rows below the header, by their first cell."""
    with path.open(encoding="utf-8", newline="") as file:
        return {row[0]: row[1:] for row in list(csv.reader(file))[1:]}


def read_landmarks(path):
    return {name: np.array(row, float).reshape(5, 2) for name, row in read_csv(path).items()}


def rows_of(tensor):
    rows = EmbeddingStore(torch.ones(len(tensor), dtype=torch.bool))
    rows.append(tensor)
    return rows


def noisy_vectors(classes=100, each=30, closed=0.2, outside=0.2, spread=1.0, seed=0):
    """Return unit vectors, given labels, and true labels (-1 for a stranger)."""
    rng, count = np.random.default_rng(seed), classes * each
    given = np.repeat(np.arange(classes), each)
    draw = rng.random(count)
    true = np.where(draw < closed, (given + rng.integers(1, classes, count)) % classes, given)
    true[draw > 1 - outside] = -1
    centres = np.where(true[:, None] < 0, rng.normal(size=(count, 64)), rng.normal(size=(classes, 64))[true])
    vectors = torch.from_numpy(centres + spread * rng.normal(size=(count, 64))).float()
    return torch.nn.functional.normalize(vectors), torch.from_numpy(given), torch.from_numpy(true)


def write_cifar(root):
    """Write tiny synthetic sets in the official layouts. Each class has one colour."""
    rng = np.random.default_rng(0)
    colours = rng.integers(200, size=(100, 3, 1))

    def batch(key, count, classes):
        labels = np.arange(count) % classes
        pixels = colours[labels] + rng.integers(56, size=(count, 3, 1024))
        return pickle.dumps({"data": pixels.reshape(count, -1).astype(np.uint8), key: labels.tolist()}, protocol=2)

    for name in ("test_batch", *(f"data_batch_{i}" for i in range(1, 6))):
        write(root / "cifar-10-batches-py" / name, batch("labels", 40, 10))
    write(root / "cifar-10-batches-py/batches.meta", pickle.dumps({"label_names": list("abcdefghij")}))
    write(root / "cifar-100-python/train", batch("fine_labels", 100, 100))
    write(root / "cifar-100-python/meta", pickle.dumps({"fine_label_names": [f"c{i}" for i in range(100)]}))
    return root
