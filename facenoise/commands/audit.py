"""`facenoise audit` finds the wrong labels in a data set."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.memorising import own_training
from facenoise.auditing.tables import read_stamp
from facenoise.auditing.whole_set import audit_set
from facenoise.cleaning.carrying import EarlierReview
from facenoise.cleaning.record import DECISIONS
from facenoise.data.formats.opening import open_photos
from facenoise.devices import pick_device
from facenoise.distributed import gather_json, is_main
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.shared_job import scratch_beside, shared_job
from facenoise.errors import UserError, require
from facenoise.files import StrPath
from facenoise.progress import log
from facenoise.report.audit_folder import Origin, write_audit
from facenoise.weights.pretrained import DEFAULT_PACK


def audit(
    data: StrPath,
    *,
    model: StrPath = DEFAULT_PACK,
    out: StrPath,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    decisions: StrPath | None = None,
    bom: bool = False,
    distributed: bool = False,
) -> dict[str, Any]:
    """Give a verdict on every label of a data set, and write the tables and a report.

    Crops and embeddings are cached, so a stopped audit resumes, and a second audit reuses them.

    Args:
        data: A RecordIO folder or file, a folder of class folders, or a list file. Raw photos are aligned first.
            Photos that are in no class folder are sorted into people.
        model: A run folder, a checkpoint, an ONNX embedder, an .npz of `paths` and `embeddings`, or the name of an
            InsightFace pack. A pack is downloaded once, and is for non-commercial research. The name "auraface"
            gives a model that allows commercial use.
        out: A new folder for the results.
        channels: The channel order of another trainer's model, "rgb" or "bgr". By default a trial finds it.
        scaling: The model's pixel scaling: "-1..1", "0..1", "0..255" or "imagenet". By default a trial finds it.
        embedding: The name of the model's output, if several outputs could be the embedding.
        weights: A copy of RetinaFace's weights, for aligning raw photos. By default they are downloaded once.
        landmarks: A landmark file to use instead of a detector.
        detector: The name or folder of an InsightFace pack, whose detector is used instead of RetinaFace.
        decisions: An earlier audit's folder. The decisions from its `review`, and the edits of its tables, are
            carried over. They also tell the new audit who owns each folder.
        bom: Whether to start the CSV files with a byte-order mark, without which Excel garbles accents.
        distributed: Whether torchrun's processes share the work. Every process must then make this call.

    Returns:
        The summary that `--json` prints: counts of images by verdict, the noise rates, whether the audit is
        `reliable`, and `unreliable_because`.

    Raises:
        UserError: If `out` exists, the data or the model cannot be read, or there are neither 2 identities nor
            photos without a label.
    """
    source = Path(data)
    align_options = AlignOptions(weights, landmarks, detector)
    device = pick_device()
    with shared_job(device, distributed=distributed):
        if is_main() and not decisions:
            _warn_of_earlier_review(Path(out), source)
        scratch = scratch_beside(Path(out))
        photos = open_photos(source, loose=True)
        earlier = EarlierReview(Path(decisions), photos) if decisions else None
        get_crops = cache(lambda: as_crops(photos, align_options))
        embedder = open_embedder(model, device, get_crops, ModelOptions(channels, scaling, embedding))
        crops = get_crops()
        batches = embed_batches(embedder, crops.images, device, cached=True, mirror=False)
        training = own_training(Path(model), crops)
        result = audit_set(embedder, batches, crops, device, scratch, training, earlier.evidence() if earlier else None)
        summary: dict[str, Any] = gather_json(result.summary() if result else None)[0]
    if result:  # Only rank 0 has the result. It writes after the job ends, so the other ranks need not wait.
        origin = Origin(source, Path(model).resolve().name, training is not None, align_options, earlier)
        write_audit(Path(out), result, crops, origin, bom=bom)
    return summary


def _warn_of_earlier_review(out: Path, source: Path) -> None:
    """Warn if an audit of the same data has a review that would be left behind."""
    require(
        not (out / DECISIONS).exists(),
        f"{out} already exists, with the decisions of a review. Choose another --out, and give --decisions {out}.",
    )
    for path in out.resolve().parent.glob(f"*/{DECISIONS}"):
        with suppress(UserError):
            if read_stamp(path.parent).get("source") == str(source.resolve()):
                log.warning("%s has a review of this data. To carry it over, give it with --decisions.", path.parent)
