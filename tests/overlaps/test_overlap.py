import json
import pickle
import shutil

import pytest
from coded_faces import photo, records_of, write_people
from helpers import read_all, write
from launch import assert_succeeded, ranks
from simulated_cuda import simulated_cuda

import facenoise
from facenoise import UserError
from facenoise.data.formats.opening import open_crops

HOSTILE = "=<img src=x onerror=alert(1)>"
A = {f"a{i:02d}": i for i in range(30)} | {"Kim": 30}
B = {"b00": 0, "b01": 1, "007": 2, HOSTILE: 3, "Kim": 100} | {f"b{i}": i for i in range(101, 120)}
SHARED = {("a00", "b00"), ("a01", "b01"), ("a02", "007"), ("a03", HOSTILE)}


@pytest.fixture(scope="module")
def compared(reader, tmp_path_factory):
    """Two sets with the `SHARED` people and one shared picture, and their overlap. Read only.

    A third of a00's and of b01's images are of strangers, and b101 holds a stray photo of a05.
    """
    root = tmp_path_factory.mktemp("compared")
    write_people(root / "a", A)
    write_people(root / "b", B, range(10, 16))
    for number in range(3):
        write(root / f"a/a00/wrong{number}.png", photo(200 + number, 0))
        write(root / f"b/b01/wrong{number}.png", photo(300 + number, 0))
    write(root / "b/b101/stray.png", photo(5, 50))
    write(root / "b/b00/copy.png", photo(0, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACENOISE_CACHE", str(root / "cache"))
        facenoise.overlap(root / "a", root / "b", model=reader, out=root / "overlap")
    return root


@pytest.fixture
def editable(compared, tmp_path):
    return shutil.copytree(compared / "overlap", tmp_path / "overlap")


def pairs_in(summary):
    return {(row["a"], row["b"]) for row in summary["people"]}


def labels_by_image(records):
    data = open_crops(records)
    return dict(zip(read_all(data), data.classes[data.labels].tolist(), strict=True))


def test_it_finds_the_shared_people_and_pictures_despite_wrong_labels(compared):
    summary = json.loads((compared / "overlap/overlap.json").read_text())
    assert pairs_in(summary) == SHARED
    assert all(0.8 < row["score"] < 1.2 for row in summary["people"])
    (copy,) = records_of(compared / "overlap/duplicates.csv")
    assert (copy["a_path"], copy["b_path"]) == ("a00/1.png", "b00/copy.png")


def test_the_simulated_gpu_finds_the_same_people_and_strays(compared, reader, tmp_path):
    with simulated_cuda():
        summary = facenoise.overlap(compared / "a", compared / "b", model=reader, out=tmp_path / "overlap")
    assert (pairs_in(summary), summary["strays"]) == (SHARED, 1)


def test_names_stay_text(compared):
    assert "<img src=x" not in (compared / "overlap/report.html").read_text()
    assert f"'{HOSTILE}" in (compared / "overlap/people.csv").read_text()


def test_sets_with_nobody_in_common(compared, reader, tmp_path):
    other = write_people(tmp_path / "other", {f"c{i}": i for i in range(500, 520)})
    summary = facenoise.overlap(compared / "a", other, model=reader, out=tmp_path / "overlap")
    assert (summary["people"], summary["duplicates"], summary["reliable"]) == ([], 0, True)


def test_a_set_shares_everybody_with_itself(compared, reader, tmp_path):
    summary = facenoise.overlap(compared / "a", compared / "a", model=reader, out=tmp_path / "overlap")
    assert pairs_in(summary) == {(name, name) for name in A}


def test_a_bin_has_its_people_left_out(compared, reader, tmp_path):
    people = [4, 5, *range(400, 428)]
    images = [photo(person, number) for person in people for number in (20, 21)]
    images += [photo(person, 22) for person in [6, *range(600, 659)]]
    benchmark = write(tmp_path / "test.bin", pickle.dumps((images, [True] * 30 + [False] * 30)))
    summary = facenoise.overlap(compared / "a", benchmark, model=reader, out=tmp_path / "overlap")
    assert {row["a"] for row in summary["people"]} == {"a04", "a05", "a06"}
    facenoise.pack(compared / "a", tmp_path / "records", overlap=tmp_path / "overlap")
    assert set(A) - set(open_crops(tmp_path / "records").classes) == {"a04", "a05", "a06"}


@pytest.mark.parametrize(("side", "names"), [("a", A), ("b", B)])
def test_either_set_can_lose_the_others_people(compared, tmp_path, side, names):
    facenoise.pack(compared / side, tmp_path / "records", overlap=compared / "overlap")
    assert set(names) - set(open_crops(tmp_path / "records").classes) == {pair["ab".index(side)] for pair in SHARED}
    changes = records_of(tmp_path / "records/changes.csv")
    strays = [row["path"] for row in changes if row["reason"] != "the person is in the other set"]
    assert strays == {"a": [], "b": ["b101/stray.png"]}[side]


def test_a_near_miss_is_left_out_by_default_but_never_merged(compared, editable, tmp_path, caplog):
    write(editable / "people.csv", "a,b,same\na00,b00,yes\na10,b110,Maybe\na11,b111,no\n")
    with caplog.at_level("INFO", "facenoise"):
        facenoise.pack(compared / "a", tmp_path / "without", overlap=editable)
    assert set(A) - set(open_crops(tmp_path / "without").classes) == {"a00", "a10"}
    assert "left out as near misses: 1." in caplog.text
    facenoise.pack(compared / "a", tmp_path / "merged", overlap=editable, merge=compared / "b")
    assert labels_by_image(tmp_path / "merged")[photo(110, 10)] == "b110"


@pytest.mark.parametrize("with_audit", [False, True])
def test_the_other_sets_people_are_left_out_of_flooded_and_contested_folders(compared, reader, tmp_path, with_audit):
    crawl = shutil.copytree(compared / "a", tmp_path / "crawl")
    write_people(crawl, {"a20": 1}, range(30, 42))
    write_people(crawl, {"a21": 110}, range(30, 35))
    facenoise.overlap(crawl, compared / "b", model=reader, out=tmp_path / "overlap")
    audit = tmp_path / "audit" if with_audit else None
    if audit:
        assert facenoise.audit(crawl, model=reader, out=audit)["new_identities"] == 1
    facenoise.pack(crawl, tmp_path / "records", overlap=tmp_path / "overlap", audit=audit)
    labels = labels_by_image(tmp_path / "records")
    assert not {photo(person, number) for person in (1, 110) for number in range(42)} & labels.keys()
    assert [labels[photo(person, 0)] for person in (20, 21)] == ["a20", "a21"]


def test_a_merge_has_one_label_for_each_person(compared, tmp_path):
    options = {"overlap": compared / "overlap", "merge": compared / "b", "drop_duplicates": True}
    counts = facenoise.pack(compared / "a", tmp_path / "records", **options)
    assert (counts["classes"], counts["dropped"]) == (len(A) + len(B) - len(SHARED), 1)
    labels = labels_by_image(tmp_path / "records")
    for person in {*A.values(), *B.values()}:
        assert len({labels[image] for number in (0, 10) if (image := photo(person, number)) in labels}) == 1
    assert labels[photo(2, 10)] == "a02"
    assert (labels[photo(30, 0)], labels[photo(100, 10)]) == ("Kim", "Kim (2)")


def test_an_audit_and_a_merge_apply_together(compared, reader, tmp_path):
    facenoise.audit(compared / "a", model=reader, out=tmp_path / "audit")
    options = {"audit": tmp_path / "audit", "overlap": compared / "overlap", "merge": compared / "b"}
    assert facenoise.pack(compared / "a", tmp_path / "records", **options)["dropped"] == 3
    assert photo(200, 0) not in labels_by_image(tmp_path / "records")


@pytest.mark.parametrize(
    "table",
    [
        "a,b,same\na00,b00,no\na02,007,yes\nKim,Kim,yes\n",
        "\ufeffSame;A;B\r\nNO;a00;b00\r\n;;\r\nYes;A02;7\r\nTRUE;kim;KIM\r\n",
    ],
)
def test_edits_are_obeyed_however_they_are_saved(compared, editable, tmp_path, table):
    write(editable / "people.csv", table)
    facenoise.pack(compared / "a", tmp_path / "records", overlap=editable, merge=compared / "b")
    labels = labels_by_image(tmp_path / "records")
    assert [labels[photo(person, 10)] for person in (0, 1, 2, 100)] == ["b00", "b01", "a02", "Kim"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a,b,same\na00,b00,\n", "same is yes, no or maybe"),
        ("a,b,same\na00,b00,perhaps\n", "same is yes, no or maybe"),
        ("a,b,same\nnobody,b00,yes\n", "'nobody' is no identity"),
        ("a,b,same,keep\na00,b00,yes,x\n", "would have no effect"),
        ("a,b\na00,b00\n", "same"),
    ],
)
def test_an_unclear_edit_is_refused(compared, editable, tmp_path, table, message):
    write(editable / "people.csv", table)
    with pytest.raises(UserError, match=message):
        facenoise.pack(compared / "a", tmp_path / "records", overlap=editable)
    assert not (tmp_path / "records").exists()


def test_an_overlap_belongs_to_its_data(compared, tmp_path):
    changed = shutil.copytree(compared / "a", tmp_path / "a")
    write(changed / "a17/3.png", photo(17, 99))
    with pytest.raises(UserError, match="Run `facenoise overlap` on this data"):
        facenoise.pack(changed, tmp_path / "records", overlap=compared / "overlap")
    with pytest.raises(UserError, match="Run `facenoise overlap` on this data"):
        facenoise.pack(compared / "a", tmp_path / "records", overlap=compared / "overlap", merge=compared / "a")


def test_an_unreliable_overlap_needs_force(compared, reader, tmp_path):
    for number in range(60):
        write(tmp_path / f"mixed/m{number % 10}/{number}.png", photo(700 + number, 0))
    summary = facenoise.overlap(compared / "a", tmp_path / "mixed", model=reader, out=tmp_path / "overlap")
    assert "In mixed" in summary["unreliable_because"]
    with pytest.raises(UserError, match="--force"):
        facenoise.pack(compared / "a", tmp_path / "records", overlap=tmp_path / "overlap")
    assert facenoise.pack(compared / "a", tmp_path / "records", overlap=tmp_path / "overlap", force=True)["images"]


def test_two_processes_print_the_same_people_as_json(compared, reader, tmp_path):
    arguments = "overlap", compared / "a", compared / "b", "--model", reader, "--out", tmp_path / "out", "--json"
    results = ranks(2, "-m", "facenoise", *arguments)
    assert_succeeded(results)
    assert pairs_in(json.loads(results[0][1][results[0][1].index("{") :])) == SHARED
