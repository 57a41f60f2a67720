"""Writing files so that a crash loses nothing, and the version stamp of stored files."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from facenoise.errors import UserError, require

FORMAT = 1  # Of all stored files but checkpoints: what this code writes, and the highest that it reads.
_PARTIAL = ".partial-"
LOCK = ".lock"
_LOCK_SECONDS = 10  # The loader processes of a killed job hold its lock for a moment longer.
_ABANDONED_SECONDS = 24 * 3600
StrPath = str | os.PathLike[str]


@contextmanager
def staged(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the block succeeds.

    A `durable` file reaches the disk first. That is too slow for millions of small ones.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{_PARTIAL}{os.getpid()}-{target.name}")
    if durable:
        _remove_abandoned(target)
    try:
        yield scratch
        if durable and scratch.is_file():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_partial(path: Path) -> bool:
    """Whether `staged` left this behind when its process was killed."""
    return path.name.startswith(_PARTIAL)


def _remove_abandoned(target: Path) -> None:
    """Deletes what killed commands left beside `target`: for this target, or for another and long ago.

    The age protects a job on another machine that shares the folder, whose process cannot be seen from here.
    """
    for leftover in target.parent.glob(f"{_PARTIAL}*"):
        process, _, name = leftover.name.removeprefix(_PARTIAL).partition("-")
        with suppress(OSError):
            is_old = time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS
            if process.isdecimal() and (name == target.name or is_old) and not _is_other_running(int(process)):
                remove(leftover)


def _is_other_running(process: int) -> bool:
    """In a container every run may have the same number, so a leftover with this process's own is an earlier one's."""
    if os.name != "posix":  # There, the test below would end the process.
        return True
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    return process != os.getpid()


def remove_partials(folder: Path) -> None:
    """Delete what a killed `staged` left in `folder`."""
    for leftover in filter(_is_partial, folder.glob("*")):
        remove(leftover)


def is_unused(folder: Path) -> bool:
    """Whether `folder` is absent, or holds nothing but what a killed `staged` or `locked` left."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(_is_partial(path) or path.name == LOCK for path in folder.iterdir())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of `folder` during the block. The folder is made if it is absent.

    Raises:
        UserError: If another job still holds it after a short wait.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another job is writing to {folder}. Stop it, or choose another folder.") from None
    with lock:
        yield


def require_new(path: Path) -> None:
    """Raise `UserError` unless `path` is absent or an empty folder, so that nothing is overwritten."""
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    require(not taken, f"{path} already exists. Choose another name, or remove it first.")


def check_format(content: Any, path: Path, newest: int = FORMAT) -> None:
    """Raise `UserError` unless `content`, read from `path`, is a dictionary in a format that this version reads."""
    stamped = isinstance(content, dict) and isinstance(content.get("format"), int)
    require(stamped, f"{path} was not written by facenoise: it has no format version.")
    require(
        content["format"] <= newest,
        f"{path} has format {content['format']}, but this facenoise reads up to {newest}. Upgrade facenoise.",
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` with the format version. A crash leaves the old file or the new one, never a part."""
    with staged(path) as scratch:
        text = json.dumps({"format": FORMAT, **content}, indent=1)
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` wrote, with its `format` key.

    Raises:
        UserError: If the file is damaged, is not ours, or is from a later version.
    """
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    check_format(content, path)
    return content


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """$FACENOISE_CACHE, or else facenoise in the user's cache folder. It may not exist yet."""
    chosen = os.environ.get("FACENOISE_CACHE")
    if chosen:
        return Path(chosen)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "facenoise"


def cache_subfolder(*names: str) -> Path:
    """A folder in the cache, which is made if it is absent.

    Raises:
        UserError: If it cannot be written.
    """
    folder = cache_folder().joinpath(*names)
    require(is_writable(folder), f"Cannot write to the cache, {folder}. Set FACENOISE_CACHE to a writable folder.")
    return folder


def is_writable(folder: Path) -> bool:
    """Whether files can be put in `folder`. It is made if it is absent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
