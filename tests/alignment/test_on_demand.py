"""Tests which images of a set are treated as raw photos, and how they are aligned."""

import errno
import io
import json
import shutil
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from coded_faces import photo, write_people
from helpers import read_all, write, write_rec
from PIL import Image

import facenoise
from facenoise import UserError
from facenoise.alignment.detector import Faces
from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.alignment.photos import read_photo
from facenoise.alignment.warp import TEMPLATE
from facenoise.data.formats.opening import open_crops, open_dataset, open_photos
from facenoise.data.images import MemoryImages, decode, encode_png
from facenoise.data.placement import sample_placement
from facenoise.data.synthetic import synthetic_faces

MAGENTA = (255, 0, 255)


def loose(crop, size=112):
    """Return a photo in which the `crop` fills only the middle half of each side."""
    canvas = cv2.copyMakeBorder(decode(crop), 56, 56, 56, 56, cv2.BORDER_REPLICATE)
    canvas[:8, :8] = MAGENTA
    return encode_png(cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA))


class KnowsLoosePhotos:
    """A detector that finds the face in what `loose` made, and takes any other image for an aligned crop."""

    def detect(self, images, threshold):
        return [Faces(np.ones(1), np.array([[0, 0, 9, 9]]), self.landmarks(image)[None]) for image in images]

    def landmarks(self, image):
        points = TEMPLATE / 2 + 28 if tuple(image[0, 0]) == MAGENTA else TEMPLATE
        return points * len(image) / 112


@pytest.fixture
def detector(no_weights, monkeypatch):
    monkeypatch.setattr("facenoise.alignment.locator.RetinaFace", lambda *_: KnowsLoosePhotos())


@pytest.fixture
def offline(monkeypatch):
    """Make loading the detector's weights fail, and return a list that gets an item for each attempt."""
    attempts = []

    def fail(path):
        attempts.append(path)
        raise UserError("Cannot download the weights.")

    monkeypatch.setattr("facenoise.alignment.locator.load_weights", fail)
    return attempts


def loosened(source, destination, every, size=112):
    """Return a copy of the class folders `source` in which one image in `every` is a loose photo."""
    root = shutil.copytree(source, destination)
    for path in sorted(root.glob("*/*.jpg"))[::every]:
        write(path, loose(path.read_bytes(), size))
    return root


def aligned(path, **options):
    return read_all(as_crops(open_photos(path), AlignOptions(**options)))


def changed(path, **options):
    """Return the positions of the images that aligning changes."""
    pairs = zip(read_all(open_photos(path)), aligned(path, **options), strict=True)
    return [position for position, (before, after) in enumerate(pairs) if before != after]


def test_aligned_sets_need_no_detector(offline, faces, tmp_path, caplog):
    with_junk = shutil.copytree(faces, tmp_path / "with_junk")
    write(with_junk / "person_0000/dead_link.jpg", "<html>")
    write(with_junk / "person_0000/pixel.png", encode_png(np.zeros((1, 1, 3), np.uint8)))
    for root in (faces, with_junk, write_people(tmp_path / "coded", {f"p{i}": i for i in range(12)})):
        data = open_crops(root)
        assert as_crops(data, AlignOptions()) is data
    assert not offline
    assert not caplog.text


def test_shrunk_photos_are_aligned(detector, faces, tmp_path):
    crops = aligned(loosened(faces, tmp_path / "shrunk", every=1))
    originals = read_all(open_crops(faces))
    errors = [np.abs(decode(new) - decode(old).astype(int)).mean() for new, old in zip(crops, originals, strict=True)]
    assert np.percentile(errors, 90) < 8


def test_shrunk_photos_are_never_used_in_silence(offline, faces, pair_list, reader, train, tmp_path, monkeypatch):
    shrunk = loosened(faces, tmp_path / "shrunk", every=1)
    benchmark = loosened(pair_list.parent, tmp_path / "pairs", every=1) / pair_list.name
    assert "are not aligned" in facenoise.inspect(shrunk)["faults"][0]
    for command in (
        lambda: facenoise.pack(shrunk, tmp_path / "records"),
        lambda: train(data=shrunk),
        lambda: facenoise.embed(shrunk, tmp_path / "e.npz", model=reader),
        lambda: facenoise.overlap(faces, shrunk, model=reader, out=tmp_path / "overlap"),
        lambda: facenoise.verify(reader, benchmark),
    ):
        with pytest.raises(UserError, match=r"are not aligned.*FACENOISE_ASSUME_ALIGNED=1"):
            command()
    monkeypatch.setenv("FACENOISE_ASSUME_ALIGNED", "1")
    assert facenoise.pack(shrunk, tmp_path / "records")["images"] == 70
    assert changed(shrunk) == []


@pytest.mark.parametrize(("every", "size", "options"), [(70, 224, {}), (2, 112, {}), (10, 112, {"weights": "given"})])
def test_only_the_photos_in_a_mixed_set_are_aligned(detector, faces, tmp_path, every, size, options):
    assert changed(loosened(faces, tmp_path / "mixed", every, size), **options) == list(range(0, 70, every))


def test_an_odd_misplaced_face_does_not_count_against_a_set(detector, faces, tmp_path):
    assert changed(loosened(faces, tmp_path / "mixed", every=35), weights="given") == []


def test_mere_doubt_does_not_stop_work_offline(offline, faces, tmp_path, caplog):
    assert changed(loosened(faces, tmp_path / "mixed", every=2)) == []
    assert "may not be aligned" in caplog.text


def test_a_mixed_set_is_not_packed_without_its_photos(faces, tmp_path):
    with pytest.raises(UserError, match=r"12 of 70 sampled images are not aligned.*`facenoise audit`"):
        facenoise.pack(loosened(faces, tmp_path / "mixed", every=6, size=224), tmp_path / "records")


def test_a_photo_in_a_format_that_training_skips(no_weights, reader, tmp_path):
    root = write_people(tmp_path / "set", {f"p{i:02d}": i for i in range(12)})
    facenoise.audit(root, model=reader, out=tmp_path / "without")
    Image.open(io.BytesIO(photo(0, 9, 224))).save(root / "p00/raw.gif")
    assert facenoise.audit(root, model=reader, out=tmp_path / "with")["clean"] == 73
    assert facenoise.pack(root, tmp_path / "all", audit=tmp_path / "with")["images"] == 73
    assert facenoise.pack(root, tmp_path / "audited", audit=tmp_path / "without")["images"] == 72


def write_container(kind, folder, samples):
    if kind == "records":
        return write_rec(folder, [(key, label, image) for key, (image, label) in enumerate(samples)])
    folder.mkdir()
    if kind == "parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        rows = [{"image": {"bytes": image, "path": None}, "label": label} for image, label in samples]
        parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(rows), folder / "train.parquet")
        return folder
    with tarfile.open(folder / "train.tar", "w") as archive:
        for key, (image, label) in enumerate(samples):
            for suffix, content in (("cls", b"%d" % label), ("png", image)):
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return folder


@pytest.mark.parametrize("kind", ["records", "parquet", "tar"])
def test_raw_photos_in_a_container(no_weights, reader, tmp_path, kind):
    samples = [(photo(person, number, 224), person) for person in range(8) for number in range(6)]
    source = write_container(kind, tmp_path / "set", samples)
    assert facenoise.audit(source, model=reader, out=tmp_path / "audit")["clean"] == 48
    facenoise.pack(source, tmp_path / "packed", audit=tmp_path / "audit")
    assert open_crops(tmp_path / "packed").class_sizes().tolist() == [6] * 8


@pytest.mark.parametrize("damage", [lambda old: old[:-99] + bytes(99), lambda old: bytes(len(old)), lambda old: b""])
def test_a_damaged_crop_in_the_cache_is_made_again(detector, faces, tmp_path, damage):
    root = loosened(faces, tmp_path / "mixed", every=10, size=224)
    data = as_crops(open_photos(root), AlignOptions())
    before = read_all(data)
    files = list(data.images.cache.folder.glob("*/*"))
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    assert len(files) == 7
    assert aligned(root) == before


def test_a_failure_to_read_is_named_and_not_cached(detector, faces, tmp_path, monkeypatch, caplog):
    root = loosened(faces, tmp_path / "mixed", every=10, size=224)
    victim = root / "person_0001/00.jpg"

    def failing_on_victim(function, number, cause):
        def call(file, *arguments, **options):
            if file == victim:
                raise OSError(number, cause)
            return function(file, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", failing_on_victim(Path.read_bytes, errno.EACCES, "Permission denied"))
        assert aligned(root)[10] == b""
        assert "1, such as person_0001/00.jpg (Permission denied)" in caplog.text
        assert "00.jpg cannot be opened: Permission denied" in facenoise.inspect(root)["faults"][1]
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", failing_on_victim(Image.open, errno.EIO, "Input/output error"))
        with pytest.raises(UserError, match="cannot be opened: Input/output error"):
            aligned(root)
    assert all(aligned(root))


def test_crops_that_were_never_checked_are_not_packed(reader, tmp_path):
    root = write_people(tmp_path / "set", {f"p{i:02d}": i for i in range(12)}, size=224)
    other = write_people(tmp_path / "other", {f"q{i:02d}": i for i in range(8, 20)}, range(6, 12))

    def write_landmarks(shift):
        points = ",".join(map(str, (2 * TEMPLATE + shift).ravel()))
        rows = (f"{name},{points}\n" for name in open_dataset(root).images.paths)
        return write(tmp_path / "landmarks.csv", "".join(rows))

    listed = write_landmarks(0)
    facenoise.audit(root, model=reader, landmarks=listed, out=tmp_path / "audit")
    facenoise.overlap(root, other, model=reader, landmarks=listed, out=tmp_path / "overlap")
    write_landmarks(20)
    for option in ("audit", "overlap"):
        with pytest.raises(UserError, match=r"landmarks\.csv has changed"):
            facenoise.pack(root, tmp_path / "packed", **{option: tmp_path / option})
    listed.unlink()
    with pytest.raises(UserError, match="which is gone"):
        facenoise.pack(root, tmp_path / "packed", audit=tmp_path / "audit")

    write_landmarks(0)
    assert facenoise.pack(root, tmp_path / "packed", audit=tmp_path / "audit")["images"] == 72
    stamp = json.loads((tmp_path / "audit/audit.json").read_text())
    del stamp["aligned_with"]["identity"]  # Older audits have none.
    write(tmp_path / "audit/audit.json", json.dumps(stamp))
    assert facenoise.pack(root, tmp_path / "older", audit=tmp_path / "audit")["images"] == 72


def test_small_sets_of_drawn_faces_raise_no_doubt():
    drawn = read_all(synthetic_faces(12, 16, seed=7))
    assert not any(sample_placement(MemoryImages(drawn[start : start + 16])).is_doubtful for start in range(0, 192, 16))


@pytest.mark.parametrize("pattern", ["lfw-112/images/*/*", "cfp-112/Data/Images/*/profile/*"])
def test_real_crops_raise_no_doubt(unpacked, pattern):
    crops = [path.read_bytes() for path in sorted(unpacked.glob(pattern))[:640]]
    for size in (16, 64, 640):
        sets = (MemoryImages(crops[start : start + size]) for start in range(0, 640, size))
        assert not any(sample_placement(images).is_doubtful for images in sets)


@pytest.mark.parametrize("pattern", ["photos/lfw/*/*", "photos/cfp/*/*/*"])
def test_real_photos_resized_to_112_are_noticed(unpacked, pattern):
    photos = map(read_photo, sorted(unpacked.glob(pattern))[:48])
    shrunk = [encode_png(cv2.resize(pixels, (112, 112), interpolation=cv2.INTER_AREA)) for pixels in photos]
    assert sample_placement(MemoryImages(shrunk)).is_unaligned
