"""Writing files so that a crash loses nothing, and checking the format version of stored files."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from facenoise.errors import UserError, require

FORMAT = 1  # The format version of a stored file, unless the module that writes it defines a later version.
# The prefix of the scratch paths that `staged` creates.
_PARTIAL = ".partial-"
INCOMPLETE = ".incomplete"  # This subfolder exists only while `publish` is moving items into a folder.
LOCK = ".lock"
# A folder that holds only these still counts as empty. A new disk has lost+found, and macOS's Finder adds .DS_Store.
_IN_EMPTY_FOLDERS = (LOCK, "lost+found", ".DS_Store")
# How long to wait for a lock. The loader processes of a killed job hold the job's lock for a moment longer.
_LOCK_SECONDS = 10
# After this time, a scratch path is assumed to belong to a dead job.
_ABANDONED_SECONDS = 24 * 3600
# Each fsync waits for the disk, so more files than this are flushed with a single call to `os.sync`.
_MOST_SYNCED_SINGLY = 1000
StrPath = str | os.PathLike[str]


@contextmanager
def staged(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the block succeeds.

    Args:
        target: A new path, a file to replace, or an empty folder. An existing target keeps its permissions.
        durable: Whether to wait until the result is on the disk. That is too slow for each of millions of small files.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # A scratch path inside the target folder shares that folder's privacy, disk and group.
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
        # Only a member of a group may assign a file to it, and some file systems have no permissions.
        with suppress(PermissionError):
            if finished.stat().st_gid != target.stat().st_gid:
                shutil.chown(finished, group=target.stat().st_gid)
            shutil.copymode(target, finished)
    finished.replace(target)
    _sync(target.parent)


def _move_contents(finished: Path, folder: Path) -> None:
    """Move the contents of `finished` into the empty `folder`.

    Replacing the folder would lose its permissions, and would fail if it is a mount point. Each item needs a separate
    rename, so `INCOMPLETE` marks the folder until the last item has arrived.
    """
    require(finished.is_dir(), f"{folder} is a folder. Give the name of a file.")
    require_new(folder)
    incomplete = finished.rename(folder / INCOMPLETE)
    for name in os.listdir(incomplete):  # noqa: PTH208
        (incomplete / name).rename(folder / name)
    incomplete.rmdir()


def _sync_tree(path: Path) -> None:
    """Wait until a file, or a folder and everything below it, is on the disk."""
    sync_paths(chain(path.rglob("*"), [path]))


def sync_paths(paths: Iterable[Path]) -> None:
    """Wait until the given files and folders are on the disk. A large number of them costs one system call."""
    remaining = iter(paths)
    first = list(islice(remaining, _MOST_SYNCED_SINGLY + 1))
    if len(first) > _MOST_SYNCED_SINGLY and os.name == "posix":
        os.sync()
        return
    for path in chain(first, remaining):
        _sync(path)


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


def _remove_abandoned(folder: Path, target_name: str) -> None:
    """Delete the scratch paths that killed commands left in `folder`, if they are for this target or are old.

    The age limit protects a job on another machine that shares the folder, because its process is not visible here.
    """
    for leftover in folder.glob(f"{_PARTIAL}*"):
        process, _, name = leftover.name.removeprefix(_PARTIAL).partition("-")
        with suppress(OSError):
            is_old = time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS
            if process.isdecimal() and (name == target_name or is_old) and not _is_other_running(int(process)):
                remove(leftover)


def _is_other_running(process: int) -> bool:
    """Return whether another process with this id may be running.

    In a container, every run may get the same process id. A leftover with the current id is therefore from an earlier
    run.
    """
    if os.name != "posix":  # On Windows, `os.kill` would end the process.
        return True
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    return process != os.getpid()


def remove_partials(folder: Path) -> None:
    """Delete the scratch paths that a killed process left in `folder`."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        remove(leftover)


def is_unused(folder: Path) -> bool:
    """Return whether `folder` is absent or empty, ignoring scratch paths, locks and a system's own files."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name.startswith(_PARTIAL) or path.name in _IN_EMPTY_FOLDERS for path in folder.iterdir())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of `folder` during the block. The folder is created if it is absent.

    Raises:
        UserError: If another job still holds the lock after a short wait.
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
    """Write `content` as JSON with the format version. A crash leaves either the old file or the complete new file."""
    with staged(path) as scratch:
        text = json.dumps({"format": FORMAT, **content}, indent=1)
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, newest: int = FORMAT) -> dict[str, Any]:
    """Return the content of a file from `write_json`, including its `format`, which must not exceed `newest`.

    Raises:
        UserError: If the file is damaged, was not written by facenoise, or is from a later version.
    """
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        cure = "If it was edited, correct the edit. Otherwise restore it from a copy."
        raise UserError(f"{path} is damaged ({error}). {cure}") from None
    check_format(content, path, newest)
    return content


def is_own_json(path: Path) -> bool:
    """Return whether facenoise wrote the JSON file, and not another program that uses the same file name."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(rb'"format":\s*\d', file.read()))
    return False


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_writable(folder: Path) -> bool:
    """Create `folder` if it is absent, and return whether files can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
