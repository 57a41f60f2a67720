"""Takes a run to its end: trains it, exports the model, audits the labels, and writes the results."""

from pathlib import Path
from typing import Any

from facenoise.auditing.memorising import OwnTraining, own_training
from facenoise.auditing.verdicts import Audit
from facenoise.auditing.whole_set import audit_set
from facenoise.data.noise_types import noise_rates
from facenoise.devices import all_cores, pick_device
from facenoise.distributed import any_rank, gather_json, is_main, job
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.exporting.onnx_export import export_backbone
from facenoise.files import locked, read_json, write_json
from facenoise.progress import log
from facenoise.recipe import Recipe
from facenoise.report.audit_folder import Origin, write_audit
from facenoise.report.run_report import write_report
from facenoise.training.experiment import Experiment, explain_faults
from facenoise.training.outcome import describe_outcome
from facenoise.training.run_folder import RunFolder
from facenoise.weights.provenance import trained_on


def run_to_the_end(recipe: Recipe, folder: RunFolder, *, dry_run: bool) -> dict[str, Any]:
    """Train or resume a resolved recipe, then export the model, audit the labels and write the report.

    Every rank calls this.

    Returns:
        The content of metrics.json, or with `dry_run` only the experiment's summary.
    """
    device = pick_device(recipe.runtime.device)
    with job(device), explain_faults():
        experiment = Experiment(recipe, folder, device)
        if dry_run:
            return experiment.summary
        with folder.claim(recipe, experiment.run_data.train):
            metrics = experiment.run()
            if is_main():
                _export(experiment)  # The export comes first, so that a failing audit cannot cost the model.
            metrics |= _before_and_after(experiment, metrics)
            audit = _final_audit(experiment)
            noise = _estimated_noise(audit, folder, metrics["method_noise"]) if is_main() else None
            metrics["estimated_noise"] = gather_json(noise)[0]
            if is_main():
                _write_results(experiment, metrics, has_audit=bool(audit) or folder.audit.exists())
    # Only rank 0 holds the audit. It writes the files after the job, so that no other rank has to wait for that.
    if audit:
        with locked(folder.path):
            teacher = recipe.model.teacher
            model = Path(teacher).name if teacher else f"{folder.path.resolve().name}/{folder.onnx.name}"
            is_applicable = bool(recipe.data.path) and experiment.run_data.truth is None
            source = Path(recipe.data.path or folder.path)
            origin = Origin(source, model, is_own_model=not teacher, is_applicable=is_applicable)
            write_audit(folder.audit, audit, experiment.run_data.whole, origin)
    return metrics


def _export(experiment: Experiment) -> None:
    folder = experiment.folder
    if experiment.recipe.model.is_for_faces and not folder.onnx.exists():
        log.info("Exporting %s.", folder.onnx)
        with all_cores():
            export_backbone(experiment.method.net.backbone, folder.onnx, trained_on(folder.path))


def _before_and_after(experiment: Experiment, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of metrics.json that compare the finished model with the model before training."""
    model = experiment.recipe.model
    before, accuracies = experiment.verify_first_backbone()
    pair_sets = experiment.run_data.pair_sets
    outcome = describe_outcome(pair_sets, before, experiment.results, start=model.init, fault=metrics["warning"])
    return {
        "accuracy_before": accuracies,
        "verification_before": [result.as_dict() for result in before],
        "outcome": outcome if model.is_for_faces else None,
    }


def _final_audit(experiment: Experiment) -> Audit | None:
    """Audit every image, and return the audit on rank 0. Return None if the run needs no audit or already has one.

    A teacher's embeddings are used if there are any. Otherwise the finished model judges, or, if it has memorised the
    labels, the method's probabilities from during training do.
    """
    recipe = experiment.recipe
    method = experiment.method
    (exists,) = any_rank(experiment.folder.audit.exists())  # An audit is never replaced: the user may have edited it.
    if exists or not (recipe.model.is_for_faces and recipe.method.noise_aware):
        return None
    log.info("Auditing the labels.")
    data = experiment.run_data.whole
    if teacher := recipe.model.teacher:
        embedder = experiment.teacher
        batches = experiment.teacher_batches(data)
        training = own_training(Path(teacher), data)
    else:
        embedder = TorchEmbedder(method.net.backbone)
        batches = embed_batches(embedder, data.images, experiment.device)
        training = OwnTraining(experiment.run_data.trained)
        if estimate := method.noise_estimate():
            training = OwnTraining(experiment.run_data.trained, estimate.kinds, estimate.settled)
    return audit_set(embedder, batches, data, experiment.device, experiment.folder.path, training)


def _estimated_noise(
    audit: Audit | None, folder: RunFolder, method_noise: dict[str, Any] | None
) -> dict[str, Any] | None:
    """Return the run's `estimated_noise`: its audit's rates, or the method's rates if the run has no audit."""
    if audit:
        summary = audit.summary()
        rates = noise_rates(summary["closed_rate"], summary["open_rate"])
        return {**rates, "settled": summary["reliable"], "unreliable_because": summary["unreliable_because"]}
    if folder.audit.exists() and folder.metrics.is_file():  # The call that wrote the audit recorded the rates.
        return read_json(folder.metrics).get("estimated_noise", method_noise)
    return method_noise


def _write_results(experiment: Experiment, metrics: dict[str, Any], *, has_audit: bool) -> None:
    """Write metrics.json and the report."""
    folder = experiment.folder
    run_data = experiment.run_data
    write_json(folder.metrics, metrics)
    estimate = experiment.method.noise_estimate()
    write_report(folder.report, metrics, experiment.results, run_data.train, estimate, run_data.truth, has_audit)
