"""Tests which files and folders belong to a set of class folders."""

import shutil

import pytest
from helpers import picture, write

import facenoise
from facenoise import UserError
from facenoise.caching import cache_subfolder
from facenoise.data.formats.folders import walk_files
from facenoise.data.formats.opening import open_crops, open_dataset
from facenoise.files import write_json

NAMES = ["@jo/1.jpg", "al/1.jpg", "al/party/2.jpg", "bo/1.jpg"]


@pytest.fixture
def people(tmp_path):
    for name in NAMES:
        write(tmp_path / "set" / name, picture())
    return tmp_path / "set"


def contents(folder):
    data = open_dataset(folder)
    return data.images.paths.tolist(), data.faults


@pytest.mark.parametrize(
    "name", ["@eaDir", "#recycle", "@Recycle", ".@__thumb", "$RECYCLE.BIN", "System Volume Information", "__MACOSX"]
)
def test_a_systems_folders_are_not_people_or_photos(people, name):
    for parent in (people.parent, people, people / "al"):
        write(parent / name / "old/thumb.jpg", picture())
    write(people / "bo/Thumbs.db", "")
    assert contents(people) == contents(people.parent) == (NAMES, ())
    assert list(walk_files(people)) == NAMES


def test_a_person_named_like_a_systems_folder_survives_packing(people, tmp_path):
    listed = write(people / "list.csv", "al/1.jpg,Recycler\nbo/1.jpg,Bo\n")
    facenoise.pack(listed, tmp_path / "out", layout="folders")
    assert open_dataset(tmp_path / "out").classes.tolist() == ["%52ecycler", "Bo"]


@pytest.mark.parametrize("place", ["clean", "al/clean", "results/today/clean"])
@pytest.mark.parametrize("layout", ["folders", "records"])
def test_a_packed_copy_is_not_part_of_its_source(people, place, layout):
    facenoise.pack(people, people / place, layout=layout)
    assert contents(people) == contents(people.parent) == (NAMES, ())
    assert len(open_dataset(people / place)) == 4


def test_a_packed_copy_does_not_hide_records_or_a_lists_images(people, tmp_path):
    facenoise.pack(people, tmp_path / "records")
    facenoise.pack(tmp_path / "records", tmp_path / "records/unpacked", layout="folders")
    assert open_dataset(tmp_path / "records").images.name(0) == "train.rec#1"
    listed = write(tmp_path / "list.txt", "al/1.jpg 0\nbo/1.jpg 1")
    facenoise.pack(write(tmp_path / "names.txt", "al/1.jpg al"), tmp_path / "clean", layout="folders")
    assert open_dataset(listed).images.root == people


def test_a_run_with_its_audit_is_not_part_of_the_set(people, finished_run):
    shutil.copytree(finished_run, people / "runs/demo")
    write(shutil.copytree(finished_run / "audit", people / "audit") / "faces/0.jpg", picture())
    write(people / "runs/demo/plot.png", picture())
    assert contents(people) == (NAMES, ())


@pytest.mark.parametrize("mark", ["overlap.json", "compare.json"])
def test_only_our_own_file_marks_an_output(people, mark):
    write_json(write(people / "out/plot.png", picture()).with_name(mark), {})
    write(people / "bo" / mark, '{"note": "mine"}')
    assert contents(people)[0] == NAMES


def test_a_cache_inside_the_set_is_not_a_person(people, monkeypatch):
    monkeypatch.setenv("FACENOISE_CACHE", str(people / "cache"))
    write(cache_subfolder("crops", "detector") / "abc/1.jpg", picture())
    assert contents(people) == (NAMES, ())


def test_a_copy_made_by_hand_is_refused(faces, tmp_path):
    shutil.copytree(faces, shutil.copytree(faces, tmp_path / "set") / "backup")
    with pytest.raises(UserError, match="backup could be one person, or another copy of the set"):
        open_crops(tmp_path / "set")


def test_links_are_followed_once_and_dead_ones_are_named(people, tmp_path):
    (people / "al/loop").symlink_to(people)
    (people / "cy").symlink_to(write(tmp_path / "elsewhere/1.jpg", picture()).parent)
    (people / "di").symlink_to(tmp_path / "unmounted")
    assert contents(people) == ([*NAMES, "cy/1.jpg"], ("Links whose target is missing, left out: 1, such as di.",))


def test_splits_of_loose_images_are_not_two_people(tmp_path):
    for name in ("train/1.jpg", "test/1.jpg"):
        write(tmp_path / name, picture())
    with pytest.raises(UserError, match=r"are splits \(test, train\), not people"):
        open_crops(tmp_path)


@pytest.mark.parametrize("groups", [("Male", "Female"), ("raw", "aligned")])
def test_groups_of_people_are_not_two_people(people, tmp_path, groups):
    for group in groups:
        shutil.copytree(people, tmp_path / "grouped" / group)
    with pytest.raises(UserError, match="groups of people"):
        open_crops(tmp_path / "grouped")
