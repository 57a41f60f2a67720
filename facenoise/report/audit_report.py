"""An audit's report.html. Faces come in shards that load on demand, and the first is in the page itself."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facenoise.auditing.verdicts import Audit
from facenoise.data.dataset import Dataset, rank_in_class
from facenoise.data.images import BadImage, decode, encode_jpeg
from facenoise.data.noise_types import CLEAN, CLOSED
from facenoise.report.html import write_page

_SHOWN = 200_000  # Suspects in all. Past that, each identity shows its surest ones.
_FIRST_SHARD, _SHARD = 2000, 300
_SIDE, _QUALITY = 72, 70
_COPIES_SHOWN = 200


def write_audit_report(folder: Path, name: str, audit: Audit, data: Dataset) -> None:
    wrong, sizes = audit.counts[:, 1:].sum(1), audit.counts.sum(1)
    order = np.lexsort((audit.same_as < 0, -wrong, -np.nan_to_num(audit.noise_rate), ~audit.judged & (wrong == 0)))
    order = order[sizes[order] > 0]
    suspects, portraits = _suspects(audit, order), _portraits(audit)
    shown = np.bincount(audit.given[suspects], minlength=len(sizes))
    # An identity with nothing to see still has its portrait, as far as the limit allows.
    load = np.cumsum(shown[order] + 1)
    shards = np.where(load <= 2 * _SHOWN, np.maximum(load - _FIRST_SHARD + _SHARD - 1, 0) // _SHARD, -1)
    contents = _shards(audit, data, order[shards >= 0], shards[shards >= 0], suspects, shown, portraits)
    first = {}
    for number, content in contents:
        if number == 0:
            first = content
            continue
        (folder / "faces").mkdir(exist_ok=True)
        (folder / "faces" / f"{number}.js").write_text(f"receive({number},{json.dumps(content)})", encoding="ascii")

    index = {
        "names": audit.classes.tolist(),
        "order": order.tolist(),
        "shard": shards.tolist(),
        "counts": audit.counts.T.tolist(),
        "sameAs": audit.same_as.tolist(),
        "second": audit.second_person.astype(int).tolist(),
        "judged": audit.judged.astype(int).tolist(),
        "first": first,
        "copies": _copies(audit, data),
    }
    write_page(folder / "report.html", "audit", name=f"Audit of {name}", summary=audit.summary(), index=index)


def _suspects(audit: Audit, order: np.ndarray) -> np.ndarray:
    """The ids to show: by identity in `order`, and the surest first."""
    place = np.zeros(len(audit.classes), np.int64)
    place[order] = np.arange(len(order))
    ids = np.flatnonzero(audit.kinds != CLEAN)
    ids = ids[np.lexsort((audit.probabilities[ids, CLEAN], place[audit.given[ids]]))]
    return ids[np.sort(np.argsort(rank_in_class(audit.given[ids]), kind="stable")[:_SHOWN])]


def _portraits(audit: Audit) -> np.ndarray:
    """(c,) each identity's most typical image."""
    order = np.lexsort((-audit.own, audit.kinds != CLEAN, audit.given))
    return order[np.searchsorted(audit.given[order], np.arange(len(audit.classes))).clip(max=len(order) - 1)]


def _shards(
    audit: Audit,
    data: Dataset,
    order: np.ndarray,
    shards: np.ndarray,
    suspects: np.ndarray,
    shown: np.ndarray,
    portraits: np.ndarray,
) -> Iterator[tuple[int, dict[str, Any]]]:
    numbers, starts = np.unique(shards, return_index=True)
    done, made = 0, dict[int, str]()  # Many shards show one rival's portrait.
    for number, labels in zip(numbers.tolist(), np.split(order, starts[1:]), strict=True):
        cards: dict[int, list[Any]] = {label: [] for label in labels.tolist()}
        people = {*cards, *(twin for twin in audit.same_as[labels].tolist() if twin >= 0)}
        ids = suspects[done : (done := done + shown[labels].sum())]
        for i, name, face in zip(ids.tolist(), data.images.names(ids).tolist(), _thumbnails(data, ids), strict=True):
            kind = int(audit.kinds[i])
            rival = int(audit.rival[i]) if kind == CLOSED else -1
            people |= {rival} - {-1}
            card = [name, rival, round(float(audit.probabilities[i, kind]), 2), face]
            cards[int(audit.given[i])].append(card)
        new = [label for label in people if label not in made]
        made.update(zip(new, _thumbnails(data, portraits[new]), strict=True))
        yield number, {"cards": cards, "portraits": {label: made[label] for label in people}}


def _copies(audit: Audit, data: Dataset) -> list[Any]:
    """Pairs of a near-duplicate and its original, each as its name, label and face."""
    copies = np.flatnonzero(audit.duplicate_of >= 0)[:_COPIES_SHOWN]

    def cards(ids: np.ndarray) -> Iterator[tuple[str, int, str]]:
        return zip(data.images.names(ids).tolist(), audit.given[ids].tolist(), _thumbnails(data, ids), strict=True)

    return list(zip(cards(copies), cards(audit.duplicate_of[copies]), strict=True))


def _thumbnails(data: Dataset, ids: np.ndarray) -> list[str]:
    return [_thumbnail(image) for image in data.images.read(ids)]


def _thumbnail(image: bytes) -> str:
    """Encoded afresh, so that no bytes of the user's reach the browser."""
    try:
        pixels = decode(image)
    except BadImage:
        return ""
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_LINEAR)
    return base64.b64encode(encode_jpeg(small, _QUALITY)).decode()
