from pathlib import Path

import numpy as np

from facenoise.devices import pick_device
from facenoise.distributed import is_main, job
from facenoise.errors import require
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.metrics import Verification, score
from facenoise.evaluation.sources import open_benchmarks
from facenoise.files import StrPath, require_new, staged
from facenoise.models.embedding import open_embedder
from facenoise.report.plots import roc_figure


def verify(model: StrPath, *benchmarks: StrPath, roc: StrPath | None = None) -> list[Verification]:
    """Test a run folder, checkpoint, ONNX file or .npz of embeddings. `roc` is a new image file for the curves."""
    require(benchmarks, "Give at least one benchmark.")
    if roc:
        require(Path(roc).suffix.lower() in (".png", ".svg", ".pdf"), f"{roc} must end in .png, .svg or .pdf.")
        require_new(Path(roc))
    device, results = pick_device(), []
    with job(device):
        embedder = open_embedder(Path(model), device)
        for benchmark in open_benchmarks(benchmarks):
            embeddings = embed_pair_set(embedder, benchmark)
            require(np.isfinite(embeddings).all(), f"{model} gives embeddings that are not finite. Check the model.")
            results.append(score(benchmark, embeddings))
        if roc and is_main():
            with staged(Path(roc)) as scratch:
                roc_figure(results).savefig(scratch, dpi=150)
    return results
