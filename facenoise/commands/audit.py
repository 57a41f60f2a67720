"""`facenoise audit`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.whole_set import audit_set
from facenoise.data.dataset import Dataset
from facenoise.data.formats.sources import open_crops
from facenoise.data.loading.loader import explain_dead_workers
from facenoise.data.split import split_validation
from facenoise.devices import pick_device
from facenoise.distributed import alone, gather_json, is_main, job
from facenoise.errors import explain_memory
from facenoise.experiments.audit_folder import write_audit
from facenoise.files import StrPath, require_new, staged
from facenoise.models.embedding import is_precomputed, open_embedder
from facenoise.models.provenance import trained_on

_MEMORY_CURE = "Close other programs, or use a larger machine. CUDA_VISIBLE_DEVICES= keeps the audit off the GPU."


def audit(data: StrPath, *, model: StrPath, out: StrPath, distributed: bool = False) -> dict[str, Any]:
    """Give a verdict on every label of a data set, and write the tables and a report.

    Args:
        data: Aligned crops: a RecordIO folder or file, a folder of class folders, or a list file.
        model: A run folder, a checkpoint, an ONNX embedder, or an .npz of `paths` and `embeddings`.
        out: A new folder.
        distributed: Under torchrun, share the work. Every process must then make this call.

    Returns:
        The summary that `--json` prints: counts of images by verdict, the noise rates, `reliable`, and if it is
        not, `unreliable_because`.

    Raises:
        UserError: If `out` exists, the data or the model cannot be read, or there are fewer than 2 identities.
    """
    source = Path(data)
    device = pick_device()
    with ExitStack() as stack:
        processes = job(device) if distributed else alone()
        with processes, explain_memory(_MEMORY_CURE), explain_dead_workers():
            if is_main():
                require_new(Path(out))
            dataset = open_crops(source)
            needs_model = is_main() or not is_precomputed(Path(model))
            embedder = open_embedder(Path(model), device) if needs_model else None
            scratch = stack.enter_context(staged(Path(out))) if is_main() else None
            if scratch:
                scratch.mkdir()
            result = audit_set(embedder, dataset, device, scratch, _own_training(Path(model), dataset))
            summary = gather_json(result.summary() if result else None)[0]
        # The other ranks have nothing more to do, and have left.
        if result and scratch:
            write_audit(scratch, result, dataset, source)
    return summary


def _own_training(model: Path, data: Dataset) -> OwnTraining | None:
    """Which of the images `model` was trained on, if it is known to come from a run on this data."""
    run = trained_on(model)
    if not run:
        return None
    trained = split_validation(data.labels, run.validation, run.seed)[0] if run.validation else np.arange(len(data))
    return OwnTraining(trained) if data.select(trained).fingerprint() == run.fingerprint else None
