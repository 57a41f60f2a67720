import pickle
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import snapshot, write

import facenoise
from facenoise import UserError, caching
from facenoise.caching import cache_folder, cache_job, cache_subfolder, note_data_set

RELEASED_FILES = [
    f"crops/{'a' * 16}/123/1.jpg",
    f"embeddings/{'b' * 24}-raw/checksums",
    f"shards/{'c' * 24}/train.rec",
    f"records/{'d' * 64}.npz",
    f"trials/{'e' * 64}",
]
USERS_FILES = ["notes.txt", "models/w600k_r50.onnx", "cifar/batch", "crops/alice/1.jpg", f"crops/{'f' * 16}/1.jpg"]


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setenv("FACENOISE_CACHE_LIMIT", "2.5 kB")


def job(entry, size=1000, data_set=None, file="rows"):
    """Use an entry as a command would. Return the files that it already held."""
    with cache_job():
        if data_set:
            note_data_set(Path(data_set))
        folder = cache_subfolder("embeddings", entry)
        found = sorted(path.name for path in folder.iterdir())
        write(folder / file, bytes(size))
    return found


def entries():
    return sorted(path.name for path in (cache_folder() / "embeddings").iterdir())


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def is_open_to_others(file):
    folders = (folder for folder in file.parents if folder.is_relative_to(cache_folder()))
    return mode(file) & stat.S_IROTH and all(mode(folder) & stat.S_IXOTH for folder in folders)


def test_the_least_recently_used_entry_goes_first():
    for entry in "abac":
        job(entry)
    assert entries() == ["a", "c"]


def test_a_job_above_the_limit_keeps_its_results_until_other_data_needs_the_room():
    assert job("model", 9000, "huge", "first half") == []
    assert job("model", 9000, "huge", "second half") == ["first half"]
    assert job("model", 10, "small") == []
    assert facenoise.cache()["bytes"] == 10


def test_what_another_process_uses_stays_until_it_is_killed():
    code = (
        "from facenoise.caching import cache_subfolder\n"
        "(cache_subfolder('embeddings', 'theirs') / 'rows').write_bytes(bytes(9000))\n"
        "print(flush=True)\n"
        "input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        job("mine")
        assert facenoise.cache(clear=True)["kinds"]["embeddings"] == {"entries": 1, "bytes": 9000, "in_use": 1}
        other.kill()
    job("mine")
    assert entries() == ["mine"]


def test_only_the_folders_of_crops_that_changed_are_walked_again(monkeypatch):
    def add(name):
        with cache_job():
            write(cache_subfolder("crops", "detector") / name, bytes(100))

    add("000/old.jpg")
    measured = []
    size_on_disk = caching.size_on_disk
    monkeypatch.setattr(caching, "size_on_disk", lambda path: measured.append(path.name) or size_on_disk(path))
    add("001/new.jpg")
    assert facenoise.cache()["kinds"]["crops"]["bytes"] == 200
    assert measured == ["001", "new.jpg"]


def test_clearing_deletes_only_what_is_ours():
    for name in RELEASED_FILES + USERS_FILES:
        write(cache_folder() / name, "12345")
    job("new", 5)
    assert facenoise.cache(clear=True, kind="trials")["freed"] == 5
    result = facenoise.cache(clear=True)
    assert (result["freed"], result["bytes"], result["downloads"]) == (25, 0, 10)
    assert {str(path) for path in snapshot(cache_folder()) if caching.LEDGER not in path.parts} == set(USERS_FILES)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_cache_becomes_private_but_the_users_own_files_do_not(is_shared):
    theirs = [write(cache_folder() / name, "mine") for name in USERS_FILES if is_shared]
    ours = [write(cache_folder() / name, "face") for name in RELEASED_FILES]
    for path in (cache_folder(), *cache_folder().rglob("*")):
        path.chmod(0o755)
    ours.append(write(cache_subfolder("crops", "new") / "1.jpg", "face"))
    assert not any(map(is_open_to_others, ours))
    assert all(map(is_open_to_others, theirs))
    assert mode(cache_folder()) == (0o755 if is_shared else 0o700)


def test_looking_makes_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "absent"))
    assert facenoise.cache(clear=True)["bytes"] == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("given", "limit"), [("0", 0), ("500MB", 5e8), ("1.5t", 1.5e12), ("", 2e10)])
def test_the_limit(monkeypatch, given, limit):
    monkeypatch.setenv("FACENOISE_CACHE_LIMIT", given)
    assert facenoise.cache()["limit"] == limit


@pytest.mark.parametrize("given", ["50", "-1GB", "lots"])
def test_an_unclear_limit_stops_a_command_at_once(monkeypatch, given):
    monkeypatch.setenv("FACENOISE_CACHE_LIMIT", given)
    with pytest.raises(UserError, match="a size with a unit"):
        facenoise.inspect("anything")


def test_a_command_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(facenoise.inspect)) is facenoise.inspect
