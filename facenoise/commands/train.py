"""`facenoise train`"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from facenoise.auditing.memorising import OwnTraining
from facenoise.auditing.tables import STAMP
from facenoise.auditing.verdicts import Audit
from facenoise.auditing.whole_set import audit_set
from facenoise.cleaning.edits import read_stamp
from facenoise.data.noise_types import noise_rates
from facenoise.devices import all_cores, pick_device
from facenoise.distributed import any_rank, gather_json, is_main, job
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.embedding.opening import embed_batches
from facenoise.errors import require
from facenoise.exporting.onnx_export import export_backbone
from facenoise.files import StrPath, locked, write_json
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.recipe.loading import resolve_recipe
from facenoise.report.audit_folder import Origin, write_audit
from facenoise.report.run_report import write_report
from facenoise.training.experiment import Experiment, explain_faults
from facenoise.training.run_folder import RunFolder
from facenoise.weights.provenance import trained_on


def train(
    recipe: Recipe | StrPath,
    *,
    data: StrPath | None = None,
    eval: Sequence[StrPath] = (),
    out: StrPath | None = None,
    settings: Iterable[str] = (),
    extend: StrPath | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Train, verify, export and report, or carry on with the run that is in `out`.

    A method that handles noise also leaves an audit of the labels. Under torchrun, every process calls this.

    Args:
        recipe: A `Recipe`, a Python file that defines `recipe`, or a shipped recipe's name, such as "demo".
        data: Aligned 112×112 crops: a RecordIO folder or file, a folder of class folders, or a list file.
        eval: Benchmarks to verify on after each epoch. Default: the .bin files beside the records.
        out: The run folder. Default: runs/RECIPE.
        settings: Changes to the recipe's fields, such as "schedule.epochs=4".
        extend: An earlier run, to start this new one from: its backbone, and its centres of the people who are
            still in the data. It sets `model.init` and `head.init`.
        dry_run: Check everything, and neither train nor write.

    Returns:
        What metrics.json holds: `accuracy`, `verification`, `estimated_noise`, each epoch's `history`, and more.
        With `dry_run`, only the resolved `recipe`, the `data` and the `stages`.

    Raises:
        UserError: If the recipe, the data or a benchmark is unsound, `out` holds another run, memory runs out, or
            the loss stops being finite. Earlier checkpoints stay intact.
    """
    name = "run" if isinstance(recipe, Recipe) else Path(recipe).stem
    folder = RunFolder(Path(out or Path("runs", name)))
    if extend:
        require(folder.path.resolve() != Path(extend).resolve(), f"{extend} stays as it is. Give --out another folder.")
        settings = [*settings, f"model.init={extend}", f"head.init={extend}"]
    recipe = resolve_recipe(recipe, data, eval, settings)
    device = pick_device(recipe.runtime.device)
    with job(device), explain_faults():
        experiment = Experiment(recipe, folder, device)
        if dry_run:
            return experiment.summary
        with folder.claim(experiment.recipe, experiment.run_data.train):
            metrics = experiment.run()
            if is_main():
                _export(experiment)  # First, so that a failing audit cannot cost the model.
            metrics["accuracy_before"] = experiment.accuracy_before_training()
            audit = _final_audit(experiment)
            metrics["estimated_noise"] = _audited_noise(audit, experiment) or metrics["estimated_noise"]
            if is_main():
                _publish(experiment, metrics, has_audit=bool(audit) or folder.audit.exists())
    if audit:  # On rank 0. The other ranks have nothing more to do, and have left.
        with locked(folder.path):
            model = f"the run {folder.path.resolve().name}"
            origin = Origin(Path(recipe.data.path or folder.path), model, is_own_model=True)
            write_audit(folder.audit, audit, experiment.run_data.whole, origin)
    return metrics


def _publish(experiment: Experiment, metrics: dict[str, Any], *, has_audit: bool) -> None:
    """Writes metrics.json and the report."""
    folder = experiment.folder
    method = experiment.method
    run_data = experiment.run_data
    write_json(folder.metrics, metrics)
    estimate = method.noise_estimate()
    write_report(folder.report, metrics, experiment.results, run_data.train, estimate, run_data.truth, has_audit)


def _export(experiment: Experiment) -> None:
    folder = experiment.folder
    if experiment.recipe.model.is_for_faces and not folder.onnx.exists():
        log.info("Exporting %s.", folder.onnx)
        with all_cores():
            export_backbone(experiment.method.net.backbone, folder.onnx, trained_on(folder.path))


def _final_audit(experiment: Experiment) -> Audit | None:
    """Audits every image with the finished model, or with what the method believed before it could memorise."""
    recipe = experiment.recipe
    method = experiment.method
    (exists,) = any_rank(experiment.folder.audit.exists())  # The user may have edited it.
    if exists or not (recipe.model.is_for_faces and recipe.method.noise_aware):
        return None
    log.info("Auditing the labels.")
    training = OwnTraining(experiment.run_data.trained)
    if estimate := method.noise_estimate():
        training = OwnTraining(experiment.run_data.trained, estimate.kinds, estimate.settled)
    embedder = TorchEmbedder(method.net.backbone)
    data = experiment.run_data.whole
    batches = embed_batches(embedder, data.images, experiment.device)
    return audit_set(embedder, batches, data, experiment.device, experiment.folder.path, training)


def _audited_noise(audit: Audit | None, experiment: Experiment) -> dict[str, Any] | None:
    """`estimated_noise` as the run's audit has it, be that new or from an earlier call. None leaves the method's."""
    estimate = experiment.method.noise_estimate()
    # The audit cannot speak for a method that it has taken nothing from, and a plug-in's figures are its author's.
    if estimate and (estimate.kinds is None or not experiment.recipe.method.is_shipped):
        return None
    stamp = experiment.folder.audit / STAMP
    summary = {}
    if audit:
        summary = audit.summary()
    elif is_main() and stamp.is_file():
        summary = read_stamp(stamp.parent)
    summary = gather_json(summary)[0]
    if "unreliable_because" not in summary:  # No audit, or one that made no allowance for memorising.
        return None
    rates = noise_rates(summary["closed_rate"], summary["open_rate"])
    return {**rates, "settled": summary["reliable"], "unreliable_because": summary["unreliable_because"]}
