"""`facenoise verify` measures a model on benchmarks of face pairs."""

from dataclasses import replace
from pathlib import Path

from facenoise.data.loading.loader import explain_dead_workers
from facenoise.devices import pick_device
from facenoise.distributed import is_main, job
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.opening import open_embedder
from facenoise.errors import explain_memory, require
from facenoise.evaluation.benchmark_files import open_pair_sets
from facenoise.evaluation.embedding import embed_pair_set
from facenoise.evaluation.groups import rates_by_group, read_groups
from facenoise.evaluation.metrics import Verification, pair_cosines, score_cosines
from facenoise.files import StrPath, require_new, staged
from facenoise.report.plots import roc_figure
from facenoise.report.worst_pairs import worst_pairs, write_worst_pairs

_MEMORY_CURE = "Close other programs, or give fewer benchmarks at once."


def verify(
    model: StrPath,
    *benchmarks: StrPath,
    roc: StrPath | None = None,
    worst: StrPath | None = None,
    groups: StrPath | None = None,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
) -> list[Verification]:
    """Measure how well a model tells pairs of one person from pairs of two.

    Under torchrun, every process calls this and embeds a share of the images.

    Args:
        model: A run folder, a checkpoint, arcface_torch's weights, an ONNX embedder, an InsightFace pack's name, or
            an .npz of `paths` and `embeddings`.
        benchmarks: The .bin files, pair lists, or folders that hold them. Their images must be aligned crops,
            except IJB's.
        roc: A new .png, .svg or .pdf file for the ROC curves.
        worst: A new .html file, for pictures of the pairs that the model gets most wrong.
        groups: A table with the columns `person` (a folder's name) and `group`. Each group then gets its error rates
            at the common threshold.
        channels: The channel order of another trainer's model, "rgb" or "bgr". By default a trial finds it.
        scaling: The model's pixel scaling: "-1..1", "0..1", "0..255" or "imagenet". By default a trial finds it.
        embedding: The name of the model's output, if several outputs could be the embedding.

    Returns:
        A result for each benchmark, with the fields of `--json` as attributes: `name`, the ten-fold `accuracy` and
        its `std`, `auc`, `tar_at_far`, and more.

    Raises:
        UserError: If the model or a benchmark cannot be read, an image is missing or not aligned, or `roc` exists.
    """
    require(benchmarks, "Give at least one benchmark.")
    if roc:
        require(Path(roc).suffix.lower() in (".png", ".svg", ".pdf"), f"{roc} must end in .png, .svg or .pdf.")
        require_new(Path(roc))
    if worst:
        require(Path(worst).suffix.lower() == ".html", f"{worst} must end in .html.")
        require_new(Path(worst))
    group_of_person = read_groups(Path(groups)) if groups else None
    device = pick_device()
    results = []
    pictured = []
    with job(device), explain_memory(_MEMORY_CURE), explain_dead_workers():
        pair_sets = open_pair_sets(benchmarks)
        embedder = open_embedder(model, device, pair_sets[0].as_dataset, ModelOptions(channels, scaling, embedding))
        for pair_set in pair_sets:
            cosines = pair_cosines(pair_set.pairs, embed_pair_set(embedder, pair_set, cached=True))
            result = score_cosines(pair_set, cosines)
            if group_of_person is not None:
                result = replace(result, groups=rates_by_group(pair_set, cosines, result.threshold, group_of_person))
            if worst:
                pictured.append(worst_pairs(pair_set, cosines, result))
            results.append(result)
        if roc and is_main():
            with staged(Path(roc)) as scratch:
                roc_figure(results).savefig(scratch, dpi=150)
        if worst and is_main():
            write_worst_pairs(Path(worst), Path(model).resolve().name, pictured, benchmarks)
    return results
