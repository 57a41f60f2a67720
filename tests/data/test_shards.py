"""Shards that the formats' own libraries wrote."""

import json
import pickle

import pytest
from coded_faces import photo
from helpers import read_all, write

import facenoise
from facenoise import UserError
from facenoise.data.formats.sources import open_crops

webdataset = pytest.importorskip("webdataset")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

LABELS = [10, 2, 7, 2, 10, 2]
IMAGES = [photo(label, i) for i, label in enumerate(LABELS)]


def write_tars(folder, fields, pattern="faces-%03d.tar"):
    with webdataset.ShardWriter(str(folder / pattern), maxcount=4, verbose=0) as shards:
        for i, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
            shards.write({"__key__": f"some/{i}", "png": image, **fields(label)})
    return folder


def write_table(path, /, metadata=None, **columns):
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.table(columns, metadata=metadata), path, row_group_size=4)
    return path


def labels_after_packing(source, out):
    assert facenoise.inspect(source)["classes"] == 3
    facenoise.pack(source, out)
    data = open_crops(out)
    by_image = dict(zip(read_all(data), data.classes[data.labels].tolist(), strict=True))
    return [by_image[image] for image in IMAGES], data


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (lambda label: {"cls": label}, "faces-%03d.tar"),
        (lambda label: {"json": {"identity": label, "gender": "f"}}, "%d.tar.gz"),
        (lambda label: {"cls": label, "txt": "a caption", "pyd": {"never": "unpickled"}}, "%d.tar"),
    ],
)
def test_webdataset(tmp_path, fields, pattern, monkeypatch):
    write_tars(tmp_path, fields, pattern)
    monkeypatch.delattr(pickle, "loads")
    labels, data = labels_after_packing(tmp_path, tmp_path / "records")
    assert labels == list(map(str, LABELS))
    assert (data.classes.tolist(), data.images.source_name(0)) == (["2", "7", "10"], "some/1.png")


def test_parquet_of_bytes(tmp_path):
    table = write_table(tmp_path / "faces.parquet", jpg=IMAGES, split=["train"] * 6, person_id=LABELS)
    assert labels_after_packing(table, tmp_path / "records")[0] == list(map(str, LABELS))


def test_hugging_faces_parquet_gives_its_training_split_with_names(tmp_path):
    names = [f"name {i}" for i in range(11)]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})}
    images = [{"bytes": image, "path": f"{i}.png"} for i, image in enumerate(IMAGES)]
    for name, part in (("train-00000-of-00002", slice(3)), ("train-00001-of-00002", slice(3, 6)), ("test-0", slice(1))):
        write_table(tmp_path / f"data/{name}.parquet", metadata, image=images[part], label=LABELS[part])
    labels, data = labels_after_packing(tmp_path, tmp_path / "records")
    assert (labels, len(data)) == ([names[label] for label in LABELS], 6)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": IMAGES, "name": list("abcdef"), "gender": list("fmfmfm")}, "could: 'name', 'gender'"),
        ({"image": IMAGES, "label": [*LABELS[:5], None]}, "#5, the label '' stands for a missing value"),
        ({"image": IMAGES, "label": [-1] * 6}, "not a whole number"),
        ({"image": IMAGES, "label": [[1, 2]] * 6}, "is no name or number"),
        ({"path": list("abcdef"), "label": LABELS}, "one column of images"),
        ({"image": [*IMAGES[:5], None], "label": LABELS}, "has no image"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        facenoise.inspect(write_table(tmp_path / "faces.parquet", **columns))


@pytest.mark.parametrize("kept", [-100, 3000, 1024])
def test_a_cut_shard_is_refused(tmp_path, kept):
    write_tars(tmp_path, lambda label: {"cls": label})
    for path in (tmp_path / "faces-001.tar", write_table(tmp_path / "t/faces.parquet", image=IMAGES, label=LABELS)):
        write(path, path.read_bytes().rstrip(b"\0")[:kept])
        with pytest.raises(UserError, match="is cut"):
            facenoise.inspect(path.parent)
