"""Images that have no label join a listed identity, or are sorted into new ones."""

import numpy as np
import pytest
from coded_faces import photo, records_of, write_people
from helpers import picture, write
from launch import assert_succeeded, ranks
from simulated_cuda import simulated_cuda
from sklearn.metrics import adjusted_rand_score

import facenoise
from facenoise import UserError, audit_embeddings
from facenoise.data.dataset import NO_LABEL
from facenoise.data.formats.opening import open_crops
from facenoise.noise import people as clustering
from facenoise.noise import search


def simulated(sizes, noise=0.8, seed=0):
    """Return the embeddings of people who have so many photos, and each row's person."""
    rng = np.random.default_rng(seed)
    people = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return rng.normal(size=(len(sizes), 128))[people] + noise * rng.normal(size=(len(people), 128)), people


@pytest.mark.parametrize("noise", [0.4, 0.9])
@pytest.mark.parametrize("sizes", [[10] * 60, [1] * 300 + [2] * 50 + [40] * 3, [15, 15], [60, 8, 5]], ids=len)
def test_faces_are_sorted_with_no_threshold(sizes, noise):
    rows, people = simulated(sizes, noise)
    audit = audit_embeddings(rows)
    assert audit.reliable
    assert set(audit.verdict) == {"closed"}
    assert adjusted_rand_score(people, audit.nearest_other) > 0.98


def test_a_direction_that_all_faces_share_does_not_matter():
    rows, people = simulated([8] * 40)
    assert adjusted_rand_score(people, audit_embeddings(rows + 1).nearest_other) == 1


def test_the_search_and_the_pieces_of_a_large_set_give_the_same_people(monkeypatch):
    monkeypatch.setattr(clustering, "_PIECE", 16)
    monkeypatch.setattr(clustering, "_LARGEST_PIECE", 64)
    monkeypatch.setattr(search, "_INVERTED_FROM", 10**6)
    monkeypatch.setattr(search, "_PROBED_SHARE", 0.3)
    rows, people = simulated([400] + [8] * 120)
    assert adjusted_rand_score(people, audit_embeddings(rows).nearest_other) > 0.99


@pytest.mark.parametrize(("sizes", "noise"), [([10] * 60, 2.5), ([40], 0.8), ([1], 0.8)])
def test_groups_that_cannot_be_trusted_are_marked(sizes, noise):
    assert "no clear groups" in audit_embeddings(simulated(sizes, noise)[0]).unreliable_because


def test_loose_faces_do_not_change_the_verdicts_on_labels():
    rows, people = simulated([12] * 50)
    labels = np.where(people < 30, people.astype(str), NO_LABEL)
    labels[::7] = NO_LABEL
    labels[np.flatnonzero(labels == "3")[0]] = "4"
    has_label = labels != NO_LABEL
    alone = audit_embeddings(rows[has_label], labels[has_label])
    audit = audit_embeddings(rows, labels)
    assert audit.suggested_label[has_label].tolist() == alone.suggested_label.tolist()
    assert audit.summary()["noise_rate"] == alone.summary()["noise_rate"] > 0
    assert audit.suggested_label[people < 30].tolist() == people[people < 30].astype(str).tolist()
    assert (audit.summary()["classes"], audit.summary()["new_identities"]) == (30, 20)
    with simulated_cuda():
        assert audit_embeddings(rows, labels).suggested_label.tolist() == audit.suggested_label.tolist()


def test_a_face_that_may_be_a_listed_person_gets_no_identity():
    rows, people = simulated([12] * 50)
    half_like = rows[people == 0].mean(0) + 2.4 * np.random.default_rng(5).normal(size=128)
    audit = audit_embeddings(np.vstack([rows, half_like]), [*people.astype(str), NO_LABEL])
    assert (audit.verdict[-1], audit.borderline[-1], audit.classes[audit.nearest_other[-1]]) == ("open", True, "0")


def test_a_stranger_who_is_scattered_over_many_folders_becomes_an_identity():
    rows, people = simulated([20] * 40 + [6, 2])
    labels = people.copy()
    labels[people >= 40] = np.arange(8)
    audit = audit_embeddings(rows, labels)
    assert set(audit.suggested_label[people == 40]) == {40}
    assert set(audit.verdict[people == 41]) == {"open"}
    assert not audit.contested.any()


def test_scattered_images_that_are_only_loosely_alike_become_no_identity():
    rows, people = simulated([20] * 40)
    rng = np.random.default_rng(1)
    junk = rng.normal(size=128) + 1.3 * rng.normal(size=(15, 128))
    audit = audit_embeddings(np.vstack([rows, junk]), [*people, *range(15)])
    assert set(audit.verdict[-15:]) == {"open"}


def test_one_person_under_two_names_with_a_photo_each_is_a_near_miss():
    rows, people = simulated([8] * 20 + [1] * 300 + [2], noise=0.7)
    labels = people.copy()
    labels[np.flatnonzero(people == 320)[0]] = 321
    audit = audit_embeddings(rows, labels)
    assert audit.near_miss[321] == 320
    assert (audit.near_miss >= 0).sum() <= 3
    assert audit.same_as.max() == -1


@pytest.fixture
def crawl(tmp_path):
    root = write_people(tmp_path / "crawl", {f"p{i:02d}": i for i in range(12)})
    for number in range(5):
        write(root / f"new{number}.png", photo(100, number))
    write(root / "new_copy.png", photo(100, 0))
    write(root / "known.png", photo(3, 50))
    write(root / "single.png", photo(200, 0))
    write(root / "blank.png", picture((128, 128, 128)))
    return root


@pytest.mark.parametrize("layout", ["records", "crops", "folders", "list"])
def test_loose_photos_reach_pack(crawl, reader, tmp_path, layout):
    summary = facenoise.audit(crawl, model=reader, out=tmp_path / "audit")
    counts = [summary[key] for key in ("unlabelled", "unlabelled_matched", "unlabelled_clustered", "noise_rate")]
    assert counts == [9, 1, 7, 0]
    assert len(records_of(tmp_path / "audit/samples.csv")) == 81
    out = tmp_path / ("out.csv" if layout == "list" else "out")
    facenoise.pack(crawl, out, audit=tmp_path / "audit", layout=layout, drop_duplicates=True)
    data = open_crops(out)
    sizes = dict(zip(data.classes.tolist(), data.class_sizes().tolist(), strict=True))
    assert sizes == {f"p{i:02d}": 6 for i in range(12)} | {"p03": 7, "person 0001": 5, "person 0002": 1}


def test_without_an_audit_no_image_is_packed_or_trained_under_no_label(crawl, reader, tmp_path):
    write(crawl / NO_LABEL / "0.png", photo(300, 0))
    assert facenoise.pack(crawl, tmp_path / "plain")["images"] == len(open_crops(crawl)) == 72
    other = write_people(tmp_path / "other", {f"q{i}": 100 + i for i in range(12)}, range(10, 16))
    facenoise.overlap(crawl, other, model=reader, out=tmp_path / "overlap")
    assert facenoise.pack(crawl, tmp_path / "apart", overlap=tmp_path / "overlap")["images"] == 72

    facenoise.audit(crawl, model=reader, out=tmp_path / "audit")
    facenoise.pack(crawl, tmp_path / "both", audit=tmp_path / "audit", overlap=tmp_path / "overlap")
    assert len(open_crops(tmp_path / "both")) == 75  # The six photos of the other set's person are left out.


def test_a_flat_folder_is_sorted_alike_by_two_processes(reader, tmp_path):
    for person in range(8):
        for number in range(4):
            write(tmp_path / f"flat/{person}_{number}.png", photo(person, number))
    with pytest.raises(UserError, match="`facenoise audit` sorts loose photos"):
        facenoise.pack(tmp_path / "flat", tmp_path / "refused")
    assert_succeeded(
        ranks(2, "-m", "facenoise", "audit", tmp_path / "flat", "--model", reader, "--out", tmp_path / "a")
    )
    facenoise.pack(tmp_path / "flat", tmp_path / "sorted", audit=tmp_path / "a", layout="folders")
    found = [[file.name[0] for file in folder.iterdir()] for folder in (tmp_path / "sorted").glob("person*")]
    assert sorted(found) == [[str(person)] * 4 for person in range(8)]
