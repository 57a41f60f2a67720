"""Checks a small set in IJB-C's layout against a slow reference."""

import json
import os
import shutil
from collections import defaultdict
from itertools import combinations

import cv2
import numpy as np
import pytest
from coded_faces import photo
from helpers import write
from launch import assert_succeeded, ranks
from sklearn.metrics import roc_auc_score

import facenoise
from facenoise import UserError
from facenoise.alignment.warp import TEMPLATE
from facenoise.data.images import decode
from facenoise.embedding.onnx_embedder import OnnxEmbedder
from facenoise.evaluation.benchmark_files import open_pair_sets
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.ijb import LooseCrops
from facenoise.evaluation.people import open_people

BORDER = 20


@pytest.fixture(scope="module")
def ijb(tmp_path_factory):
    """12 people with 3 templates each. A template has a photo and a video, which may show somebody else. Read only."""
    root = tmp_path_factory.mktemp("ijb") / "IJBC"
    rng = np.random.default_rng(0)
    images = []
    for template in range(36):
        for media in [0, *[1] * rng.integers(1, 4)]:
            shown = template // 3 if rng.random() < 0.6 else rng.integers(12)
            grey = cv2.imdecode(np.frombuffer(photo(shown, len(images)), np.uint8), cv2.IMREAD_COLOR)
            crop = (128 + (grey - 128.0) * rng.uniform(0.2, 1)).astype(np.uint8)  # This varies the embeddings' lengths.
            images.append((7 * template + 5, media, round(rng.uniform(0.1, 1), 3), crop))
    images = [images[i] for i in rng.permutation(len(images))]
    landmarks = " ".join(f"{number:.4f}" for number in (TEMPLATE + BORDER).ravel())
    for i, (*_, crop) in enumerate(images):
        write(
            root / f"loose_crop/{i + 1}.png",
            cv2.imencode(".png", np.pad(crop, [[BORDER] * 2] * 2 + [[0, 0]]))[1].tobytes(),
        )
    pairs = [(7 * a + 5, 7 * b + 5, int(a // 3 == b // 3)) for a, b in combinations(range(36), 2)]
    write(
        root / "meta/ijbc_name_5pts_score.txt",
        "".join(f"{i + 1}.png {landmarks} {row[2]}\n" for i, row in enumerate(images)),
    )
    write(
        root / "meta/ijbc_face_tid_mid.txt", "".join(f"{i + 1}.png {row[0]} {row[1]}\n" for i, row in enumerate(images))
    )
    write(root / "meta/ijbc_template_pair_label.txt", "".join(f"{a} {b} {same}\n" for a, b, same in pairs))
    return root, images, pairs


def slow_templates(images):
    by_media = defaultdict(lambda: defaultdict(list))
    for template, media, score, crop in images:
        by_media[template][media].append(2 * score * (crop[::8, ::8, 0].ravel() / 127.5 - 1))
    return {template: sum(np.mean(rows, axis=0) for rows in media.values()) for template, media in by_media.items()}


def test_it_matches_the_slow_reference(ijb, reader):
    root, images, pairs = ijb
    templates = slow_templates(images)
    for cached in (True, False):
        found = embed_pair_set(OnnxEmbedder(reader), open_pair_sets([root])[0], cached=cached)
        np.testing.assert_allclose(found, [templates[key] for key in sorted(templates)], atol=1e-3)

    unit = {key: vector / np.linalg.norm(vector) for key, vector in templates.items()}
    scores = np.array([unit[a] @ unit[b] for a, b, _ in pairs])
    same = np.array([pair[2] for pair in pairs], bool)
    (result,) = facenoise.verify(reader, root.parent, scaling="-1..1")
    assert (result.name, result.auc) == ("ijbc", pytest.approx(roc_auc_score(same, scores)))
    assert list(result.tar_at_far) == ["1e-06", "1e-05", "0.0001", "0.001", "0.01", "0.1"]
    for key, tar in result.tar_at_far.items():
        threshold = min((score for score in scores if np.mean(scores[~same] >= score) <= float(key)), default=1)
        assert tar == pytest.approx(100 * np.mean(scores[same] >= threshold))
        assert result.threshold_at_far[key] == pytest.approx(threshold, abs=1e-4)
    assert 0 < result.tar_at_far["0.01"] < result.tar_at_far["0.1"] < 100


def test_two_processes_agree_and_a_second_run_warps_nothing(ijb, reader, tmp_path, monkeypatch):
    options = "--scaling", "-1..1", "--channels", "rgb", "--json", "--worst", tmp_path / "worst.html"
    results = ranks(2, "-m", "facenoise", "verify", reader, ijb[0], *options)
    assert_succeeded(results)
    read = LooseCrops.read
    monkeypatch.setattr(LooseCrops, "read", lambda self, ids: read(self, ids) if len(ids) == 1 else pytest.fail())
    (result,) = facenoise.verify(reader, ijb[0], scaling="-1..1", channels="rgb")
    assert json.loads(results[0][1][results[0][1].index("[\n") :]) == [result.as_dict()]
    assert (tmp_path / "worst.html").read_text().count("<img") == 120


def test_its_people_can_be_compared_with_a_training_set(ijb):
    assert len(open_people(ijb[0]).classes) == 12


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("meta/ijbc_face_tid_mid.txt", lambda text: text[: text.rindex(b"\n", 0, -1)], "do not list the same images"),
        ("meta/ijbc_name_5pts_score.txt", lambda text: text[:-30], "expected an image and 11 numbers"),
        ("meta/ijbc_template_pair_label.txt", lambda text: text + b"5 6 0\n", "the template 6, which has no images"),
        ("meta/ijbc_template_pair_label.txt", lambda text: text[:-3], "two templates and 1 or 0"),
        ("loose_crop/9.png", lambda image: image[:50], r"9\.png cannot be read"),
    ],
)
def test_a_damaged_copy_is_refused(ijb, reader, tmp_path, file, change, message):
    root = shutil.copytree(ijb[0], tmp_path / "IJBC")
    write(root / file, change((root / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        facenoise.verify(reader, root, scaling="-1..1")


def templates_of(root, reader, cached):
    return embed_pair_set(OnnxEmbedder(reader), open_pair_sets([root])[0], cached=cached)


def test_a_photo_that_is_replaced_with_the_same_size_and_time_is_embedded_again(ijb, reader, tmp_path):
    root = shutil.copytree(ijb[0], tmp_path / "IJBC")
    results = []
    for level in (50, 200):
        path = write(
            root / "loose_crop/9.png", cv2.imencode(".bmp", np.full((152, 152, 3), level, np.uint8))[1].tobytes()
        )
        os.utime(path, (1e9, 1e9))
        results.append(templates_of(root, reader, cached=True))
    assert not np.allclose(*results)
    np.testing.assert_allclose(results[1], templates_of(root, reader, cached=False), atol=1e-5)


@pytest.mark.parametrize("side", [14, 1])
def test_a_tiny_photo_is_part_of_the_benchmark(ijb, reader, tmp_path, side):
    root = shutil.copytree(ijb[0], tmp_path / "IJBC")
    write(root / "loose_crop/1.png", cv2.imencode(".png", np.full((side, side, 3), 200, np.uint8))[1].tobytes())
    faces = root / "meta/ijbc_name_5pts_score.txt"
    landmarks = " ".join(map(str, (TEMPLATE * side / 112).ravel()))
    write(faces, f"1.png {landmarks} 0.5\n" + faces.read_text().partition("\n")[2])
    assert facenoise.verify(reader, root, scaling="-1..1", channels="rgb")[0].pairs == len(ijb[2])
    crop = decode(open_pair_sets([root])[0].images.read(np.array([0]))[0])
    assert crop[56, 56, 0] == (200 if side > 1 else 0)


def test_a_file_that_is_no_image_is_reported_before_anything_is_embedded(ijb, reader, tmp_path, monkeypatch):
    root = shutil.copytree(ijb[0], tmp_path / "IJBC")
    write(root / "loose_crop/99.png", bytes(500))
    monkeypatch.setattr(OnnxEmbedder, "mirrored", lambda *_: pytest.fail("It embedded a batch."))
    with pytest.raises(UserError, match=r"99\.png cannot be read"):
        templates_of(root, reader, cached=True)
