import logging
import zipfile

import pytest
from coded_faces import write_people
from helpers import write

import facenoise
from facenoise import UserError
from facenoise.files import cache_folder, sha256_of
from facenoise.models import pretrained
from facenoise.models.pretrained import Pretrained, find_model


@pytest.fixture
def serve(reader, tmp_path, tmp_url, monkeypatch):
    """Makes the reader buffalo_l's embedder, and returns a function that puts a pack on the local server."""
    monkeypatch.setattr(pretrained, "URL", tmp_url)
    monkeypatch.setitem(pretrained.PACKS, "buffalo_l", Pretrained("w600k_r50.onnx", sha256_of(reader)))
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
    assert kept_models() == ["w600k_r50.onnx"]
    archive.unlink()
    assert facenoise.audit(data, out=tmp_path / "second") == first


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
    with pytest.raises(UserError, match="holds another w600k_r50"):
        find_model("buffalo_l")
    serve("other.onnx")
    with pytest.raises(UserError, match="not a whole archive"):
        find_model("buffalo_l")
    write(serve(), "<html>Sign in to this network</html>")
    with pytest.raises(UserError, match="not a whole archive"):
        find_model("buffalo_l")
    assert kept_models() == []


def test_a_damaged_copy_is_named(serve):
    write(cache_folder() / "models/w600k_r50.onnx", "cut short")
    with pytest.raises(UserError, match="is damaged"):
        find_model("buffalo_l")


def test_insightfaces_own_copy_serves_by_name_and_by_folder(serve, reader, tmp_path):
    installed = write(tmp_path / "home/.insightface/models/buffalo_l/w600k_r50.onnx", reader.read_bytes())
    assert find_model("buffalo_l") == find_model(installed.parent) == installed


def test_the_address_is_insightfaces():
    storage = pytest.importorskip("insightface.utils.storage")
    assert storage.model_zoo_download_url("buffalo_l.zip") == f"{pretrained.URL}/buffalo_l.zip"
