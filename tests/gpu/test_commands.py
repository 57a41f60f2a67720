"""The commands on the simulated device, beside their results on the CPU."""

import numpy as np
import pytest
import torch
from helpers import TINY, read_csv, read_landmarks, write
from simulated_cuda import simulated_cuda

import facenoise
from facenoise import UserError
from facenoise.data.loading.dali import has_dali
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.engine import compiling
from facenoise.noise import search

ON_GPU = [*TINY, "runtime.device=cuda", "model.backbone=tiny", "schedule.batch_size=8"]


def test_a_whole_run_with_its_export_and_audit(faces, pair_list, gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "_PAYS_FROM_ACTIVATIONS", 1)
    with caplog.at_level("INFO", "facenoise"):
        metrics = facenoise.train("ms1mv0_extended_t3", data=faces, eval=[pair_list], out=tmp_path, settings=ON_GPU)
    assert "on cuda in fp32" in caplog.text
    assert "Peak GPU memory" in caplog.text
    assert gpu.compiled
    assert len(gpu.names("replay")) > 10
    assert len(read_csv(tmp_path / "audit/samples.csv")) == 70
    (exported,) = facenoise.verify(tmp_path / "model.onnx", pair_list)
    assert exported.auc == pytest.approx(metrics["verification"][0]["auc"], abs=0.01)


def test_fine_tuning_an_onnx_file_with_a_teacher_is_one_graph(train, faces, finished_run, gpu, tmp_path, caplog):
    models = [f"model.init={finished_run / 'model.onnx'}", f"model.teacher={finished_run}", "model.distillation=30"]
    settings = [*models, "schedule.batch_size=8", "runtime.workers=0"]
    metrics = facenoise.train("finetune", data=faces, out=tmp_path / "run", settings=settings)
    assert len(gpu.names("replay")) > 10
    assert "eagerly" not in caplog.text
    assert metrics["history"][-1]["figures"]["distillation"] < 0.2


def test_a_run_in_bf16_moves_between_devices_when_it_resumes(train, tmp_path, gpu, monkeypatch):
    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    gpu.bf16 = True
    for device in ("cuda", "cpu"):
        with monkeypatch.context() as patch, pytest.raises(Stop):
            patch.setattr("facenoise.engine.monitor.Monitor.round_done", stop)
            train(*ON_GPU, "runtime.workers=0", f"runtime.device={device}")
    history = train(*ON_GPU, "runtime.loader=memory")["history"]
    assert [record["stage"] for record in history] == ["warm-up", "reweight", "reweight", "revise"]
    assert history[2]["figures"]["loss"] < history[0]["figures"]["loss"]


def test_cifar_and_compare(cifar, gpu, tmp_path):
    settings = ["model.backbone=small32", "model.embedding_size=16", "schedule.epochs=2", "schedule.batch_size=32"]
    (row,) = facenoise.compare("cifar10_forward", out=tmp_path, data=cifar, seeds=1, settings=settings)
    assert row["benchmark"] == "cifar10"
    with np.load(next(tmp_path.rglob("diagnostics.npz"))) as arrays:
        assert {"losses", "points", "transition_errors"} < set(arrays)
    assert gpu.names("replay")


@pytest.mark.parametrize("model", ["", "model.onnx"])
def test_verify(finished_run, pair_list, model):
    (expected,) = facenoise.verify(finished_run / model, pair_list)
    with simulated_cuda():
        (found,) = facenoise.verify(finished_run / model, pair_list)
    assert found.as_dict() == expected.as_dict()


def test_an_audit_embeds_and_searches_on_the_gpu_though_faiss_is_installed(finished_run, faces, tmp_path, monkeypatch):
    expected = facenoise.audit(faces, model=finished_run, out=tmp_path / "cpu")
    monkeypatch.setenv("FACENOISE_CACHE", str(tmp_path / "cache"))  # Otherwise nothing would be embedded.
    on_gpu = {"embed": [], "search": []}
    forward, nearest = TorchEmbedder.forward, search.nearest

    def watched_nearest(queries, base, k):
        on_gpu["search"].append(queries.is_cuda and base.is_cuda)
        return nearest(queries, base, k)

    monkeypatch.setattr(TorchEmbedder, "forward", lambda it, x: on_gpu["embed"].append(x.is_cuda) or forward(it, x))
    monkeypatch.setattr(search, "nearest", watched_nearest)
    with simulated_cuda():
        found = facenoise.audit(faces, model=finished_run, out=tmp_path / "gpu")
    assert found == expected | {"overlap": pytest.approx(expected["overlap"], abs=1e-3)}
    assert search.has_faiss()
    assert {name: set(found) for name, found in on_gpu.items()} == {"embed": {True}, "search": {True}}


def test_export(finished_run, gpu, tmp_path):
    assert facenoise.export(finished_run, tmp_path / "model.onnx") < 1e-4


def test_align(unpacked, weights, tmp_path, caplog):
    for photo in sorted((unpacked / "photos/lfw").rglob("*.jpg"))[:4]:
        write(tmp_path / "photos" / photo.name, photo.read_bytes())
    facenoise.align(tmp_path / "photos", tmp_path / "cpu", weights=weights)
    with simulated_cuda() as gpu, caplog.at_level("INFO", "facenoise"):
        assert facenoise.align(tmp_path / "photos", tmp_path / "gpu", weights=weights)["aligned"] == 4
    assert "RetinaFace on cuda" in caplog.text
    assert gpu.names("host read")
    found, expected = (read_landmarks(tmp_path / name / "landmarks.csv") for name in ("gpu", "cpu"))
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=0.02)


def test_fp32_is_not_tf32(train, pair_list, gpu, monkeypatch):
    allowed = set()
    forward = torch.nn.Conv2d.forward
    monkeypatch.setattr(
        torch.nn.Conv2d, "forward", lambda *args: allowed.add(torch.backends.cudnn.allow_tf32) or forward(*args)
    )
    train(*ON_GPU, "runtime.workers=0", "runtime.precision=fp32", eval=[pair_list])
    assert allowed == {False}
    assert torch.backends.cudnn.allow_tf32  # The caller's setting is restored.


@pytest.mark.skipif(not has_dali() or torch.cuda.is_available(), reason="needs DALI, and no GPU for it")
def test_when_dali_cannot_start_auto_takes_opencv_and_dali_is_refused(train, caplog):
    with simulated_cuda(), caplog.at_level("INFO", "facenoise"):
        assert train(*ON_GPU, "runtime.workers=0", "schedule.epochs=1", recipe="ms1mv0_arcface")["finished"]
        with pytest.raises(UserError, match=r"DALI cannot start: .* Set runtime\.loader=opencv"):
            train(*ON_GPU, "runtime.loader=dali", out="other")
    assert caplog.text.count("DALI cannot start, so OpenCV decodes") == 1
    assert "Loading with OpenCV." in caplog.messages


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_the_doctor_passes_a_sound_gpu_and_fails_a_stale_graph(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    rows = by_name(facenoise.doctor())
    assert [name for name, row in rows.items() if row["status"] == "failed"] == []
    assert rows["tuned steps"]["status"] == "ok"
    assert "no bf16" in rows["GPU 1"]["detail"]
    assert "onnxruntime-gpu" in rows["onnxruntime"]["detail"]
    assert gpu.names("replay")

    monkeypatch.setattr("facenoise.engine.graphs.tensors_in", lambda _: iter(()))
    stale = by_name(facenoise.doctor())["tuned steps"]
    assert stale["status"] == "failed"
    assert "runtime.graph=false" in stale["detail"]


@pytest.mark.slow
def test_the_benchmark_s_step_is_compiled_and_replayed(gpu):
    (row,) = facenoise.benchmark(backbones=["tiny"], batch_sizes=[8], classes=50, steps_only=True)
    assert (row["device"], row["compiled"], row["graph"]) == ("Simulated GPU", True, True)
    assert row["loss_difference"] < 1e-3
