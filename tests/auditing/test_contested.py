"""Folders that hold more than one person: nobody is lost, and no two people share a label."""

import shutil
from collections import Counter

import numpy as np
import pytest
from coded_faces import records_of
from helpers import write
from launch import assert_succeeded, ranks
from simulated_cuda import simulated_cuda

import facenoise
from facenoise import audit_embeddings
from facenoise.auditing.names import with_new_labels

WIDTH = 128
CENTRES = np.random.default_rng(0).normal(size=(400, WIDTH))
LISTED = {f"p{person:02d}": {person: 20} for person in range(40)}
OWNER, STRANGER, OTHER, FILMED, LOOK_ALIKE = 40, 41, 42, 43, 44
# The look-alike's centre has a cosine of about 0.25 to the owner's.
CENTRES[LOOK_ALIKE] += (0.25 - CENTRES[LOOK_ALIKE] @ CENTRES[OWNER] / (CENTRES[OWNER] @ CENTRES[OWNER])) * CENTRES[
    OWNER
]


def outcome(folders, video_cosine=0.9, unevenness=0.0):
    """Audits the listed people and `folders`, which count each person's photos in each folder.

    Returns the audit, and by person how many photos end under each label. None stands for dropped.
    """
    rng = np.random.default_rng(1)
    rows = [(name, person) for name, held in (LISTED | folders).items() for person in Counter(held).elements()]
    labels, people = map(np.array, zip(*rows, strict=True))
    noise = rng.normal(size=(len(people), WIDTH))  # Two photos of a person then have a cosine of 0.5.
    vectors = CENTRES[people] + noise * np.exp(unevenness * rng.normal(size=(len(people), 1)))
    is_frame = people == FILMED
    vectors[is_frame] = CENTRES[FILMED] + (1 / video_cosine - 1) ** 0.5 * rng.normal(size=(is_frame.sum(), WIDTH))
    audit = audit_embeddings(vectors, labels)
    assert audit.reliable
    assert audit.probabilities.sum(1) == pytest.approx(1, abs=1e-4)

    merged_name = dict(zip(audit.classes.tolist(), audit.classes[audit.person].tolist(), strict=True))
    fates = {person: Counter() for person in people.tolist()}
    for person, verdict, label in zip(people.tolist(), audit.verdict, audit.suggested_label, strict=True):
        fates[person][None if verdict == "open" else merged_name[label]] += 1
    return audit, fates


def contested(audit):
    return audit.classes[audit.contested].tolist()


@pytest.mark.parametrize(("own", "intruding"), [(10, 30), (2, 30), (5, 10), (10, 12), (20, 45), (3, 60), (10, 600)])
def test_a_flooded_folder_keeps_its_owner(own, intruding):
    audit, fates = outcome({"flooded": {OWNER: own, 0: intruding}})
    assert fates[OWNER] == {"flooded": own}
    assert fates[0] == {"p00": 20 + intruding}
    assert audit.same_as.max() == -1


def test_a_flooded_folders_owner_survives_where_recurring_strangers_are_common():
    visited = {name: {person: 20, 100 + person: 4} for person, name in enumerate(LISTED) if person}
    audit, fates = outcome(visited | {"flooded": {OWNER: 5, 0: 30}})
    assert fates[OWNER] == {"flooded (2)": 5}
    assert fates[0] == {"p00": 50}
    assert "flooded" in contested(audit)


def test_a_second_name_is_still_merged():
    audit, fates = outcome({"alias": {0: 12, STRANGER: 1}})
    assert (fates[0], fates[STRANGER], contested(audit)) == ({"p00": 32}, {None: 1}, [])


@pytest.mark.parametrize(("own", "strangers"), [(9, 10), (10, 10), (10, 30), (2, 3), (300, 300), (400, 380)])
def test_two_unlisted_people_with_comparable_support_are_both_kept(own, strangers):
    audit, fates = outcome({"both": {OWNER: own, STRANGER: strangers}})
    assert sorted([*fates[OWNER], *fates[STRANGER]], key=str) == ["both", "both (2)"]
    assert contested(audit) == ["both"]
    assert (audit.summary()["classes"], audit.summary()["new_identities"]) == (41, 1)


def test_two_people_who_slightly_resemble_each_other_are_not_mixed():
    """Where some photos are hard, each of the owner's could pass for a hard photo of the other person."""
    _, fates = outcome({"both": {OWNER: 10, LOOK_ALIKE: 30}}, unevenness=0.3)
    assert (fates[LOOK_ALIKE], fates[OWNER]) == ({"both": 30}, {"both (2)": 10})


def test_an_occasional_visitor_is_dropped():
    audit, fates = outcome({"visited": {OWNER: 20, STRANGER: 3}})
    assert (fates[OWNER], fates[STRANGER], contested(audit)) == ({"visited": 20}, {None: 3}, [])


def test_a_folder_with_no_owner_becomes_one_identity_for_each_recurring_person():
    singles = dict.fromkeys([*range(12), *range(200, 210)], 1)
    _, fates = outcome({"unsorted": {OWNER: 5, STRANGER: 5, OTHER: 5} | singles})
    names = [name for person in (OWNER, STRANGER, OTHER) for name in fates[person]]
    assert sorted(names, key=str) == ["unsorted", "unsorted (2)", "unsorted (3)"]
    assert all(fates[person] == {f"p{person:02d}": 21} for person in range(12))
    assert all(fates[person] == {None: 1} for person in range(200, 210))


@pytest.mark.parametrize("visits", [(8, 8), (12, 8), (12, 12), (14, 14, 14)])
def test_a_stranger_in_several_folders_becomes_one_identity(visits):
    """The last two cases are also those of junk that outnumbers the faces in a user's own embeddings."""
    audit, fates = outcome({f"f{i}": {50 + i: 10, STRANGER: count} for i, count in enumerate(visits)})
    names = [name for person in (STRANGER, *range(50, 50 + len(visits))) for name in fates[person]]
    assert len(set(names)) == len(names) == len(visits) + 1
    assert None not in names
    assert audit.same_as.max() == -1


@pytest.mark.parametrize("cosine", [0.8, 0.9])
def test_the_frames_of_one_video_do_not_outvote_an_owner(cosine):
    _, fates = outcome({"filmed": {OWNER: 8, FILMED: 30}}, cosine)
    assert fates[OWNER] == {"filmed": 8}
    assert "filmed" not in fates[FILMED]


def test_a_person_who_has_only_one_video_is_kept():
    assert outcome({"filmed": {FILMED: 30}})[1][FILMED] == {"filmed": 30}


def test_the_simulated_gpu_gives_the_same_result():
    folders = {"both": {OWNER: 150, STRANGER: 140}, "flooded": {OTHER: 10, 0: 30}}
    _, expected = outcome(folders)
    with simulated_cuda():
        assert outcome(folders)[1] == expected


def test_a_new_label_is_never_an_existing_one():
    names = with_new_labels(np.array(["Al", "al (2)", "Bo"]), np.array([0, 0, 2]))
    assert names[3:].tolist() == ["Al (3)", "Al (4)", "Bo (2)"]
    assert with_new_labels(np.array([3, 255], np.uint8), np.array([0])).tolist() == [3, 255, 256]


def packed(data, audit, out):
    """The numbers of the photos under each of the contested folder's labels."""
    facenoise.pack(data, out, audit=audit, layout="folders")
    return {folder.name: sorted(int(file.stem) for file in folder.iterdir()) for folder in out.glob("Kim*")}


def test_pack_keeps_both_people_and_the_tables_say_why(contested_audit, tmp_path):
    audit = contested_audit / "audit"
    identities = {row["label"]: row for row in records_of(audit / "identities.csv")}
    assert [name for name, row in identities.items() if row["contested"] == "yes"] == ["Kim"]
    assert identities["Kim (2)"]["note"] == "new identity: a second person in Kim"
    kept = packed(contested_audit / "data", audit, tmp_path / "out")
    assert kept == {"Kim": [*range(8)], "Kim (2)": [*range(20, 26)]}
    reasons = {row["reason"] for row in records_of(tmp_path / "out/changes.csv") if row["label"] == "Kim"}
    assert reasons == {"second person of a contested folder"}


def test_a_new_identity_can_be_edited_in_sorted_tables(contested_audit, tmp_path):
    audit = shutil.copytree(contested_audit / "audit", tmp_path / "audit")
    header, *rows = (audit / "identities.csv").read_text().splitlines()
    rows = [row.replace(',,"no","new', ',Kim Lee,"no","new') for row in reversed(rows)]
    write(audit / "identities.csv", "\n".join([header, "Kim Lee" + "," * header.count(","), *rows]))
    samples = (audit / "samples.csv").read_text()
    write(audit / "samples.csv", samples.replace('20.png","Kim",closed', '20.png","Kim",drop'))
    kept = packed(contested_audit / "data", audit, tmp_path / "out")
    assert kept == {"Kim": [*range(8)], "Kim Lee": [*range(21, 26)]}


def test_two_processes_find_the_same_new_identity(contested_audit, reader, tmp_path):
    arguments = "audit", contested_audit / "data", "--model", reader, "--out", tmp_path / "audit"
    assert_succeeded(ranks(2, "-m", "facenoise", *arguments))
    found, expected = (records_of(folder / "audit/samples.csv") for folder in (tmp_path, contested_audit))
    assert [row["suggested_label"] for row in found] == [row["suggested_label"] for row in expected]
