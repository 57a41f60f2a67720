"""Measures photos a second from raw photos to verdicts, beside InsightFace's own pipeline with the same embedder.

It needs the extra `insightface`. Both sides get one thread, and are timed in CPU seconds after their imports.
The audit's time includes loading its models and writing its tables and report. InsightFace's time covers only reading,
detecting, aligning and embedding.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from insightface.model_zoo.arcface_onnx import ArcFaceONNX
from insightface.model_zoo.scrfd import SCRFD
from insightface.utils.face_align import norm_crop
from PIL import Image

import facenoise
from facenoise.data.images import MemoryImages, encode_jpeg
from facenoise.devices import CPU
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.onnx_embedder import OnnxEmbedder, session_options

LARGE = (1600, 1200)
DETECTOR_SIZE = (640, 640)  # This is the size in InsightFace's examples.
BATCH_SIZES = (1, 4, 8, 16, 64)
CROPS = 512
REPEATS = 3  # The fastest of this many repeats counts.


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the CPU time that `work` takes, including that of its child processes."""
    start = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - start


def session(path: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(path, session_options(), providers=["CPUExecutionProvider"])


def enlarged(source: Path, destination: Path) -> Path:
    """Write each photo as a `LARGE` one, with stretched margins. The faces are real, but the detail is not."""
    for path in source.glob("*/*.jpg"):
        square = np.asarray(Image.open(path).resize((LARGE[1], LARGE[1]), Image.Resampling.BICUBIC))
        margin = (LARGE[0] - LARGE[1]) // 2
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(square, ((0, 0), (margin, margin), (0, 0)), "edge")).save(target, quality=90)
    return destination


def compare_pipelines(
    title: str, folder: Path, options: argparse.Namespace, scratch: Path, *, warm_up: bool = False
) -> None:
    files = sorted(folder.glob("*/*.jpg"))
    detector = SCRFD(str(options.detector), session=session(options.detector))
    embedder = ArcFaceONNX(str(options.model), session=session(options.model))

    def insightface() -> None:  # These are the steps of FaceAnalysis.get with only detection and recognition.
        for file in files:
            photo = cv2.imread(str(file))
            for landmarks in detector.detect(photo, input_size=DETECTOR_SIZE)[1]:
                embedder.get_feat(norm_crop(photo, landmarks))

    def audit() -> None:
        os.environ["FACENOISE_CACHE"] = str(scratch / "run/cache")
        given = {"channels": "rgb", "scaling": options.scaling, "weights": options.weights}
        facenoise.audit(folder, model=options.model, out=scratch / "run/audit", **given)

    def time_audit() -> float:
        (scratch / "run").mkdir()
        seconds = cpu_seconds(audit)
        shutil.rmtree(scratch / "run")
        return seconds

    if warm_up:  # A first audit imports what it needs.
        time_audit()
    seconds = [(time_audit(), cpu_seconds(insightface)) for _ in range(options.repeats)]
    ours, theirs = len(files) / np.min(seconds, axis=0)
    print(f"{title}: audit {ours:.1f} photos/s, InsightFace {theirs:.1f}, ratio {ours / theirs:.2f}", flush=True)


def compare_embedding(options: argparse.Namespace) -> None:
    """Time `embed_batches` from JPEG crops, against onnxruntime on inputs that are ready in memory."""
    files = sorted(options.photos.glob("*/*.jpg"))
    crops = [encode_jpeg(np.asarray(Image.open(file).resize((112, 112)))) for file in files]
    images = MemoryImages([crops[i % len(crops)] for i in range(CROPS)])
    embedder = OnnxEmbedder(options.model, ModelOptions("rgb", options.scaling))
    bare = session(options.model)
    inputs = np.random.default_rng(0).uniform(-1, 1, (CROPS, 3, 112, 112)).astype(np.float32)

    def run_bare(size: int) -> Callable[[], object]:
        return lambda: [bare.run(None, {bare.get_inputs()[0].name: part}) for part in np.split(inputs, CROPS // size)]

    works = [lambda: list(embed_batches(embedder, images, CPU, mirror=False)), *map(run_bare, BATCH_SIZES)]
    ours, *by_size = 1000 / CROPS * np.min([list(map(cpu_seconds, works)) for _ in range(options.repeats)], axis=0)
    best = f"{min(by_size):.2f} ms at a batch of {BATCH_SIZES[np.argmin(by_size)]}"
    print(f"Embedding: {ours:.2f} ms an image, bare onnxruntime {best}, ratio {ours / min(by_size):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of LFW's raw photos")
    parser.add_argument("--model", type=Path, required=True, help="an ONNX embedder that takes RGB")
    parser.add_argument("--scaling", default="-1..1")
    parser.add_argument("--detector", type=Path, required=True, help="the ONNX file of an InsightFace detector")
    parser.add_argument("--weights", type=Path, help="RetinaFace's weights")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    compare_embedding(options)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        compare_pipelines("250×250", options.photos, options, scratch, warm_up=True)
        compare_pipelines("1600×1200", enlarged(options.photos, scratch / "large"), options, scratch)


if __name__ == "__main__":
    main()
