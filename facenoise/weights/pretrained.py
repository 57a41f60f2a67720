"""Finds or downloads a pretrained model by its name: an InsightFace pack's embedder or detector, or AuraFace."""

import os
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from facenoise.caching import cache_subfolder
from facenoise.data.downloads import download, download_lock
from facenoise.errors import UserError, require
from facenoise.files import StrPath, sha256_of, staged
from facenoise.progress import log

DEFAULT_PACK = "buffalo_l"
URL = "https://github.com/deepinsight/insightface/releases/download/model-zoo"
_INSIGHTFACE_FOLDER = Path("~/.insightface/models")  # InsightFace's own package unzips its packs here.


class Pretrained(NamedTuple):
    """One ONNX file in a pack."""

    file: str
    sha256: str

    def is_at(self, path: Path) -> bool:
        """Return whether `path` is an undamaged copy of this file."""
        return path.name == self.file and path.is_file() and sha256_of(path) == self.sha256


class Pack(NamedTuple):
    """The two models that facenoise uses from a pack's archive."""

    embedder: Pretrained
    detector: Pretrained


_RESNET_50 = Pretrained("w600k_r50.onnx", "4c06341c33c2ca1f86781dab0e829f88ad5b64be9fba56e56bc9ebdefc619e43")
_MOBILE = Pretrained("w600k_mbf.onnx", "9cc6e4a75f0e2bf0b1aed94578f144d15175f357bdc05e815e5c4a02b319eb4f")
_RESNET_100 = Pretrained("glintr100.onnx", "4ab1d6435d639628a6f3e5008dd4f929edf4c4124b1a7169e1048f9fef534cdf")
_SCRFD_10G = Pretrained("det_10g.onnx", "5838f7fe053675b1c7a08b633df49e7af5495cee0493c7dcf6697200b85b5b91")
_SCRFD_2_5G = Pretrained("det_2.5g.onnx", "041f73f47371333d1d17a6fee6c8ab4e6aecabefe398ff32cca4e2d5eaee0af9")
_SCRFD_500M = Pretrained("det_500m.onnx", "5e4447f50245bbd7966bd6c0fa52938c61474a04ec7def48753668a9d8b4ea3a")
PACKS = {
    "buffalo_l": Pack(_RESNET_50, _SCRFD_10G),
    "buffalo_m": Pack(_RESNET_50, _SCRFD_2_5G),
    "buffalo_s": Pack(_MOBILE, _SCRFD_500M),
    "buffalo_sc": Pack(_MOBILE, _SCRFD_500M),
    "antelopev2": Pack(_RESNET_100, _SCRFD_10G._replace(file="scrfd_10g_bnkps.onnx")),
}
AURAFACE = "auraface"
AURAFACE_URL = "https://huggingface.co/fal/AuraFace-v1/resolve/af6d057c9b0ec4071d4c49c80e3539258798b609/glintr100.onnx"
# It is stored under another name, because antelopev2's embedder is also called glintr100.onnx.
AURAFACE_MODEL = Pretrained("auraface.onnx", "a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60")
MODEL_NAMES = (*PACKS, AURAFACE)
FASTER_MODEL = (
    "--model buffalo_s is many times faster on a CPU, but it is less accurate, especially on East Asian faces, and is "
    "for non-commercial research only."
)


def find_model(model: StrPath) -> Path:
    """Return the embedder's file if `model` is one of the `MODEL_NAMES` or a pack's folder, and otherwise `model`.

    Raises:
        UserError: If the model cannot be downloaded.
    """
    path = Path(model)
    name = str(model).lower()
    if name in PACKS and not path.exists():
        log.info(
            "The model is InsightFace's %s. Its licence allows non-commercial research only. "
            "For commercial use, see --model %s.",
            name,
            AURAFACE,
        )
        return _fetch(name, PACKS[name].embedder)
    if name == AURAFACE and not path.exists():
        log.info("The model is fal's AuraFace. Its licence is Apache 2.0, which allows commercial use.")
        return _fetch_auraface()
    in_folder = (file for pack in PACKS.values() for file in _places_in(path, pack.embedder))
    return next((file for file in in_folder if file.is_file()), path)


def pack_detector(name: str) -> Path:
    """Return the ONNX file of the detector in the pack `name`, which is a key of `PACKS`.

    Raises:
        UserError: If the pack cannot be downloaded.
    """
    log.info("The detector is InsightFace's %s. Its licence allows non-commercial research only.", name)
    return _fetch(name, PACKS[name].detector)


def is_pretrained(path: Path) -> bool:
    """Return whether the file is the embedder of one of the `MODEL_NAMES`. They all take RGB from -1 to 1."""
    return any(embedder.is_at(path) for embedder in {AURAFACE_MODEL, *(pack.embedder for pack in PACKS.values())})


def _places_in(folder: Path, model: Pretrained) -> list[Path]:
    """Return where an unzipped pack may hold `model`. Some archives have an inner folder with the pack's name."""
    return [folder / model.file, folder / folder.name / model.file]


def _fetch(name: str, model: Pretrained) -> Path:
    """Return the path of `model` in InsightFace's folder or in the cache. It is downloaded if missing or damaged."""
    for installed in _places_in((_INSIGHTFACE_FOLDER / name).expanduser(), model):
        if model.is_at(installed):
            return installed
    path = cache_subfolder("models") / model.file
    if not model.is_at(path):
        with download_lock(path.with_name(name)):
            if not model.is_at(path):  # Another process may have downloaded it while this one waited.
                _download_pack(name, model, path.parent)
    return path


def _fetch_auraface() -> Path:
    """Return the path of AuraFace in the cache. It is downloaded if missing or damaged."""
    path = cache_subfolder("models") / AURAFACE_MODEL.file
    with download_lock(path):
        if not AURAFACE_MODEL.is_at(path):
            download(AURAFACE_URL, path, f"Get it another way, and save it as {path}.", AURAFACE_MODEL.sha256)
    return path


def _download_pack(name: str, wanted: Pretrained, folder: Path) -> None:
    """Download the pack's archive, and put its `wanted` model in `folder`."""
    url = f"{URL}/{name}.zip"
    cure = f"Get it another way, unzip it, and put its {wanted.file} in {folder}. Or give a model of your own."
    archive = folder / f"{name}-{os.getpid()}.zip"  # A process that gave up waiting downloads a separate copy.
    try:
        download(url, archive, cure)
        # The pack's other model is kept too, so that using both takes one download.
        extracted = [model for model in PACKS[name] if _extract(archive, model, folder)]
    finally:
        archive.unlink(missing_ok=True)
    if wanted not in extracted:
        raise UserError(f"What came from {url} is not a whole archive with the expected {wanted.file}. {cure}")


def _extract(archive_path: Path, model: Pretrained, folder: Path) -> bool:
    """Put `model` in `folder`, and return True, if the archive holds it with the right hash."""
    try:
        with zipfile.ZipFile(archive_path) as archive, staged(folder / model.file) as scratch:
            (member,) = (name for name in archive.namelist() if PurePosixPath(name).name == model.file)
            with archive.open(member) as packed, scratch.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
            require(sha256_of(scratch) == model.sha256, "It is another file.")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, UserError):
        return False
    return True
