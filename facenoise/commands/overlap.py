"""`facenoise overlap` finds the people and the pictures that two sets share."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from facenoise.alignment.on_demand import AlignOptions, as_crops
from facenoise.auditing.memorising import own_training
from facenoise.auditing.verdicts import Audit
from facenoise.auditing.whole_set import audited, with_chosen_faces
from facenoise.data.dataset import Dataset
from facenoise.devices import pick_device
from facenoise.distributed import is_main
from facenoise.embedding.conventions import ModelOptions
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.opening import open_embedder
from facenoise.embedding.shared_job import scratch_beside, shared_job
from facenoise.evaluation.people import open_people
from facenoise.files import StrPath, staged
from facenoise.overlaps.matching import AuditedSet, Overlap, find_overlap
from facenoise.overlaps.tables import SIDES, digest, write_chosen_faces, write_overlap_tables
from facenoise.report.overlap_report import PicturedSet, write_overlap_report
from facenoise.weights.pretrained import DEFAULT_PACK


def overlap(
    a: StrPath,
    b: StrPath,
    *,
    model: StrPath = DEFAULT_PACK,
    out: StrPath,
    channels: str | None = None,
    scaling: str | None = None,
    embedding: str | None = None,
    weights: StrPath | None = None,
    landmarks: StrPath | None = None,
    detector: StrPath | None = None,
    bom: bool = False,
    distributed: bool = False,
) -> dict[str, Any]:
    """Find the people and the pictures that two sets share, and write tables for `pack` and a report.

    Args:
        a: A data set or a benchmark. Its labels may be noisy, and its images raw photos.
        b: The data set or benchmark to compare it with.
        model: Any model that `audit` takes. An .npz must hold the images of both sets.
        out: A new folder for the results.
        channels: The channel order of another trainer's model, "rgb" or "bgr". By default a trial finds it.
        scaling: The model's pixel scaling: "-1..1", "0..1", "0..255" or "imagenet". By default a trial finds it.
        embedding: The name of the model's output, if several outputs could be the embedding.
        weights: A copy of RetinaFace's weights, for aligning raw photos. By default they are downloaded once.
        landmarks: A landmark file to use instead of a detector.
        detector: The name or folder of an InsightFace pack, whose detector is used instead of RetinaFace.
        bom: Whether to start the CSV files with a byte-order mark, without which Excel garbles accents.
        distributed: Whether torchrun's processes share the work. Every process must then make this call.

    Returns:
        The summary that `--json` prints. `people` has the labels `a` and `b` of each person in both sets, and a
        `score` near 1 for one person and near 0 for two. `near_misses` has the same form, `duplicates` counts pairs
        of images, `strays` counts mislabelled images that show a person of the other set, and `reliable` says
        whether the model is strong enough.

    Raises:
        UserError: If `out` exists, a set or the model cannot be read, or a set has fewer than 2 identities.
    """
    paths = (Path(a), Path(b))
    align_options = AlignOptions(weights, landmarks, detector)
    device = pick_device()
    with shared_job(device, distributed=distributed), ExitStack() as stores:
        scratch = scratch_beside(Path(out))
        photos = [open_people(path) for path in paths]
        get_crops = cache(lambda: [as_crops(data, align_options) for data in photos])
        options = ModelOptions(channels, scaling, embedding)
        embedder = open_embedder(model, device, lambda: max(get_crops(), key=_images_per_class), options)
        crops = get_crops()
        sides = []
        for data in crops:
            batches = embed_batches(embedder, data.images, device, cached=True, mirror=False)
            auditing = audited(embedder, batches, data, device, scratch, own_training(Path(model), data))
            embeddings, audit = stores.enter_context(auditing)
            sides.append(AuditedSet(embeddings, audit, with_chosen_faces(data, audit.faces).images))
        found = find_overlap(sides[0], sides[1], scratch)
        writes = is_main()

    audits = [side.audit for side in sides]
    summary = _summary(found, paths, audits)
    if writes:
        with staged(Path(out)) as folder:
            folder.mkdir()
            stamp = summary | _ties_to_data(summary, photos, crops, align_options)
            write_overlap_tables(folder, found, photos[0], photos[1], stamp, bom=bom)
            for side, audit in zip(SIDES, audits, strict=True):
                write_chosen_faces(folder, side, audit.faces)
            pictured_a, pictured_b = (
                PicturedSet(with_chosen_faces(data, audit.faces), audit)
                for data, audit in zip(crops, audits, strict=True)
            )
            write_overlap_report(folder, Path(out), found, pictured_a, pictured_b, summary)
    return summary


def _images_per_class(data: Dataset) -> float:
    return len(data) / len(data.classes)


def _summary(found: Overlap, paths: tuple[Path, Path], audits: list[Audit]) -> dict[str, Any]:
    names_in_a, names_in_b = (audit.classes for audit in audits)
    rows = [
        {"a": str(names_in_a[in_a]), "b": str(names_in_b[in_b]), "score": round(similarity, 3)}
        for (in_a, in_b), similarity in zip(found.people, found.similarity.tolist(), strict=True)
    ]
    sets = {
        side: {"path": str(path.resolve()), "images": len(audit.given), "classes": audit.listed}
        for side, path, audit in zip(SIDES, paths, audits, strict=True)
    }
    doubt = _doubt(paths, audits)
    return {
        **sets,
        "people": [row for row, is_same in zip(rows, found.is_same, strict=True) if is_same],
        "near_misses": [row for row, is_same in zip(rows, found.is_same, strict=True) if not is_same],
        "duplicates": len(found.duplicates),
        "strays": sum(map(len, found.strays)),
        "reliable": doubt is None,
        "unreliable_because": doubt,
    }


def _doubt(paths: tuple[Path, Path], audits: list[Audit]) -> str | None:
    """Return why the result is unreliable, if it is. A set with only tiny identities says nothing about the model."""
    judged = [(path, audit) for path, audit in zip(paths, audits, strict=True) if audit.checked.any()]
    doubts = (f"In {path.name}: {audit.unreliable_because}" for path, audit in judged if not audit.reliable)
    return next(doubts, None) if judged else audits[0].unreliable_because


def _ties_to_data(
    summary: dict[str, Any], photos: list[Dataset], crops: list[Dataset], options: AlignOptions
) -> dict[str, Any]:
    """Return each set's summary, plus what `pack` needs to recognise the set and to make the same crops."""
    return {
        side: summary[side] | {"digest": digest(data), "aligned_with": None if aligned is data else options.given()}
        for side, data, aligned in zip(SIDES, photos, crops, strict=True)
    }
