from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from facenoise.auditing.verdicts import judge_labels
from facenoise.commands.audit import write_audit
from facenoise.data.loading.loader import explain_dead_workers
from facenoise.devices import pick_device
from facenoise.distributed import is_main, job
from facenoise.experiments.experiment import Experiment
from facenoise.experiments.run_folder import RunFolder
from facenoise.files import StrPath, locked, staged, write_json
from facenoise.models.embedders import TorchEmbedder
from facenoise.models.embedding import embed_set
from facenoise.models.onnx_export import export_backbone
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.loading import resolve_recipe
from facenoise.report.run_report import write_report


def train(
    recipe: Recipe | StrPath,
    *,
    data: StrPath | None = None,
    eval: Sequence[StrPath] = (),
    out: StrPath | None = None,
    settings: Iterable[str] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train, verify, export and report in `out`, or carry on with the run there. Returns metrics.json's content.

    With `dry_run`, check everything, write nothing, and return the resolved `recipe`, `data` and `stages`.
    """
    folder = RunFolder(Path(out or Path("runs", "run" if isinstance(recipe, Recipe) else Path(recipe).stem)))
    recipe = resolve_recipe(recipe, data, eval, settings)
    device = pick_device(recipe.runtime.device)
    with job(device):
        experiment = Experiment(recipe, folder, device)
        if dry_run:
            return experiment.summary
        with folder.claim(recipe, experiment.run_data.train), explain_dead_workers():
            metrics = experiment.run()
            if main := is_main():
                _publish(experiment, metrics)
    # One rank audits, which takes long. The others must not wait for it in the job.
    if main and recipe.model.is_for_faces and recipe.method.noise_aware:
        with locked(folder.path), explain_dead_workers():
            _leave_audit(experiment)
    return metrics


def _leave_audit(experiment: Experiment) -> None:
    """The finished model judges every image, except that the method's own verdicts stand, where it has any."""
    folder, method, data = experiment.folder, experiment.method, experiment.run_data.whole
    if folder.audit.exists():  # The user may have edited it.
        return
    log.info("Auditing the labels.")
    embeddings = embed_set(TorchEmbedder(method.net.backbone), data.images, experiment.device, folder.path)
    result = judge_labels(embeddings, data.labels, data.classes)
    if (estimate := method.noise_estimate()) and estimate.kinds is not None:
        result.probabilities[experiment.run_data.trained] = estimate.kinds.float().cpu().numpy()
    with staged(folder.audit) as scratch:
        scratch.mkdir()
        write_audit(scratch, result, data, Path(experiment.recipe.data.path or folder.path))


def _publish(experiment: Experiment, metrics: dict[str, Any]) -> None:
    folder, method, run_data = experiment.folder, experiment.method, experiment.run_data
    write_json(folder.metrics, metrics)
    write_report(folder.report, metrics, experiment.results, run_data.train, method.noise_estimate(), run_data.truth)
    if experiment.recipe.model.is_for_faces and not folder.onnx.exists():
        log.info("Exporting %s.", folder.onnx)
        export_backbone(method.net.backbone, folder.onnx)
