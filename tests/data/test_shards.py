"""Tests the shard readers on files that each format's own library wrote."""

import io
import json
import os
import pickle
import random
import tarfile

import pytest
from coded_faces import photo
from helpers import read_all, write, write_rec

import facenoise
from facenoise import UserError
from facenoise.caching import cache_folder
from facenoise.data.formats.opening import open_dataset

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
    data = open_dataset(out)
    by_image = dict(zip(read_all(data), data.classes[data.labels].tolist(), strict=True))
    return [by_image[image] for image in IMAGES], data


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (lambda label: {"cls": label}, "faces-%03d.tar"),
        (lambda label: {"json": {"identity": label, "gender": "f"}}, "%d.tar.gz"),
        (lambda label: {"cls": label, "txt": "a caption", "pyd": {"never": "unpickled"}}, "%d.tar"),
        (lambda label: {"cls": label, "json": {"label": "real"}}, "shard%d.tar"),
        (lambda label: {"txt": str(label)}, "%d.tar"),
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
        ({"image": IMAGES, "label": [[1, 2]] * 6}, "neither a name nor a number"),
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


def write_members(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def members(labels=LABELS, suffix="cls"):
    pairs = (((f"{i}.png", IMAGES[i % 6]), (f"{i}.{suffix}", str(label).encode())) for i, label in enumerate(labels))
    return [member for pair in pairs for member in pair]


def write_shard(path):
    if path.suffix == ".parquet":
        return write_table(path, image=IMAGES, label=LABELS)
    return write_members(path, members())


def labels_of(source):
    data = open_dataset(source)
    return data.classes[data.labels].tolist()


@pytest.mark.parametrize(
    "names",
    [
        ("ms1mv2-0000.tar", "ms1mv3-0000.tar"),
        ("ms1mv2.tar", "ms1mv3.tar"),
        ("faces-2023-000.tar", "faces-2024-000.tar"),
        ("train-0.tar", "train-0.parquet"),
        ("train-0.tar", "extra-0.tar"),
        ("unconstrained-0.tar", "test-0.tar"),
        ("train-0.parquet", "data/train-1.parquet"),
        ("train-00000-of-00001.parquet", "train-00000-of-00002.parquet"),
    ],
)
def test_several_sets_are_refused_by_name(tmp_path, names):
    for name in names:
        write_shard(tmp_path / name)
    with pytest.raises(UserError, match="several sets") as error:
        open_dataset(tmp_path)
    assert all(name[:6] in str(error.value) for name in names)
    assert len(open_dataset(tmp_path / names[0])) == 6


@pytest.mark.parametrize(
    ("used", "unused"),
    [
        (("ms1mv3-0000.tar", "ms1mv3-0001.tar"), ()),
        (("glint360k-112x112-1.tar", "glint360k-112x112-2.tar"), ()),
        (("at-0.tar", "at-5000.tar"), ()),
        (("train-1-of-2.tar", "train-2-of-2.tar"), ("val-1-of-1.tar",)),
        ([f"part-0000{i}-1b4e28ba-2fa1-11d2-883f-0016d3cca427-c000.lz4.parquet" for i in (0, 1)], ()),
        (
            (
                "data/train-00000-of-00002-0123456789abcdef.parquet",
                "data/train-00001-of-00002-1234567890123456.parquet",
            ),
            ("data/lfw-00000-of-00001-fedcba9876543210.parquet",),
        ),
    ],
)
def test_the_shards_of_one_set_are_read_together(tmp_path, used, unused):
    for name in (*used, *unused):
        write_shard(tmp_path / name)
    for name in ("README.md", "assets/a/teaser.png", "assets/b/chart.png", "images/sample.png", "faces-0.idx"):
        write(tmp_path / name, IMAGES[0])
    write_table(tmp_path / "metadata.parquet", key=LABELS)
    data = open_dataset(tmp_path)
    assert (len(data), data.faults) == (12, ())


@pytest.mark.parametrize(
    ("pattern", "numbers", "missing"),
    [
        ("train-{:05}-of-00003.parquet", (0, 2), 1),
        ("train-{:05}-of-00003.parquet", (0, 1), 2),
        ("a-{:03}.tar", (0, 2), 1),
    ],
)
def test_a_missing_shard_is_named(tmp_path, pattern, numbers, missing):
    shards = [write_shard(tmp_path / pattern.format(number)) for number in numbers]
    for _ in ("copied", "from the cache"):
        data = open_dataset(tmp_path)
        assert len(data) == 12
        assert f"1 of 3, such as {pattern.format(missing)}." in data.faults[0]
    assert open_dataset(shards[0]).faults == ()


def test_two_uploads_of_one_shard_are_refused(tmp_path):
    for digit in "ab":
        write_shard(tmp_path / f"train-00000-of-00001-{digit * 16}.parquet")
    with pytest.raises(UserError, match="two versions of one shard"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "kinds",
    [
        ("sample.parquet", "class folders"),
        ("faces.tar", "class folders"),
        ("train.rec", "class folders"),
        ("train.rec", "sample.parquet"),
        ("train.rec", "other.rec"),
    ],
)
def test_a_folder_that_reads_in_two_ways_is_refused(tmp_path, kinds):
    for kind in kinds[::-1]:
        if kind == "class folders":
            for person in "ab":
                write(tmp_path / f"images/{person}/1.png", IMAGES[0])
        elif kind.endswith(".rec"):
            write_rec(tmp_path, [(0, 0, IMAGES[0])])
            for suffix in (".rec", ".idx"):
                (tmp_path / f"train{suffix}").rename((tmp_path / kind).with_suffix(suffix))
        else:
            write_shard(tmp_path / kind)
    with pytest.raises(UserError, match="several sets") as error:
        open_dataset(tmp_path)
    assert all(kind in str(error.value) for kind in kinds)


def test_a_table_without_images_does_not_hide_class_folders(tmp_path):
    write_table(tmp_path / "metadata.parquet", file_name=["a/1.png"], label=["a"])
    with pytest.raises(UserError, match="one column of images"):
        open_dataset(tmp_path)
    for person in "ab":
        write(tmp_path / person / "1.png", IMAGES[0])
    assert labels_of(tmp_path) == ["a", "b"]


def test_celebas_column_is_found_and_any_other_can_be_named(tmp_path):
    flags = [True, False] * 3
    assert labels_of(write_table(tmp_path / "a.parquet", image=IMAGES, Bald=flags, celeb_id=LABELS)) == labels_of(
        write_table(tmp_path / "b.parquet", image=IMAGES, Bald=flags, who=LABELS)
    )
    folder = write_table(tmp_path / "set/0.parquet", image=IMAGES, who=LABELS, camera=list("xxxyyy")).parent
    with pytest.raises(UserError, match=f"give the data as {folder}::COLUMN"):
        facenoise.inspect(folder)
    assert labels_after_packing(f"{folder}::who", tmp_path / "records")[0] == list(map(str, LABELS))
    assert facenoise.inspect(f"{folder}/::Camera")["classes"] == 2
    with pytest.raises(UserError, match="Did you mean 'who'"):
        facenoise.inspect(f"{folder}::woh")
    with pytest.raises(UserError, match="Only lists and shards have columns"):
        facenoise.inspect(f"{tmp_path}/records::who")


def test_an_attribute_called_label_does_not_win_over_the_person(tmp_path):
    table = write_table(tmp_path / "a.parquet", image=IMAGES, label=["real", "fake"] * 3, identity=list("abcdee"))
    with pytest.raises(UserError, match="either 'label' or 'identity'"):
        open_dataset(table)
    assert facenoise.inspect(f"{table}::identity")["classes"] == 5


@pytest.mark.parametrize(
    "captions", [["a photo of a man", "A woman smiling"] * 3, ["Jo with her dog"] * 6, [f"x{i}" for i in range(100)]]
)
def test_captions_are_not_identities(tmp_path, captions):
    with pytest.raises(UserError, match="only 'txt' could have the person, but"):
        open_dataset(write_members(tmp_path / "a.tar", members(captions, "txt")))


def test_long_names_are_not_captions(tmp_path):
    names = ["Luiz Inacio Lula da Silva", "Anne of Cleves", "An Hyo-jin", "jo van der berg"]
    assert labels_of(write_members(tmp_path / "a.tar", members(names, "txt"))) == names


def test_a_sample_without_its_label_does_not_fall_back_on_its_caption(tmp_path):
    shard = write_members(tmp_path / "a.tar", [*members()[:-1], ("5.txt", b"smiling")])
    with pytest.raises(UserError, match="the sample 5 has no 'cls'"):
        open_dataset(shard)


def test_a_tar_in_any_order_is_read(tmp_path):
    shuffled = [*members(), ("README.txt", b"Faces"), ("._0.png", b"from macOS")]
    random.Random(0).shuffle(shuffled)
    data = open_dataset(write_members(tmp_path / "a.tar", shuffled))
    found = dict(zip(read_all(data), data.classes[data.labels].tolist(), strict=True))
    assert found == dict(zip(IMAGES, map(str, LABELS), strict=True))


def test_a_hard_link_in_a_tar_is_a_sample(tmp_path):
    for name, content in members():
        write(tmp_path / "files" / name, content)
    for suffix in ("png", "cls"):
        os.link(tmp_path / f"files/0.{suffix}", tmp_path / f"files/6.{suffix}")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "files", ".")
    assert labels_of(tmp_path / "a.tar") == list(map(str, [*LABELS, LABELS[0]]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tar", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tar", lambda tar: tar(members()) * 2, "joined from several shards"),
        ("a.tar", lambda tar: tar(members(["{"], "json")), r"0\.json is not valid JSON"),
        ("a.tar", lambda tar: tar([("0.png", IMAGES[0]), ("0.cls", "Zoë".encode("latin-1"))]), "not saved as UTF-8"),
        ("a.tar", lambda tar: tar([*members(), ("9.cls", b"1")]), "a label but no image"),
    ],
)
def test_the_advice_fits_the_cause(tmp_path, name, content, message):
    write(tmp_path / "set" / name, content(lambda files: write_members(tmp_path / "made.tar", files).read_bytes()))
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / "set")


def test_a_shard_that_changes_with_the_same_size_and_time_replaces_its_copy(tmp_path):
    def write_labelled(label):  # The change is far from both ends of the file.
        padding = [(f"{end}.bin", bytes(100_000)) for end in "ab"]
        os.utime(write_members(tmp_path / "a.tar", [padding[0], *members([1, 1, label]), padding[1]]), ns=(0, 0))
        return facenoise.inspect(tmp_path)["classes"]

    assert [write_labelled(1), write_labelled(2), write_labelled(1)] == [1, 2, 1]
    assert len(list(cache_folder().rglob("train.rec"))) == 1


def test_a_damaged_copy_is_made_again(tmp_path):
    open_dataset(write_shard(tmp_path / "a.parquet"))
    (copy,) = cache_folder().rglob("train.rec")
    write(copy, copy.read_bytes()[:-100] + bytes(100))
    assert read_all(open_dataset(tmp_path / "a.parquet")) == IMAGES
