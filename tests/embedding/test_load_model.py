"""`load_model` and its `embed`, as a notebook uses them."""

import io

import numpy as np
import pytest
from coded_faces import photo, write_people
from helpers import picture, write
from PIL import Image

import facenoise
from facenoise import UserError
from facenoise.alignment.warp import TEMPLATE
from facenoise.alignment.weights import load_weights

RGB = {"channels": "rgb", "scaling": "-1..1"}


@pytest.fixture
def model(reader, no_weights):
    return facenoise.load_model(reader, **RGB)


def embedded_by_the_command(data, tmp_path, **options):
    facenoise.embed(data, tmp_path / "e.npz", **options)
    stored = np.load(tmp_path / "e.npz")
    return [data / path for path in stored["paths"]], stored["embeddings"]


def test_a_run_gives_the_commands_vectors(finished_run, faces, no_weights, tmp_path):
    paths, expected = embedded_by_the_command(faces, tmp_path, model=finished_run)
    found = facenoise.load_model(finished_run).embed(paths)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_photos_among_crops_are_aligned_as_the_command_aligns_them(model, reader, tmp_path):
    data = write_people(tmp_path / "data", {"a": 0, "b": 1}, range(2))
    write_people(data, {"a": 0, "b": 1}, range(2, 4), size=224)
    paths, expected = embedded_by_the_command(data, tmp_path, model=reader, **RGB)
    np.testing.assert_allclose(model.embed(paths), expected, atol=1e-3)


@pytest.mark.parametrize("size", [112, 224])
def test_every_form_of_an_image_gives_one_vector(model, tmp_path, size):
    path = write(tmp_path / "a.png", photo(1, 1, size))
    image = Image.open(path)
    grey = np.asarray(image.convert("L"))
    on_its_side = image.transpose(Image.Transpose.ROTATE_90)
    on_its_side.getexif()[0x0112] = 6  # The EXIF orientation that turns it upright again.
    forms = [str(path), image, image.convert("RGBA"), on_its_side, Image.fromarray(grey.astype(np.uint16) << 8)]
    forms += [np.asarray(image), np.asarray(image.convert("RGBA")), grey, grey[..., None]]
    expected = model.embed(path)
    assert expected.shape == (1, model.dimensions)
    np.testing.assert_allclose(np.linalg.norm(expected), 1, atol=1e-6)
    for images in (*forms, forms, iter(forms), np.stack([image, image]), np.array([str(path)])):
        assert np.abs(model.embed(images) - expected).max() < 1e-6


def test_an_array_is_rgb(finished_run, faces):
    path = next(faces.glob("*/*.jpg"))
    pixels = np.asarray(Image.open(path))
    by_path, as_rgb, as_bgr = facenoise.load_model(finished_run).embed([path, pixels, pixels[..., ::-1]], aligned=True)
    assert np.linalg.norm(as_rgb - by_path) < np.linalg.norm(as_bgr - by_path) / 10


def test_no_images_give_no_rows(model):
    assert model.embed([]).shape == (0, 196)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(picture((0, 0, 0), 200), "has no face"), (b"text", "is not an image"), (photo(0, 0)[:200], "is damaged")],
)
def test_a_bad_image_is_an_error_or_on_request_a_row_of_zeros(model, tmp_path, caplog, content, problem):
    paths = [write(tmp_path / "bad.png", content), write(tmp_path / "good.png", photo(0, 0))]
    with pytest.raises(UserError, match=rf"bad\.png {problem}.*strict=False"):
        model.embed(paths)
    np.testing.assert_allclose(np.linalg.norm(model.embed(paths, strict=False), axis=1), [0, 1], atol=1e-6)
    assert f"bad.png {problem}" in caplog.text
    assert not model.embed(paths[0], strict=False).any()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("absent.jpg", "does not exist"),
        (".", "is a folder"),
        ([None], "has the type NoneType"),  # cv2.imread returns None for a missing file.
        (np.zeros((112, 112, 3)), "float64 pixels"),
        (np.zeros((3, 112, 112), np.uint8), r"shape \(3, 112, 112\)"),
    ],
)
def test_an_item_that_is_no_image_is_refused(model, images, message):
    with pytest.raises(UserError, match=message):
        model.embed(images, strict=False)


def test_aligned_overrides_the_size(model):
    black = np.zeros((112, 112, 3), np.uint8)
    assert model.embed(black).any()
    with pytest.raises(UserError, match="has no face"):
        model.embed(black, aligned=False)
    with pytest.raises(UserError, match="not an aligned 112×112 crop"):
        model.embed(Image.open(io.BytesIO(photo(0, 0, 224))), aligned=True)


def test_a_given_detector_checks_each_of_a_few_crops(reader, model, monkeypatch):
    crop = Image.open(io.BytesIO(photo(0, 0)))
    checking = facenoise.load_model(reader, weights="given.pth", **RGB)
    np.testing.assert_array_equal(checking.embed(crop), model.embed(crop))
    for module in ("on_demand", "aligned_photos"):
        monkeypatch.setattr(f"facenoise.alignment.{module}.is_misplaced", lambda _: True)
    np.testing.assert_array_equal(checking.embed(crop), model.embed(crop, aligned=False))
    assert not np.array_equal(checking.embed(crop), model.embed(crop))


def test_a_landmark_file_matches_the_end_of_a_path(model, reader, tmp_path):
    path = write(tmp_path / "data/a/1.png", photo(0, 0, 224))
    header = ",".join(f"P{point}{axis}" for point in range(1, 6) for axis in "XY")
    table = write(tmp_path / "marks.csv", f"NAME_ID,{header}\na/1,{','.join(map(str, 2 * TEMPLATE.ravel()))}\n")
    by_table = facenoise.load_model(reader, landmarks=table, **RGB).embed(path)
    assert (by_table @ model.embed(path).T).item() > 0.999


def test_an_unknown_pixel_format_is_measured_or_refused_and_never_guessed(reader, tmp_path):
    for options in ({}, {"scaling": "0..1"}, {"channels": "rgb"}):
        with pytest.raises(UserError, match="does not state its pixel format"):
            facenoise.load_model(reader, **options)
    for name, people, numbers in (("few", 2, range(2)), ("singles", 30, [0])):
        with pytest.raises(UserError, match="do not show which pixel format"):
            facenoise.load_model(
                reader, data=write_people(tmp_path / name, {f"p{i}": i for i in range(people)}, numbers)
            )
    data = write_people(tmp_path / "data", {f"p{i}": i for i in range(15)})
    paths, expected = embedded_by_the_command(data, tmp_path, model=reader)
    np.testing.assert_allclose(facenoise.load_model(reader, data=data).embed(paths), expected, atol=1e-3)


def test_an_npz_is_no_model_here():
    with pytest.raises(UserError, match=r"numpy\.load"):
        facenoise.load_model("set.npz")


@pytest.mark.parametrize("images", ["photo.JPG", ["a.jpg", "b.jpg"]])
def test_the_command_points_here_for_single_images(reader, tmp_path, images):
    with pytest.raises(UserError, match="load_model"):
        facenoise.embed(images, tmp_path / "e.npz", model=reader)


def test_one_shrunk_photo_is_not_taken_for_a_crop(shared, unpacked, weights, monkeypatch):
    monkeypatch.setattr("facenoise.alignment.locator.load_weights", lambda _: load_weights(weights))
    model = facenoise.load_model(shared / "models/edgeface_xs.onnx", **RGB)
    crop = Image.open(min((unpacked / "lfw-112").rglob("*.jpg")))
    loose = Image.new("RGB", (200, 200), "grey")
    loose.paste(crop, (44, 44))
    assert (model.embed(crop) @ model.embed(loose.resize((112, 112))).T).item() > 0.7
