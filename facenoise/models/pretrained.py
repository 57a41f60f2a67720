"""The embedders in InsightFace's model packs, by the pack's name."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock

from facenoise.errors import UserError, require
from facenoise.files import StrPath, cache_subfolder, sha256_of, staged
from facenoise.models.downloads import download
from facenoise.progress import log

DEFAULT_PACK = "buffalo_l"
URL = "https://github.com/deepinsight/insightface/releases/download/model-zoo"
_INSIGHTFACE_FOLDER = Path("~/.insightface/models")  # Where its own package unzips them.


class Pretrained(NamedTuple):
    """The embedder in a pack, which also holds a detector and other models."""

    file: str
    sha256: str


_RESNET_50 = Pretrained("w600k_r50.onnx", "4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43")
_MOBILE = Pretrained("w600k_mbf.onnx", "9cc6e4a75f0e2bf0b1aed94578f144d15175f357bdc05e815e5c4a02b319eb4f")
_RESNET_100 = Pretrained("glintr100.onnx", "4ab1d6435d639628a6f3e5008dd4f929edf4c4124b1a7169e1048f9fef534cdf")
PACKS = {
    "buffalo_l": _RESNET_50,
    "buffalo_m": _RESNET_50,
    "buffalo_s": _MOBILE,
    "buffalo_sc": _MOBILE,
    "antelopev2": _RESNET_100,
}


def find_model(model: StrPath) -> Path:
    """The path that MODEL means: the embedder of one of the `PACKS`, by its name or its folder, or else itself.

    Raises:
        UserError: If the pack cannot be downloaded, or is damaged.
    """
    path = Path(model)
    pack = str(model).lower()
    if pack in PACKS and not path.exists():
        log.info("The model is InsightFace's %s. Its licence allows non-commercial research only.", pack)
        return _embedder_of(pack)
    in_pack_folder = (path / embedder.file for embedder in PACKS.values())
    return next((file for file in in_pack_folder if file.is_file()), path)


def is_pretrained(path: Path) -> bool:
    """Whether the file is a pack's embedder. Those take RGB from -1 to 1."""
    return any(path.name == embedder.file and sha256_of(path) == embedder.sha256 for embedder in set(PACKS.values()))


def _embedder_of(pack: str) -> Path:
    embedder = PACKS[pack]
    installed = (_INSIGHTFACE_FOLDER / pack / embedder.file).expanduser()
    if installed.is_file() and sha256_of(installed) == embedder.sha256:
        return installed
    path = cache_subfolder("models") / embedder.file
    with FileLock(path.with_suffix(".lock")):  # The other processes of a job wait for the first one's download.
        if not path.exists():
            _download(pack, path)
    require(
        sha256_of(path) == embedder.sha256,
        f"{path} is damaged or is not {pack}'s: its SHA-256 is not {embedder.sha256[:12]}…. "
        "Remove it, or give its path as the model to use it all the same.",
    )
    return path


def _download(pack: str, path: Path) -> None:
    """Takes the embedder out of the pack's archive, and puts it at `path` if it is the right file."""
    embedder = PACKS[pack]
    url = f"{URL}/{pack}.zip"
    cure = f"Get it another way, unzip it, and put its {embedder.file} in {path.parent}. Or give a model of your own."
    archive_path = path.with_name(f"{pack}.download")
    log.info("Downloading %s", url)
    download(url, archive_path, cure)
    try:
        with staged(path) as scratch, zipfile.ZipFile(archive_path) as archive:
            # Some packs have their files in a folder.
            (member,) = (name for name in archive.namelist() if PurePosixPath(name).name == embedder.file)
            with archive.open(member) as packed, scratch.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            require(sha256_of(scratch) == embedder.sha256, f"{url} holds another {embedder.file} than expected. {cure}")
    except (zipfile.BadZipFile, ValueError):
        raise UserError(f"What came from {url} is not a whole archive with {embedder.file}. {cure}") from None
    finally:
        archive_path.unlink()
