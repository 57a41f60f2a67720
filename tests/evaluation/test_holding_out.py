"""`pack --hold-out`."""

import cv2
import numpy as np
import pytest
from coded_faces import photo, write_people
from helpers import write

import facenoise
from facenoise import UserError
from facenoise.data.formats.opening import open_crops
from facenoise.evaluation.bins import read_bin

PEOPLE = {f"p{i:02d}": i for i in range(14)}
PERSON_OF = {photo(person, number): person for person in PEOPLE.values() for number in range(20)}


def recompressed(png):
    return cv2.imencode(".jpg", cv2.imdecode(np.frombuffer(png, np.uint8), 1), [cv2.IMWRITE_JPEG_QUALITY, 60])[
        1
    ].tobytes()


def test_merged_people_leave_whole_and_no_pair_is_one_picture(reader, tmp_path, caplog):
    data = write_people(tmp_path / "data", PEOPLE, range(8))
    write_people(data, {f"alias of {name}": person for name, person in PEOPLE.items() if person < 4}, range(8, 14))
    copies = {recompressed(photo(person, 0)): person for person in PEOPLE.values()}
    for copy, person in copies.items():
        write(data / f"p{person:02d}/copy.jpg", copy)
    facenoise.audit(data, model=reader, out=tmp_path / "audit")
    facenoise.pack(data, tmp_path / "records", audit=tmp_path / "audit", hold_out=11)

    person_of = PERSON_OF | copies
    benchmark = read_bin(tmp_path / "records/held_out.bin")
    images = benchmark.images.read(np.arange(len(benchmark.images)))
    people = np.array([person_of[image] for image in images])
    records = open_crops(tmp_path / "records")
    trained = {person_of[image] for image in records.images.read(np.arange(len(records)))}
    assert (len(set(people)), len(trained), set(people) | trained) == (11, 3, set(PEOPLE.values()))
    assert benchmark.same.tolist() == (people[benchmark.pairs[:, 0]] == people[benchmark.pairs[:, 1]]).tolist()
    assert np.bincount(people)[people].tolist() == [14 if person < 4 else 8 for person in people]
    assert (
        len(np.unique(np.sort(benchmark.pairs), axis=0)) == len(benchmark.pairs) == len(people) * (len(people) - 1) / 2
    )
    assert "too few to measure" in caplog.text


def test_enough_pairs_need_no_warning_and_little_space(tmp_path, caplog):
    data = write_people(tmp_path / "data", PEOPLE, range(20))
    first, second = (facenoise.pack(data, tmp_path / name, hold_out=8) for name in ("first", "second"))
    assert (
        first == second == {"images": 120, "classes": 6, "skipped": 0, "held_out_people": 8, "held_out_pairs": 12_720}
    )
    assert "too few" not in caplog.text
    stored = (tmp_path / "first/held_out.bin").read_bytes()
    assert stored == (tmp_path / "second/held_out.bin").read_bytes()
    assert len(stored) < 2 * sum(map(len, PERSON_OF))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hold_out": 13}, "at most 12"),
        ({"hold_out": 1}, "from 2 to 1000"),
        ({"hold_out": -2}, "from 2 to 1000"),
        ({"hold_out": 2}, "2 same-person pairs and 4 others"),
        ({"hold_out": 5, "layout": "folders"}, "beside records"),
    ],
)
def test_a_hold_out_that_cannot_work_is_refused(options, message, tmp_path):
    data = write_people(tmp_path / "data", PEOPLE, range(2))
    with pytest.raises(UserError, match=message):
        facenoise.pack(data, tmp_path / "records", **options)
    assert not (tmp_path / "records").exists()
