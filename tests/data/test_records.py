import hashlib
import io
import json
import logging
import os

import numpy as np
import pytest
import torch
from helpers import picture, read_all, snapshot, write, write_rec
from hypothesis import given
from hypothesis import strategies as st

from facenoise import UserError
from facenoise.caching import cache_folder, cache_job
from facenoise.data.formats import record_index, records
from facenoise.data.formats.opening import open_dataset
from facenoise.data.formats.recordio import MAGIC_BYTES, frame_record, read_record
from facenoise.data.images import decode
from facenoise.data.loading.loader import ImageLoader

LAYOUTS = ["indexed", "indexed_header_last", "flat", "flat_vector_labels", "flat_sparse_keys", "split_records"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mxnet_samples_read_as_mxnet_reads_them(shared, layout):
    expected = json.loads((shared / "recordio/expected.json").read_text())[layout]
    data = open_dataset(shared / "recordio" / layout)
    assert data.images.keys.tolist() == [row["key"] for row in expected]
    assert data.classes[data.labels].tolist() == [str(row["label"]) for row in expected]
    for encoded, row in zip(read_all(data), expected, strict=True):
        assert hashlib.sha256(encoded).hexdigest() == row["sha256"]
        assert decode(encoded).mean((0, 1)) == pytest.approx(row["mean_rgb"], abs=0.5)


@pytest.mark.parametrize("layout", ["flat", "split_records"])
def test_we_write_the_bytes_that_mxnet_writes(shared, layout):
    data = open_dataset(shared / "recordio" / layout)
    ours = map(frame_record, data.images.keys.tolist(), data.labels.tolist(), read_all(data))
    assert b"".join(ours) == (shared / "recordio" / layout / "train.rec").read_bytes()


@given(st.lists(st.binary(max_size=9) | st.just(MAGIC_BYTES), max_size=8), st.booleans())
def test_any_payload_survives_framing(pieces, vector):
    payload = b"".join(pieces)
    file = io.BytesIO(frame_record(3, [7.0, 1.0] if vector else 7.0, payload))
    assert read_record(file, 0) == (7.0, payload)
    assert file.read() == b""


def test_index_records_never_reach_the_loader(tmp_path):
    records.write_records(tmp_path, [(picture((20 * i, 0, 0)), "abc"[i // 4], str(i)) for i in range(12)])
    assert len((tmp_path / "train.idx").read_text().splitlines()) == 16
    data = open_dataset(tmp_path)
    loader = ImageLoader(data.images, torch.device("cpu"))
    ((ids, images),) = loader.load([np.arange(len(data))])
    assert data.classes[data.labels[ids]].tolist() == list("aaaabbbbcccc")
    assert (127.5 * images[:, 0].mean((1, 2)) + 127.5).tolist() == pytest.approx(range(0, 240, 20), abs=2)
    with (tmp_path / "train.rec").open("rb") as file:
        assert read_record(file, 0) == (13, b"")  # arcface_torch reads the end of the images from here.


@pytest.mark.parametrize("end", [5, 2**24, 2**24 + 1, 2**24 + 3, 17_091_659, 2**25 + 7])
def test_the_stored_end_is_exact_in_float32_and_never_too_high(end):
    stored = records._round_down(end)
    assert float(np.float32(stored)) == stored <= end < stored + np.spacing(np.float32(stored)).item() + 1e-3


@pytest.mark.parametrize(("keys", "vector"), [(range(1, 9), False), ((5, 9, 20), False), (range(3), True)])
def test_home_made_files_load_in_full(tmp_path, keys, vector):
    data = open_dataset(write_rec(tmp_path, [(k, [k % 2, 9] if vector else k % 2, picture()) for k in keys]))
    assert data.images.keys.tolist() == list(keys)
    assert data.labels.tolist() == [key % 2 for key in keys]


@pytest.mark.parametrize("labels", [(1, 2, 3), (0, 7, 1000)])
def test_labels_are_remapped(tmp_path, labels):
    write(tmp_path / "property", "4,112,112")
    data = open_dataset(write_rec(tmp_path, [(k, label, picture()) for k, label in enumerate(labels)]))
    assert data.labels.tolist() == [0, 1, 2]
    assert data.classes.tolist() == list(map(str, labels))
    assert "declares 4 classes" in data.faults[0]


@pytest.mark.parametrize("label", [2.5, -1, float("nan"), float("inf")])
def test_a_label_that_is_no_class_is_refused(tmp_path, label):
    with pytest.raises(UserError, match="key 4 has the label"):
        open_dataset(write_rec(tmp_path, [(3, 0, picture()), (4, label, picture())]))


@pytest.fixture
def folder(tmp_path):
    return write_rec(tmp_path / "set", [(k, k % 2, picture((9 * k, 0, 0)) + bytes(k)) for k in range(6)])


@pytest.mark.parametrize("keep", [0, 3, 10, 2000, -5])
def test_a_cut_file_is_named_with_key_and_offset(folder, keep):
    kept = (folder / "train.rec").read_bytes()[:keep]
    write(folder / "train.rec", kept)
    key, offset = max(row for row in np.loadtxt(folder / "train.idx", int).tolist() if row[1] <= len(kept))
    with pytest.raises(UserError, match=rf"train\.rec: the record with key {key} at offset {offset} runs past the end"):
        open_dataset(folder)


def test_an_index_of_another_file_is_refused(folder, tmp_path):
    other = write_rec(tmp_path / "other", [(k, 0, bytes(100)) for k in range(6)])
    write(folder / "train.idx", (other / "train.idx").read_bytes())
    with pytest.raises(UserError, match=r"key 1 at offset 132 does not start with the RecordIO magic"):
        open_dataset(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[:4], "bytes follow it"),
        (lambda lines: [*lines[:4], "4"], "is cut or is not a record index"),
        (lambda lines: [], "has no lines"),
        (lambda lines: [*lines, lines[0]], "listed twice"),
        (lambda lines: [*lines[:5], "0" + lines[5][1:]], "shares its key"),
    ],
)
def test_a_damaged_index_is_refused(folder, change, message):
    write(folder / "train.idx", "\n".join(change((folder / "train.idx").read_text().splitlines())))
    with pytest.raises(UserError, match=message):
        open_dataset(folder)


@pytest.mark.parametrize("name", ["train.idx", "train.rec"])
def test_a_missing_half_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        open_dataset(folder)


def test_offsets_past_4_gib(tmp_path):
    with (tmp_path / "train.rec").open("wb") as file:  # The file is sparse, so it takes no space.
        file.write(frame_record(0, 0, b"near"))
        file.seek(5 << 30)
        file.write(frame_record(1, 1, b"far"))
    write(tmp_path / "train.idx", f"\ufeff0\t0\r\n\r\n1\t{5 << 30}\r\n")
    assert read_all(open_dataset(tmp_path)) == [b"near", b"far"]


def test_the_scan_is_cached_outside_the_data_until_the_data_changes(folder, monkeypatch):
    scans = []
    scan = record_index._scan
    monkeypatch.setattr(record_index, "_CACHE_FROM", 0)
    monkeypatch.setattr(record_index, "_scan", lambda *paths: scans.append(1) or scan(*paths))
    before = snapshot(folder)
    assert open_dataset(folder).fingerprint() == open_dataset(folder).fingerprint()
    assert len(scans) == 1
    assert snapshot(folder) == before

    next(cache_folder().rglob("*.npz")).write_bytes(b"PK\x03\x04 damaged")
    assert len(open_dataset(folder)) == 6
    assert len(open_dataset(write_rec(folder, [(0, 0, picture())]))) == 1


def test_an_unwritable_cache_is_only_a_warning(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(record_index, "_CACHE_FROM", 0)
    monkeypatch.setattr(logging.getLogger("facenoise"), "propagate", True)
    monkeypatch.setenv("FACENOISE_CACHE", str(write(tmp_path / "a file", "")))
    assert open_dataset(folder).labels.tolist() == [0, 1] * 3
    assert "Set FACENOISE_CACHE to a writable folder" in caplog.text


def test_a_relabelled_file_of_the_same_size_and_time_is_scanned_again(tmp_path, monkeypatch):
    monkeypatch.setattr(record_index, "_CACHE_FROM", 0)

    def classes(label):  # The change is far from both ends of the file.
        write_rec(tmp_path, [(0, 0, bytes(100_000)), (1, label, picture()), (2, 0, bytes(100_000))])
        for path in tmp_path.iterdir():
            os.utime(path, ns=(0, 0))
        with cache_job():
            return open_dataset(tmp_path).classes.tolist()

    assert [classes(1), classes(2)] == [["0", "1"], ["0", "2"]]
    assert len(list(cache_folder().rglob("*.npz"))) == 1


def test_a_standard_folder_opens_whatever_lies_beside_its_records(folder):
    for name in ("lfw.bin", "train.lst", "val.rec", "val.idx", "lfw/data/0.blp", "@eaDir/a/1.jpg", "@eaDir/b/1.jpg"):
        write(folder / name, "other")
    write(folder / "label_map.json", '{"0": "from another tool"}')
    assert open_dataset(folder).classes.tolist() == ["0", "1"]
