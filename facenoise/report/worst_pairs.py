"""Writes a page of the benchmark pairs on which a model makes its worst errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from facenoise.errors import UserError
from facenoise.evaluation.metrics import Verification
from facenoise.evaluation.pair_set import PairSet
from facenoise.files import StrPath
from facenoise.report.html import shell_command, write_page
from facenoise.report.thumbnails import base64_thumbnail
from facenoise.weights.pretrained import DEFAULT_PACK

_SHOWN = 30  # The number of same-person pairs to show, and also of different-person pairs.


def worst_pairs(pair_set: PairSet, cosines: np.ndarray, result: Verification) -> dict[str, Any]:
    """Return the page's content for one benchmark. `cosines` is the (P,) similarity of each pair."""

    def first(among: np.ndarray, badness: np.ndarray) -> list[dict[str, Any]]:
        rows = np.flatnonzero(among)
        rows = rows[np.argsort(-badness[rows], kind="stable")[:_SHOWN]]
        return [{"cosine": float(cosines[row]), "sides": _sides(pair_set, pair_set.pairs[row])} for row in rows]

    return {"result": result, "same": first(pair_set.same, -cosines), "different": first(~pair_set.same, cosines)}


def _sides(pair_set: PairSet, pair: np.ndarray) -> list[tuple[str, str]]:
    """Return the name and base64 JPEG of both images. A template is shown by its image with the most weight."""
    if pair_set.templates:
        pair = np.array([pair_set.templates.weightiest(template) for template in pair])
    try:
        images = pair_set.images
    except UserError as error:
        raise UserError(f"The worst pairs need their images. {error}") from None
    faces = map(base64_thumbnail, images.read(pair))
    return list(zip(images.source_names(pair), faces, strict=True))


def write_worst_pairs(path: Path, model: str, benchmarks: list[dict[str, Any]], sources: Sequence[StrPath]) -> None:
    """Write the page. `benchmarks` holds the result of `worst_pairs` for each benchmark that `sources` hold."""
    other_model = "antelopev2" if model == DEFAULT_PACK else DEFAULT_PACK
    other_page = path.with_stem(f"{path.stem}-{other_model}")
    command = shell_command("verify", other_model, *map(Path, sources), "--worst", other_page)
    write_page(path, "worst_pairs", name=f"The worst pairs of {model}", benchmarks=benchmarks, next_command=command)
