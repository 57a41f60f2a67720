"""The cache: a private folder of results that can be computed again, kept within a size limit.

An *entry* is a file or folder that is kept or deleted as a whole, such as `embeddings/<model>`. The *ledger* has a
folder for each entry. That folder holds a record of the entry's size and last use, and one lock file for each job that
is using the entry. The operating system releases the locks however a job ends, so a killed job protects no entry.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from facenoise.errors import UserError, require
from facenoise.progress import log

LEDGER = ".facenoise-ledger"
# Downloads are never deleted, because users also put these files in the cache by hand.
DOWNLOADS = ("models", "cifar", "retinaface_mnet025.pth")
_HEX = "[0-9a-f]"
# A path that the ledger does not list is an entry only if it matches a pattern. Any other path may be the user's.
_ENTRY_PATTERNS = {
    "crops": (f"{_HEX * 16}/{_HEX * 3}",),
    "embeddings": (f"{_HEX * 16}*/checksums",),
    "records": (f"{_HEX * 64}.npz",),
    "shards": (f"{_HEX * 24}/train.rec", f"{_HEX * 24}.lock", f".partial-*-{_HEX * 24}"),
    "trials": (_HEX * 64,),
}
KINDS = tuple(_ENTRY_PATTERNS)
_EVICTED = ".facenoise-evicted-"  # An entry gets this prefix before it is deleted, so that no job sees it half deleted.
_DEFAULT_LIMIT = "20GB"  # This is enough for two models' embeddings of 10 million images.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_PRIVATE = 0o700
# How much of each end of a file `digest_of_ends` reads.
_END_BYTES = 1 << 16


@dataclass
class _Job:
    """The state that all running commands of this process share."""

    commands: int = 0
    locks: dict[Path, BaseFileLock] = field(default_factory=dict)  # The key is the entry.
    data_sets: set[str] = field(default_factory=set)


_job = _Job()
_job_guard = threading.RLock()


@dataclass(frozen=True)
class Entry:
    """A file or folder in the cache that is kept or deleted as a whole."""

    path: Path
    size: int  # The size in bytes.
    last_used: float  # The time in seconds since 1970.
    in_use: bool
    data_sets: frozenset[str]  # The paths of the data sets that the entry was last used for.

    @property
    def kind(self) -> str:
        return self.path.parent.name


def cache_folder() -> Path:
    """Return $FACENOISE_CACHE, or else the folder facenoise in the user's cache folder. It may not exist yet."""
    chosen = os.environ.get("FACENOISE_CACHE")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "facenoise"


def cache_limit() -> int:
    """Return $FACENOISE_CACHE_LIMIT in bytes.

    Raises:
        UserError: If the value is not a size. A number without a unit is refused unless it is 0, because 50 could mean
            bytes or gigabytes.
    """
    given = os.environ.get("FACENOISE_CACHE_LIMIT") or _DEFAULT_LIMIT
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])b?|b)|0", given.strip().lower())
    if not size:
        raise UserError(f"FACENOISE_CACHE_LIMIT is '{given}'. Set it to a size with a unit, such as 500MB or 50GB.")
    return round(float(size[1] or 0) * _UNITS[size[2] or ""])


def cache_subfolder(*names: str) -> Path:
    """Return a private folder in the cache, and create it if it is absent.

    Args:
        names: One of `KINDS` or `DOWNLOADS`, optionally followed by an entry's name. No job deletes that entry until
            the current job has ended.

    Raises:
        UserError: If the folder cannot be written.
    """
    root = cache_folder()
    folder = root.joinpath(*names)
    problem = f"Cannot write to the cache, {folder}. Set FACENOISE_CACHE to a writable folder."
    try:
        root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        _make_private(root)
        if len(names) > 1 and names[0] in KINDS:
            _hold(root / names[0] / names[1])
        for depth in range(1, len(names) + 1):
            root.joinpath(*names[:depth]).mkdir(_PRIVATE, exist_ok=True)
    except OSError:
        raise UserError(problem) from None
    require(os.access(folder, os.W_OK), problem)
    return folder


def derived_folder(kind: str, source: str, files: Sequence[Path]) -> Path:
    """Return the cache folder for results computed from the current version of `files`.

    The folders for earlier versions of the same `source` are deleted.

    Args:
        kind: One of `KINDS`.
        source: Text that identifies the input, and stays the same when its files change.
        files: All the files that the result depends on.
    """
    prefix = short_digest(source)
    folder = cache_subfolder(kind, f"{prefix}-{_version_of(files)}")
    if not any(folder.iterdir()):
        evict(lambda entries: [entry for entry in entries if entry.kind == kind and entry.path.name.startswith(prefix)])
    return folder


def short_digest(text: str) -> str:
    """Return 16 hexadecimal digits that identify `text`, for use in the name of an entry."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def digest_of_ends(files: Sequence[Path]) -> str:
    """Return a digest of each file's size, start and end. It changes if a file is truncated or its end is zeroed."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            digest.update(b"%d " % size + file.read(_END_BYTES))
            file.seek(max(size - _END_BYTES, 0))
            digest.update(file.read(_END_BYTES))
    return digest.hexdigest()


def _version_of(files: Sequence[Path]) -> str:
    """Return a short digest that changes whenever any of the files changes, without reading them in full.

    Programs can restore a file's modification time, but not its status change time. Some file systems have no status
    change time, so the ends of the files count too. They hold a Parquet file's statistics and a gzip file's checksum.
    """
    times = [(path.name, path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files]
    return short_digest(ascii((times, digest_of_ends(files))))


@contextmanager
def cache_job() -> Iterator[None]:
    """Run a command as a user of the cache. At the end, trim the cache and release the entries that were used."""
    cache_limit()  # A bad setting must stop the command before its work, not after.
    with _job_guard:
        _job.commands += 1
    try:
        yield
    finally:
        with _job_guard:
            _job.commands -= 1
            if not _job.commands:
                _end_job()


def note_data_set(path: Path) -> None:
    """Tell the cache that this job uses the data set at `path`, so that trimming during the job spares its entries."""
    with _job_guard:
        _job.data_sets.add(str(path.resolve()))


def noted_data_sets() -> list[Path]:
    """Return the absolute paths of the data sets that the running command has opened."""
    with _job_guard:
        return [Path(path) for path in _job.data_sets]


def list_entries() -> list[Entry]:
    """Return every entry, with the least recently used first."""
    root = cache_folder()
    if not any(_entry_paths(root, kind) for kind in KINDS):
        return []
    with _ledger_locked(root):
        return _measured_entries(root)


def evict(choose: Callable[[list[Entry]], list[Entry]]) -> list[Entry]:
    """Delete the entries that `choose` picks from `list_entries`, unless they are in use. Return those deleted."""
    root = cache_folder()
    with _ledger_locked(root):
        evicted = [entry for entry in choose(_measured_entries(root)) if not entry.in_use]
        for entry in evicted:
            entry.path.rename(entry.path.with_name(f"{_EVICTED}{uuid.uuid4().hex}"))
            shutil.rmtree(_ledger_of(entry.path), ignore_errors=True)
    # Deleting millions of files is slow, so it happens after the ledger is unlocked.
    for kind in KINDS:
        for path in (root / kind).glob(f"{_EVICTED}*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
    return evicted


def size_on_disk(path: Path) -> int:
    """Return the bytes in a file, or in all the files below a folder. Links are not followed."""
    try:
        status = path.lstat()
        return sum(map(size_on_disk, path.iterdir())) if stat.S_ISDIR(status.st_mode) else status.st_size
    except OSError:  # Another job has just renamed the path, or it belongs to another user.
        return 0


def _trim(spared_data_sets: set[str]) -> None:
    """Delete the least recently used entries until the cache fits its limit, or until only needed entries remain."""

    def over_the_limit(entries: list[Entry]) -> list[Entry]:
        excess = sum(entry.size for entry in entries) - cache_limit()
        chosen = []
        for entry in entries:
            if excess > 0 and not entry.in_use and not entry.data_sets & spared_data_sets:
                chosen.append(entry)
                excess -= entry.size
        return chosen

    try:
        evicted = evict(over_the_limit)
    except OSError as error:
        log.warning("Cannot keep the cache within its limit (%s).", error)
        return
    if evicted:
        megabytes = f"{sum(entry.size for entry in evicted) / 1e6:,.1f}"
        log.info("Deleted %s MB of old results from the cache, to keep it within FACENOISE_CACHE_LIMIT.", megabytes)


def _hold(entry: Path) -> None:
    """Mark `entry` as in use until this job ends."""
    with _job_guard:
        if entry in _job.locks:
            return
        # Trim before taking the lock. A locked entry cannot be deleted, so a model's entry that every job uses would
        # otherwise never be evicted. Entries that were last used for this job's data are spared, so that a job that
        # exceeds the limit can resume.
        if _job.data_sets:
            _trim(_job.data_sets)
        with _ledger_locked(entry.parent.parent):
            _ledger_of(entry).mkdir(parents=True, exist_ok=True)
            lock = FileLock(_ledger_of(entry) / f"{uuid.uuid4().hex}.lock", thread_local=False)
            lock.acquire()
            _job.locks[entry] = lock
            _record_use(entry)


def _end_job() -> None:
    """Record the use of this job's entries, trim the cache, and release the entries."""
    root = cache_folder()
    used = [entry for entry in _job.locks if entry.parent.parent == root]
    try:
        if used:
            with suppress(OSError), _ledger_locked(root):
                for entry in used:
                    _record_use(entry)
            _trim(set())
    finally:
        for lock in _job.locks.values():
            lock.release()
        _job.locks.clear()
        _job.data_sets.clear()


def _make_private(root: Path) -> None:
    """Deny other users access to the cache. A folder that also holds the user's own files keeps its permissions."""
    ours = {LEDGER, *DOWNLOADS}
    for kind in KINDS:
        if (root / kind).is_dir() and (_is_private(root / kind) or _make_kind_private(root, kind)):
            ours.add(kind)
    is_shared_by_design = root.stat().st_mode & stat.S_ISVTX  # The sticky bit marks a folder such as /tmp.
    if not (_is_private(root) or is_shared_by_design) and all(path.name in ours for path in root.iterdir()):
        _restrict(root)


def _make_kind_private(root: Path, kind: str) -> bool:
    """Make the entries of one kind private. If their folder holds nothing else, make it private and return True."""
    entries = _entry_paths(root, kind)
    is_all_ours = entries.issuperset((root / kind).iterdir())
    for path in [root / kind] if is_all_ours else entries:
        _restrict(path)
    return is_all_ours


def _is_private(path: Path) -> bool:
    return not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _restrict(path: Path) -> None:
    with suppress(OSError):  # Some file systems have no permissions, and only the owner may change them.
        path.chmod(path.stat().st_mode & _PRIVATE)


@contextmanager
def _ledger_locked(root: Path) -> Iterator[None]:
    """Lock the ledger, so that no other job holds or deletes an entry during the block."""
    (root / LEDGER).mkdir(_PRIVATE, exist_ok=True)
    with _job_guard, FileLock(root / LEDGER / "ledger.lock"):
        yield


def _ledger_of(entry: Path) -> Path:
    return entry.parent.parent / LEDGER / entry.parent.name / entry.name


def _entry_paths(root: Path, kind: str) -> set[Path]:
    folder = root / kind
    listed = {folder / record.name for record in (root / LEDGER / kind).glob("*")}
    matches = (path for pattern in _ENTRY_PATTERNS[kind] for path in folder.glob(pattern))
    recognised = {folder / path.relative_to(folder).parts[0] for path in matches}
    return {path for path in listed | recognised if path.exists() and not path.is_symlink()}


def _measured_entries(root: Path) -> list[Entry]:
    entries = [_measure(path) for kind in KINDS for path in _entry_paths(root, kind)]
    return sorted(entries, key=lambda entry: (entry.last_used, entry.path))


def _measure(entry: Path) -> Entry:
    """Return the size and the state of an entry.

    There may be millions of crops, so a subfolder is measured again only if its modification time has changed.
    """
    record = _read_record(entry)
    last_used = record.get("last_used", entry.stat().st_mtime)
    data_sets = frozenset(record.get("data_sets", ()))
    is_held_here = entry in _job.locks
    in_use = is_held_here or any(map(_is_held, _ledger_of(entry).glob("*.lock")))
    if not entry.is_dir():
        return Entry(entry, size_on_disk(entry), last_used, in_use, data_sets)

    known = record.get("subfolders", {})  # This maps each subfolder's name to its modification time and size.
    subfolders = {}
    size = 0
    for part in entry.iterdir():
        with suppress(FileNotFoundError):  # A running job may rename it.
            if part.is_dir():
                modified = part.stat().st_mtime_ns
                known_time, known_size = known.get(part.name, (None, 0))
                # Another job that is still writing will measure its entry when it ends.
                is_known = known_time == modified or (in_use and not is_held_here)
                subfolders[part.name] = [known_time, known_size] if is_known else [modified, size_on_disk(part)]
            else:
                size += size_on_disk(part)
    if subfolders != known:
        _write_record(entry, record | {"last_used": last_used, "subfolders": subfolders})
    size += sum(subfolder_size for _, subfolder_size in subfolders.values())
    return Entry(entry, size, last_used, in_use, data_sets)


def _is_held(lock_file: Path) -> bool:
    """Return whether a running job holds the lock. If not, delete the lock file."""
    try:
        with FileLock(lock_file, timeout=0):
            pass
    except Timeout:
        return True
    lock_file.unlink(missing_ok=True)
    return False


def _record_use(entry: Path) -> None:
    _write_record(entry, _read_record(entry) | {"last_used": time.time(), "data_sets": sorted(_job.data_sets)})


def _read_record(entry: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((_ledger_of(entry) / "record.json").read_bytes()))
    except (OSError, ValueError):
        return {}


def _write_record(entry: Path, record: dict[str, Any]) -> None:
    with suppress(OSError):  # A lost record costs only a new measurement, and a full disk must not prevent trimming.
        _ledger_of(entry).mkdir(parents=True, exist_ok=True)
        (_ledger_of(entry) / "record.json").write_text(json.dumps(record))
