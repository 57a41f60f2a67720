"""Writing files so that a crash loses nothing, and the version stamp of stored files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from facenoise.errors import UserError, require

FORMAT = 1
_LOCK = ".lock"
_LOCK_SECONDS = 10  # The loader processes of a killed job hold its lock for a moment longer.
StrPath = str | os.PathLike[str]


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_partial(path: Path) -> bool:
    """Whether `staged` left this behind when its process was killed."""
    return path.name.startswith(".partial-")


def remove_partials(folder: Path) -> None:
    for leftover in filter(_is_partial, folder.glob("*")):
        remove(leftover)


def is_unused(folder: Path) -> bool:
    """Whether `folder` is absent, or holds nothing but what a killed `staged` or `locked` left."""
    return not folder.exists() or (folder.is_dir() and all(_is_partial(p) or p.name == _LOCK for p in folder.iterdir()))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Stop it, or choose another folder.") from None
    with lock:
        yield


def require_new(path: Path) -> None:
    """Refuse to overwrite: `path` must be absent or an empty folder."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    require(not taken, f"{path} already exists. Choose another name, or remove it first.")


def check_format(content: Any, path: Path) -> None:
    stamped = isinstance(content, dict) and isinstance(content.get("format"), int)
    require(stamped, f"{path} was not written by facenoise: it has no format version.")
    require(
        content["format"] <= FORMAT,
        f"{path} has format {content['format']}, but this facenoise reads up to {FORMAT}. Upgrade facenoise.",
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    with staged(path) as scratch:
        text = json.dumps({"format": FORMAT, **content}, indent=1)
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    check_format(content, path)
    return content


def cache_folder() -> Path:
    if chosen := os.environ.get("FACENOISE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "facenoise"
