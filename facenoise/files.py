"""Writing files so that a crash loses nothing, and the version stamp of stored files."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from facenoise.caching import cache_folder as cache_folder
from facenoise.caching import cache_subfolder as cache_subfolder
from facenoise.errors import UserError, require

FORMAT = 1  # The version of every stored file whose module does not name a later one.
_PARTIAL = ".partial-"
INCOMPLETE = ".incomplete"  # A folder holds this while `publish` moves its contents in.
LOCK = ".lock"
_IN_EMPTY_FOLDERS = (LOCK, "lost+found", ".DS_Store")  # A new disk has the second, and macOS's Finder adds the third.
_LOCK_SECONDS = 10  # The loader processes of a killed job hold its lock for a moment longer.
_ABANDONED_SECONDS = 24 * 3600
_MOST_SYNCED_SINGLY = 1000  # Each fsync waits for the disk, so more files than this are flushed in one call.
StrPath = str | os.PathLike[str]


@contextmanager
def staged(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the block succeeds.

    Args:
        target: A new path, a file to replace, or an empty folder. An existing one keeps its permissions.
        durable: Wait until the result is on the disk. That is too slow to do for each of millions of small files.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Inside an existing folder, the scratch is as private as that folder, on its disk, and inherits its group.
    scratch = (target if target.is_dir() else target.parent) / f"{_PARTIAL}{os.getpid()}-{target.name}"
    if durable:
        _remove_abandoned(scratch.parent, target.name)
    try:
        if target.is_file():
            scratch.touch(0o600)
        yield scratch
        if durable:
            publish(scratch, target)
        else:
            scratch.replace(target)
    finally:
        remove(scratch)


def publish(finished: Path, target: Path) -> None:
    """Move a finished file or folder to `target` on the same disk, so that a power cut cannot leave it damaged.

    Raises:
        UserError: If `target` is a folder that is not empty.
    """
    _sync_tree(finished)
    if target.is_dir():
        _move_contents(finished, target)
        _sync(target)
        return
    if target.is_file():
        with suppress(PermissionError):  # Only a member may give a file to a group, and some disks have no modes.
            if finished.stat().st_gid != target.stat().st_gid:
                shutil.chown(finished, group=target.stat().st_gid)
            shutil.copymode(target, finished)
    finished.replace(target)
    _sync(target.parent)


def _move_contents(finished: Path, folder: Path) -> None:
    """Fill an empty `folder`. Replacing it would lose its permissions, and fail if it is a mount point.

    This takes one rename for each item, so `INCOMPLETE` marks the folder until the last one has arrived.
    """
    require(finished.is_dir(), f"{folder} is a folder. Give the name of a file.")
    require_new(folder)
    incomplete = finished.rename(folder / INCOMPLETE)
    for name in os.listdir(incomplete):  # noqa: PTH208
        (incomplete / name).rename(folder / name)
    incomplete.rmdir()


def _sync_tree(path: Path) -> None:
    """Wait until a file, or a folder and everything below it, is on the disk."""
    contents = list(islice(path.rglob("*"), _MOST_SYNCED_SINGLY + 1))
    if len(contents) > _MOST_SYNCED_SINGLY and os.name == "posix":
        os.sync()
        return
    for item in [*contents, path]:
        _sync(item)


def _sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, is on the disk."""
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network drives cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_partial(path: Path) -> bool:
    """Whether `staged` left this behind when its process was killed."""
    return path.name.startswith(_PARTIAL)


def _remove_abandoned(folder: Path, target_name: str) -> None:
    """Delete what killed commands left in `folder`, either for this target or long ago.

    The age protects a job on another machine that shares the folder, whose process cannot be seen from here.
    """
    for leftover in folder.glob(f"{_PARTIAL}*"):
        process, _, name = leftover.name.removeprefix(_PARTIAL).partition("-")
        with suppress(OSError):
            is_old = time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS
            if process.isdecimal() and (name == target_name or is_old) and not _is_other_running(int(process)):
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
    return folder.is_dir() and all(_is_partial(path) or path.name in _IN_EMPTY_FOLDERS for path in folder.iterdir())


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
    require(is_unused(path), f"{path} already exists. Choose another name, or remove it first.")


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


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Return what `write_json` wrote, with its `format` key, which may be at most `newest`.

    Raises:
        UserError: If the file is damaged, is not ours, or is from a later version.
    """
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        cure = "If it was edited, correct it there. Otherwise restore it from a copy."
        raise UserError(f"{path} is damaged ({error}). {cure}") from None
    check_format(content, path, newest)
    return content


def is_own_json(path: Path) -> bool:
    """Whether `write_json` wrote the file, and not another program that uses the same name."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(rb'"format":\s*\d', file.read()))
    return False


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_writable(folder: Path) -> bool:
    """Whether files can be put in `folder`. It is made if it is absent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
