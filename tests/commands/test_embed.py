import shutil

import numpy as np
import pytest
from coded_faces import photo, write_people
from helpers import write
from launch import assert_succeeded, ranks

import facenoise
from facenoise import UserError
from facenoise.caching import cache_folder
from facenoise.data.images import decode
from facenoise.embedding.cache import EmbeddingCache
from facenoise.embedding.onnx_embedder import OnnxEmbedder

IMAGES = 25 * 6


@pytest.fixture
def data(tmp_path):
    return write_people(tmp_path / "data", {f"p{i:02d}": i for i in range(25)})


@pytest.fixture
def embedded(monkeypatch):
    """Return a list that records the size of each batch that is added to the cache."""
    sizes = []
    add = EmbeddingCache.add
    monkeypatch.setattr(EmbeddingCache, "add", lambda self, *rows: (sizes.append(len(rows[0])), add(self, *rows)))
    return sizes


def test_it_writes_what_the_model_gives_and_that_serves_as_the_model(data, reader, tmp_path):
    counts = facenoise.embed(data, tmp_path / "e.npz", model=reader)
    assert counts == {"images": IMAGES, "dimensions": 196, "without_embedding": 0}
    stored = np.load(tmp_path / "e.npz")
    assert stored["paths"][7] == "p01/1.png"
    pixels = decode(photo(1, 1))[::8, ::8, 0].ravel() / 127.5 - 1
    np.testing.assert_allclose(stored["embeddings"][7], pixels / np.linalg.norm(pixels), atol=1e-3)

    by_file = facenoise.audit(data, model=tmp_path / "e.npz", out=tmp_path / "by_file")
    by_model = facenoise.audit(data, model=reader, out=tmp_path / "by_model")
    assert by_file == by_model | {"overlap": pytest.approx(by_model["overlap"], abs=1e-4)}


def test_the_file_has_the_labels_and_the_names_from_before_packing(data, reader, tmp_path):
    facenoise.pack(data, tmp_path / "records")
    facenoise.embed(tmp_path / "records", tmp_path / "e.npz", model=reader)
    stored = np.load(tmp_path / "e.npz")
    assert stored["paths"][7].startswith("train.rec#")
    assert (stored["files"][7], stored["labels"][7]) == ("p01/1.png", "p01")
    assert stored["files"].shape == stored["labels"].shape == (IMAGES,)


def test_the_file_follows_its_images_into_records(data, reader, tmp_path):
    facenoise.embed(data, tmp_path / "e.npz", model=reader)
    (data / "p00/0.png").rename(data / "p07/moved.png")
    facenoise.pack(data, tmp_path / "records")
    assert facenoise.audit(tmp_path / "records", model=tmp_path / "e.npz", out=tmp_path / "audit")["closed"] == 1

    write(data / "p00/1.png", photo(0, 99))
    facenoise.pack(data, tmp_path / "changed")
    with pytest.raises(UserError, match="other bytes than 1 images"):
        facenoise.audit(tmp_path / "changed", model=tmp_path / "e.npz", out=tmp_path / "refused")


def test_a_stopped_job_resumes_and_a_second_embeds_only_what_changed(data, reader, embedded, tmp_path, monkeypatch):
    mirrored = OnnxEmbedder.mirrored

    def stop_at_second_batch(self, images):
        if embedded:
            raise KeyboardInterrupt
        return mirrored(self, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OnnxEmbedder, "mirrored", stop_at_second_batch)
        facenoise.embed(data, tmp_path / "stopped.npz", model=reader)
    assert not (tmp_path / "stopped.npz").exists()
    (table,) = cache_folder().glob("embeddings/*/embeddings")
    write(table, table.read_bytes() + b"half a row")  # A killed job can leave half a row.

    facenoise.embed(data, tmp_path / "resumed.npz", model=reader)
    assert embedded[0] < sum(embedded) == IMAGES
    renamed_model = shutil.copy(reader, tmp_path / "renamed.onnx")
    write(data / "p00/0.png", photo(0, 99))
    facenoise.embed(data, tmp_path / "changed.npz", model=renamed_model)
    assert sum(embedded) == IMAGES + 1

    write(data / "p00/0.png", photo(0, 0))
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "empty"))
    facenoise.embed(data, tmp_path / "at_once.npz", model=reader)
    assert np.array_equal(*(np.load(tmp_path / name)["embeddings"] for name in ("resumed.npz", "at_once.npz")))


def test_another_model_does_not_get_the_firsts_embeddings(data, reader, finished_run, tmp_path):
    facenoise.embed(data, tmp_path / "first.npz", model=reader)
    assert facenoise.embed(data, tmp_path / "second.npz", model=finished_run)["dimensions"] == 32


def test_an_unreadable_image_gets_zeros(data, reader, tmp_path, caplog):
    write(data / "p00/2.png", "not an image")
    assert facenoise.embed(data, tmp_path / "e.npz", model=reader)["without_embedding"] == 1
    assert np.flatnonzero(~np.load(tmp_path / "e.npz")["embeddings"].any(1)).tolist() == [2]
    assert "p00/2.png" in caplog.text


def test_it_overwrites_nothing(data, reader, tmp_path):
    mine = write(tmp_path / "e.npz", "mine")
    with pytest.raises(UserError, match="already exists"):
        facenoise.embed(data, mine, model=reader)
    assert mine.read_text() == "mine"


def test_an_audit_runs_without_a_cache(data, reader, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FACENOISE_CACHE", str(write(tmp_path / "a_file", "") / "cache"))
    assert facenoise.audit(data, model=reader, out=tmp_path / "audit")["reliable"]
    assert "embeddings are not kept" in caplog.text


def test_three_processes_write_what_one_does(data, reader, tmp_path, monkeypatch):
    assert_succeeded(ranks(3, "-m", "facenoise", "embed", data, "--model", reader, "-o", tmp_path / "three.npz"))
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "empty"))
    facenoise.embed(data, tmp_path / "one.npz", model=reader)
    assert np.array_equal(*(np.load(tmp_path / name)["embeddings"] for name in ("one.npz", "three.npz")))
