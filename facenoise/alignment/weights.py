"""Loads RetinaFace's weights from the user's file, or downloads them once."""

from pathlib import Path

import torch
from torch import Tensor

from facenoise.caching import cache_folder, cache_subfolder
from facenoise.data.downloads import download
from facenoise.errors import require
from facenoise.files import sha256_of
from facenoise.weights.model_files import require_model_content

URL = (
    "https://raw.githubusercontent.com/biubug6/Pytorch_Retinaface/"
    "3c31dcd0049aff7fce28394ca96257be0657d17c/weights/Final_Retinaface.pth"
)
SHA256 = "78b0533ceea681a290e98efca85e3a2815b22310f1fe7e287788e7f55f0743a9"


def load_weights(path: Path | None) -> dict[str, Tensor]:
    """Return RetinaFace's state dict from `path`. If `path` is None, use the cached download.

    Raises:
        UserError: If the download fails, or the file is missing or differs from the file at `URL`.
    """
    path = path or _download()
    require(path.is_file(), f"The weights {path} do not exist. Leave out --weights to download them.")
    require_model_content(path)
    # Other RetinaFace files have the same keys but different activations or anchors. They would load, and give wrong
    # results.
    require(
        sha256_of(path) == SHA256,
        f"{path} is damaged or is another RetinaFace: its SHA-256 is not {SHA256[:12]}…. Replace it with {URL}",
    )
    return torch.load(path, map_location="cpu", weights_only=True)


def _download() -> Path:
    """Return the path of the weights in the cache, after downloading them if they are missing or damaged."""
    path = cache_folder() / "retinaface_mnet025.pth"
    if not (path.is_file() and sha256_of(path) == SHA256):
        download(URL, cache_subfolder() / path.name, "Get it another way, and give --weights FILE.", SHA256)
    return path
