import hashlib
import json
import os
import pickle

import numpy as np
import pytest
from coded_faces import photo
from helpers import picture, write
from scipy.io import savemat

import facenoise
from facenoise import UserError
from facenoise.evaluation.benchmark_files import open_pair_sets


def only(path):
    (pair_set,) = open_pair_sets([path])
    return pair_set


def named_pairs(pair_set):
    return np.array(pair_set.source.paths)[pair_set.pairs].tolist()


def test_every_pickled_form_of_a_bin(shared):
    expected = json.loads((shared / "recordio/expected.json").read_text())["bin"]
    pair_sets = open_pair_sets([shared / "recordio/bin"])
    assert len(pair_sets) == 9
    for pair_set in pair_sets:
        assert pair_set.same.tolist() == expected["same"]
        images = pair_set.images.read(pair_set.pairs.ravel())
        assert [hashlib.sha256(image).hexdigest() for image in images] == expected["sha256"]


def test_a_bin_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="mkdir, which could run code"):
        only(write(tmp_path / "x.bin", pickle.dumps(([Trap()], []))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(([b"x"] * 40, [True, False] * 10))[:-9], "not a whole .bin"),
        (pickle.dumps(([np.array([None])], [])), "array of type 'O8'"),
        (pickle.dumps(([10**12] * 2, [True])), "not a whole .bin"),
        (pickle.dumps(([b"x"] * 39, [True, False] * 10)), "39 images for 20 pairs"),
        (pickle.dumps(([b"x"] * 12, [True, False] * 3)), "needs at least 10 of each"),
    ],
    ids=["cut", "objects", "numbers", "odd", "six pairs"],
)
def test_a_bad_bin_gets_a_clear_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        only(write(tmp_path / "x.bin", content))


@pytest.mark.parametrize("name", ["CALFW", "CPLFW"])
def test_the_real_lists_give_ten_balanced_folds(shared, name):
    pair_set = only(shared / f"protocols/pairs_{name}.txt")
    assert pair_set.name == name.lower()
    assert pair_set.same.tolist() == [True] * 3000 + [False] * 3000
    assert pair_set.folds.tolist() == np.repeat(range(10), 300).tolist() * 2


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "{same} {a} {b}\n"),
        ("", "{a} {b} {same}\n"),
        ("\ufeffMy pairs\r\nfirst;second;same\r\n", "{a};{b};{word}\r\n;;\r\n"),
        ("id,label,a,b\n", '{i},{same},"{a}","{b}"\n'),
        (",a,b,y\n", '{i},"{a}","{b}",{same}\n'),
        ("", "{a} {fold}\n{b} {fold}\n"),
    ],
)
def test_pair_lists_with_all_positives_first(tmp_path, head, line):
    rows = [
        {"i": i, "a": f"a b\\{i}.jpg", "b": f"c/{i}.PNG", "same": int(i < 20), "word": str(i < 20).upper()}
        for i in range(40)
    ]
    lines = [line.format(**row, fold=(row["i"] // 2 + 1) * row["same"]) for row in rows]
    pair_set = only(write(tmp_path / "list.txt", head + "".join(lines)))
    assert named_pairs(pair_set) == [[f"a b/{i}.jpg", f"c/{i}.PNG"] for i in range(40)]
    assert pair_set.same.tolist() == [i < 20 for i in range(40)]
    assert pair_set.folds.tolist() == [i % 20 // 2 for i in range(40)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 a.jpg b.jpg\n7 a.jpg c.jpg\n", "line 2: the label is '7'"),
        ("1 a.jpg b.jpg\n0 a.jpg\n", "line 2: expected two images"),
        ("a.jpg 1\nb.jpg 0\n", "line 2: the two lines of a pair"),
        ("a.jpg 1\nb.jpg 1\nc.jpg 0\n", "last pair lacks one"),
        ("10\t300\nA\t1\t2\n", "has 1 pairs, but its first line promises 6000"),
        ("A\t1\t2\nB\t1\n", "line 2: expected `name i j`"),
        ("", "is no pair list"),
    ],
)
def test_a_bad_pair_list_gets_a_clear_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        only(write(tmp_path / "pairs.txt", content))


LFW_STYLE = "".join(f"{i:03}\t1\t2\n{i:03}\t1\t{i + 1:03}\t2\n" for i in range(10))


def test_people_may_be_named_by_numbers(tmp_path):
    pair_set = only(write(tmp_path / "pairs.txt", f"10\t1\n{LFW_STYLE}"))
    assert named_pairs(pair_set)[:2] == [["000/000_0001", "000/000_0002"], ["000/000_0001", "001/001_0002"]]
    assert pair_set.same.tolist() == [True, False] * 10


@pytest.mark.parametrize("between", ["\n", " "])
def test_a_list_with_no_labels_goes_by_folder(tmp_path, between, caplog):
    caplog.set_level("INFO", "facenoise")
    lines = [f"p{i}/1.jpg{between}p{other}/2.jpg\n" for i in range(10) for other in (i, i + 1)]
    assert only(write(tmp_path / "pairs.txt", "".join(lines))).same.tolist() == [True, False] * 10
    assert "the 10 pairs within one folder" in caplog.text


def test_rfw_has_a_result_for_each_group(reader, tmp_path):
    for number, group in enumerate(("African", "Asian")):
        write(tmp_path / f"test/txts/{group}/{group}_pairs.txt", LFW_STYLE)
        write(tmp_path / f"test/txts/{group}/{group}_people.txt", "000 2\n")
        for i, j in np.ndindex(11, 2):
            write(tmp_path / f"test/data/{group}/{i:03}/{i:03}_{j + 1:04}.png", photo(100 * number + i, j))
    results = facenoise.verify(reader, tmp_path)
    assert [(result.name, result.auc) for result in results] == [("African", 1), ("Asian", 1)]
    assert results[0].unsupported_fars == ["0.01", "0.001"]
    assert only(tmp_path / "test/txts/Asian/Asian_pairs.txt").name == "Asian"


def test_agedb(tmp_path):
    splits = np.empty((10, 1), object)
    for fold in range(10):
        pairs = np.empty((2, 4), object)
        for side, column in np.ndindex(2, 4):
            name = f"Person.{fold}_{side}_{column}_f"
            pairs[side, column] = {"name": name, "age": 30}
            write(tmp_path / f"03_Protocol_Images/{name}.jpg", picture())
        splits[fold, 0] = {"pairs": pairs, "annot": np.array([1, 1, -1, -1])}
    savemat(tmp_path / "04_FINAL_protocol_30_years.mat", {"splits": splits})
    pair_set = only(tmp_path)
    assert pair_set.name == "agedb_30"
    assert pair_set.same.tolist() == [True, True, False, False] * 10
    assert pair_set.folds.tolist() == np.repeat(range(10), 4).tolist()
    assert [pair_set.images.name(i) for i in pair_set.pairs[5]] == ["Person.1_0_1_f.jpg", "Person.1_1_1_f.jpg"]
    with pytest.raises(UserError, match="not an AgeDB protocol"):
        only(write(tmp_path / "other.mat", "junk"))


def test_stored_embeddings_match_by_the_end_of_the_path(tmp_path, pair_list):
    paths = [f"C:\\faces\\p_{i:04d}\\{j:02d}.png" for i in range(20) for j in range(2)]
    np.savez(tmp_path / "all.npz", paths=paths, embeddings=np.repeat(np.eye(20), 2, 0))
    assert facenoise.verify(tmp_path / "all.npz", pair_list)[0].accuracy == 100
    np.savez(tmp_path / "short.npz", paths=paths[1:], embeddings=np.ones((39, 4)))
    with pytest.raises(UserError, match=r"0 embeddings for p_0000/00\.jpg"):
        facenoise.verify(tmp_path / "short.npz", pair_list)
    np.savez(tmp_path / "objects.npz", paths=np.array(paths, object), embeddings=np.ones((40, 4)))
    with pytest.raises(UserError, match="text, not objects"):
        facenoise.verify(tmp_path / "objects.npz", pair_list)
