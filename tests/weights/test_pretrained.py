import hashlib
import logging
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from coded_faces import write_people
from helpers import write

import facenoise
from facenoise import UserError
from facenoise.caching import cache_folder, cache_subfolder
from facenoise.data.downloads import download_lock
from facenoise.files import sha256_of
from facenoise.weights import pretrained
from facenoise.weights.pretrained import Pack, Pretrained, find_model, pack_detector

DETECTOR = Pretrained("det_10g.onnx", hashlib.sha256(b"a detector").hexdigest())


@pytest.fixture
def serve(reader, tmp_path, tmp_url, monkeypatch):
    """Make the reader buffalo_l's embedder, and return a function that puts a pack on the local server."""
    monkeypatch.setattr(pretrained, "URL", tmp_url)
    monkeypatch.setitem(pretrained.PACKS, "buffalo_l", Pack(Pretrained("w600k_r50.onnx", sha256_of(reader)), DETECTOR))
    monkeypatch.setattr("facenoise.data.downloads.RETRIES", 0)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def put(member="w600k_r50.onnx", content=None):
        with zipfile.ZipFile(tmp_path / "buffalo_l.zip", "w") as archive:
            archive.writestr("det_10g.onnx", "a detector")
            archive.writestr(member, content or reader.read_bytes())
        return tmp_path / "buffalo_l.zip"

    return put


def kept_models():
    return sorted(path.name for path in (cache_folder() / "models").iterdir() if path.suffix != ".lock")


def test_an_audit_needs_no_model_and_downloads_one_once(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO, "facenoise")
    archive = serve()
    data = write_people(tmp_path / "data", {f"p{i}": i for i in range(12)})
    first = facenoise.audit(data, out=tmp_path / "first")
    assert first["reliable"]
    assert "non-commercial" in caplog.text
    assert kept_models() == ["det_10g.onnx", "w600k_r50.onnx"]
    archive.unlink()
    assert facenoise.audit(data, out=tmp_path / "second") == first


def test_auraface_is_downloaded_once_checked_and_needs_no_trial(reader, tmp_path, tmp_url, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "facenoise")
    monkeypatch.setattr(pretrained, "AURAFACE_URL", f"{tmp_url}/glintr100.onnx")
    monkeypatch.setattr(pretrained, "AURAFACE_MODEL", Pretrained("auraface.onnx", sha256_of(reader)))
    monkeypatch.setattr("facenoise.data.downloads.RETRIES", 0)
    served = write(tmp_path / "glintr100.onnx", "another file")
    with pytest.raises(UserError, match=r"invalid hash.*auraface\.onnx"):
        find_model("auraface")
    assert kept_models() == []

    write(served, reader.read_bytes())
    data = write_people(tmp_path / "data", {f"p{i}": i for i in range(12)})
    assert facenoise.audit(data, model="AuraFace", out=tmp_path / "audit")["reliable"]
    assert "allows commercial use" in caplog.text
    assert "Trying" not in caplog.text
    served.unlink()
    assert find_model("auraface").read_bytes() == reader.read_bytes()


def test_verify_takes_a_packs_name(serve, reader, pair_list):
    serve("buffalo_l/w600k_r50.onnx")
    assert facenoise.verify("Buffalo_L", pair_list)[0].auc == facenoise.verify(reader, pair_list)[0].auc


def test_without_the_download_it_says_where_to_put_the_file(serve, reader):
    with pytest.raises(UserError, match="404") as error:
        find_model("buffalo_l")
    assert f"put its w600k_r50.onnx in {cache_folder() / 'models'}" in str(error.value)
    placed = write(cache_folder() / "models/w600k_r50.onnx", reader.read_bytes())
    assert find_model("buffalo_l") == placed


def test_a_wrong_download_is_refused_and_not_kept(serve):
    serve(content=b"another model")
    with pytest.raises(UserError, match="the expected w600k_r50"):
        find_model("buffalo_l")
    serve("other.onnx")
    with pytest.raises(UserError, match="not a whole archive"):
        find_model("buffalo_l")
    write(serve(), "<html>Sign in to this network</html>")
    with pytest.raises(UserError, match="not a whole archive"):
        find_model("buffalo_l")
    assert kept_models() == ["det_10g.onnx"]


def test_a_damaged_copy_is_downloaded_again(serve, reader):
    serve()
    write(cache_folder() / "models/w600k_r50.onnx", bytes(100))
    assert find_model("buffalo_l").read_bytes() == reader.read_bytes()


def test_jobs_that_start_together_download_once(serve, reader, caplog):
    caplog.set_level(logging.INFO, "facenoise")
    serve()
    with ThreadPoolExecutor(4) as jobs:
        (path,) = set(jobs.map(find_model, ["buffalo_l"] * 4))
    assert path.read_bytes() == reader.read_bytes()
    assert caplog.text.count("Downloading") == 1


def test_a_job_stops_waiting_for_one_that_never_releases_the_lock(serve, reader, monkeypatch, caplog):
    monkeypatch.setattr("facenoise.data.downloads.WAIT_SECONDS", 0.1)
    serve()
    with download_lock(cache_subfolder("models") / "buffalo_l"):
        assert find_model("buffalo_l").read_bytes() == reader.read_bytes()
    assert "stops waiting" in caplog.text


def test_one_download_serves_the_detector_and_the_embedder(serve, reader):
    archive = serve()
    assert pack_detector("buffalo_l").read_text() == "a detector"
    archive.unlink()
    assert find_model("buffalo_l").read_bytes() == reader.read_bytes()


@pytest.mark.parametrize("inner", ["", "buffalo_l"])
def test_insightfaces_own_copy_serves_by_name_and_by_folder(serve, reader, tmp_path, inner):
    folder = tmp_path / "home/.insightface/models/buffalo_l"
    installed = write(folder / inner / "w600k_r50.onnx", reader.read_bytes())
    assert find_model("buffalo_l") == find_model(folder) == installed


def test_the_address_is_insightfaces():
    storage = pytest.importorskip("insightface.utils.storage")
    assert storage.model_zoo_download_url("buffalo_l.zip") == f"{pretrained.URL}/buffalo_l.zip"
