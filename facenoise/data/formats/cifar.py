"""Reads CIFAR, the other 32×32 sets that supply its outside images, and CIFAR-10N's human labels."""

import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from facenoise.data.dataset import Dataset, remap
from facenoise.data.downloads import download, download_lock
from facenoise.data.formats.folders import walk_files
from facenoise.data.formats.pickles import plain, unpickle
from facenoise.data.formats.text import is_image_path
from facenoise.data.images import TEXT, ArrayImages
from facenoise.errors import UserError, require
from facenoise.files import publish

SIDE = 32
_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}
# These are each set's training batches, its test batch, and the file of its class names.
_FILES = {
    "cifar10": ([f"data_batch_{i}" for i in range(1, 6)], "test_batch", "batches.meta"),
    "cifar100": (["train"], "test", "meta"),
}
_SVHN = "train_32x32.mat"
_DOWNLOADS = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"),
    "svhn": ("http://ufldl.stanford.edu/housenumbers/train_32x32.mat", "md5:e26dedcc434d2e4c54c9b2d4a06d8373"),
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any failure to read `path` into a message for the user."""
    require(path.is_file(), f"{path} is missing. Unpack the official archive again.")
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged pickle or archive can raise nearly anything.
        raise UserError(f"{path} is damaged, or is not in the official format ({error!r}). Get another copy.") from None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _fields(path: Path) -> dict[str, Any]:
    """Return the dictionary in a pickle, a `torch.save` archive or an .npz file."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _pickled_fields(file)
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("data.pkl")]
        if pickles:
            return _pickled_fields(archive.open(pickles[0]))
    with np.load(path) as arrays:
        return dict(arrays)


def _pickled_fields(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): plain(value) for key, value in unpickle(file).items()}


def _read_batches(paths: list[Path]) -> tuple[ArrayImages, np.ndarray]:
    """Return the concatenated images and labels of batch files in CIFAR's format."""
    pixels = []
    labels = []
    for path in paths:
        with _reading(path):
            fields = _fields(path)
            key = "fine_labels" if "fine_labels" in fields else "labels"
            batch_labels = np.array(fields[key], np.int32)
            channels_first = fields["data"].reshape(len(batch_labels), 3, SIDE, SIDE)
        labels.append(batch_labels)
        pixels.append(channels_first.transpose(0, 2, 3, 1))
    return ArrayImages(np.concatenate(pixels), paths[0].parent.name), np.concatenate(labels)


def _download(name: str, root: Path) -> None:
    """Download a CIFAR set's official folder, or SVHN's file, into `root`. It appears whole or not at all."""
    url, known_hash = _DOWNLOADS[name]
    target = root / _FOLDERS.get(name, _SVHN)
    cure = f"Get {target.name} another way and put it in {root}, or give --data the folder that holds it."
    root.mkdir(parents=True, exist_ok=True)
    with download_lock(target):
        if target.exists():  # Another process downloaded it while this process waited for the lock.
            return
        if name not in _FOLDERS:
            download(url, target, cure, known_hash)
            return
        with TemporaryDirectory(dir=root) as scratch:
            download(url, Path(scratch, "archive"), cure, known_hash)
            with tarfile.open(Path(scratch, "archive")) as archive:
                archive.extractall(scratch, filter="data")
            publish(Path(scratch, target.name), target)


def _holding_folder(root: Path) -> Path:
    """Return the folder that contains the sets. A user may give that folder, or the CIFAR folder inside it."""
    return root.parent if root.name in _FOLDERS.values() else root


def open_cifar(name: str, root: Path, *, test: bool = False) -> Dataset:
    """Open CIFAR, with the images in their official order.

    Args:
        name: "cifar10" or "cifar100".
        root: The official folder, or its parent. If the set is absent, it is downloaded there.
        test: Whether to open the test set in place of the training set.

    Raises:
        UserError: If the download fails, or a file is missing or damaged.
    """
    folder = _holding_folder(root) / _FOLDERS[name]
    if not folder.is_dir():
        _download(name, folder.parent)
    training_files, test_file, meta = _FILES[name]
    files = [test_file] if test else training_files
    images, labels = _read_batches([folder / file for file in files])
    with _reading(folder / meta):
        fields = _fields(folder / meta)
        names = fields.get("fine_label_names") or fields["label_names"]
        classes = np.array([_text(class_name) for class_name in names], TEXT)
    require(0 <= labels.min() <= labels.max() < len(classes), f"{folder} has labels that {meta} does not name.")
    return Dataset(images, labels, classes)


def open_outside(source: str, root: Path) -> Dataset:
    """Open the 32×32 images that open-set noise is drawn from.

    Args:
        source: "cifar10", "cifar100", "svhn", "imagenet32", or the path of any folder of images.
        root: The folder that contains the named sets, as for `open_cifar`.

    Raises:
        UserError: If the set is missing and cannot be downloaded, or is damaged.
    """
    if source in _FOLDERS:
        return open_cifar(source, root)
    if source == "svhn":
        return _svhn(_holding_folder(root))
    if source == "imagenet32":
        return _imagenet32(_holding_folder(root))
    return _folder(Path(source))


def _imagenet32(root: Path) -> Dataset:
    batches = sorted([*root.glob("train_data_batch_*"), *root.glob("*/train_data_batch_*")])
    require(batches, f"ImageNet32 needs an account at image-net.org. Unpack its train_data_batch files in {root}.")
    images, labels = _read_batches(batches)
    return Dataset(images, *remap(labels))


def _svhn(root: Path) -> Dataset:
    from scipy.io import loadmat

    if not (root / _SVHN).exists():
        _download("svhn", root)
    with _reading(root / _SVHN):
        arrays = loadmat(root / _SVHN)
        images = ArrayImages(arrays["X"].transpose(3, 0, 1, 2), "svhn")
        digits = arrays["y"].ravel() % 10  # SVHN labels the digit 0 as 10.
        return Dataset(images, *remap(digits))


def _folder(folder: Path) -> Dataset:
    """Load the central square of each image in `folder`. An image's class is the first folder in its path."""
    require(folder.is_dir(), f"data.outside must be cifar10, cifar100, svhn, imagenet32 or a folder, not {folder}.")
    paths = [path for path in walk_files(folder) if is_image_path(path)]
    require(paths, f"{folder} holds no images.")
    pixels = np.empty((len(paths), SIDE, SIDE, 3), np.uint8)
    for row, path in enumerate(paths):
        try:
            with Image.open(folder / path) as image:
                pixels[row] = np.asarray(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)))
        except (OSError, ValueError, Image.DecompressionBombError):
            raise UserError(f"{folder / path} is not a readable image. Remove it.") from None
    first_folders = np.array([path.split("/")[0] for path in paths], TEXT)
    return Dataset(ArrayImages(pixels, folder.name), *remap(first_folders))


def human_labels(path: Path, key: str, data: Dataset) -> np.ndarray:
    """Return the (N,) labels that human annotators gave to CIFAR's training images.

    Args:
        path: CIFAR-10N's or CIFAR-100N's .pt file, or an .npz with the same names.
        key: The name of a set of labels in the file, such as "worse_label".
        data: The training set that the labels must fit.

    Raises:
        UserError: If the file is missing or damaged, lacks `key`, or does not fit `data`.
    """
    require(
        path.is_file(), f"data.human_labels: {path} does not exist. Get CIFAR-10_human.pt from the CIFAR-N project."
    )
    with _reading(path):
        fields = _fields(path)
        require(key in fields, f"{path} has no '{key}'. Set data.human_set to one of: {', '.join(fields)}.")
        labels = np.array(fields[key], np.int32)
    require(
        labels.shape == data.labels.shape and 0 <= labels.min() <= labels.max() < len(data.classes),
        f"'{key}' in {path} does not fit {len(data):,} images of {len(data.classes)} classes.",
    )
    return labels
