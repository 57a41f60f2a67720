"""Reads files of weights without running any code in them, and explains why a file cannot be read."""

import re
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from facenoise.errors import UserError, is_out_of_memory, require

CONVERT = "Export it to ONNX with the code that trained it, and give that file."
DAMAGED = "is cut or damaged. Restore it from a copy, or download it again."
_SAVE_WEIGHTS = "Where it was trained, save the weights alone: torch.save(model.state_dict(), 'weights.pt')."
_START_BYTES = 256
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_WEB_PAGE = (b"<!doctype html", b"<html")
_ZIP = b"PK\x03\x04"
_OLD_TORCH = b"\x80\x02\x8a\x0a"  # Before PyTorch 1.6, a file began with a pickle of a 10-byte magic number.
_SAFETENSORS_LENGTH_BYTES = 8  # The length of the JSON header comes before the header itself.


def require_model_content(path: Path) -> None:
    """Raise `UserError` if the file is what a failed download or clone leaves in the place of a model."""
    text = _start_of(path).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    require(
        not text.startswith(_LFS_POINTER),
        f"{path} is a Git LFS pointer, not the model itself. Run `git lfs install` and `git lfs pull` in its "
        "repository, or download the file from the repository's web page.",
    )
    require(
        not text.startswith(_WEB_PAGE),
        f"{path} is a web page, not the model itself. Open the address in a browser, and use its download button.",
    )


def read_tensors(path: Path, *, lazily: bool = False) -> Any:
    """Return the content of a safetensors file, or of a file that `torch.save` wrote, on the CPU.

    Args:
        path: The file. Its first bytes decide its format, and its suffix does not matter.
        lazily: Whether to map a PyTorch file's tensors into memory instead of reading them.

    Raises:
        UserError: If the file is damaged, has another format, or holds more than tensors and plain values.
    """
    require_model_content(path)
    try:
        if _is_safetensors(_start_of(path)):
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns before it refuses a file.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} {_problem(path, error)}") from None


class _Skipped:
    """A stand-in for a class or function that a file names, so that the real object is neither imported nor called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_weights(path: Path) -> Any:
    """Read a file as `read_tensors` does, but skip other objects, such as the settings in a Lightning checkpoint."""
    names = []
    with suppress(Exception):  # If the file cannot be listed, `read_tensors` either reads it or says why not.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if names:
        with suppress(UserError), torch.serialization.safe_globals([(_Skipped, name) for name in names]):
            content = read_tensors(path)
            if isinstance(content, dict) and "format" not in content:  # Our own checkpoints never hold objects.
                return content
    # Some objects cannot be skipped, such as a whole pickled model. This call then raises an error that names it.
    return read_tensors(path)


def is_whole_archive(path: Path) -> bool:
    """Return whether the file is a zip archive with correct checksums. `torch.load` does not check them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError, EOFError):
        return False


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _is_safetensors(start: bytes) -> bool:
    return start[_SAFETENSORS_LENGTH_BYTES:].startswith(b'{"')


def _problem(path: Path, error: Exception) -> str:
    """Return why the file could not be loaded, and the cure, worded to follow its path."""
    start = _start_of(path)
    is_archive = start.startswith(_ZIP)
    if (is_archive and not is_whole_archive(path)) or _is_safetensors(start) or not any(start):
        return DAMAGED
    if "TorchScript" in str(error):
        return f"is a TorchScript program, and loading it would run code. {CONVERT}"
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return f"holds more than tensors and plain values: loading its {named[1]} could run code. {_SAVE_WEIGHTS}"
    if "Unsupported operand" in str(error) and (is_archive or start.startswith(b"\x80")):
        return f"is a kind of pickle that PyTorch cannot load without running code. {_SAVE_WEIGHTS}"
    if start.startswith(_OLD_TORCH):
        return DAMAGED
    if is_archive:
        return "is a zip archive, but not one that torch.save wrote. Unzip it, and give the model file inside."
    return f"is neither a PyTorch nor a safetensors file. If it is another framework's model: {CONVERT}"
