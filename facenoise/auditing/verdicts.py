"""The result of an audit, for each image and each identity."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from facenoise.auditing.duplicates import find_duplicates
from facenoise.data.dataset import distinct
from facenoise.data.images import TEXT
from facenoise.data.noise_types import CLOSED, NOISE_TYPES, noise_rates
from facenoise.devices import pick_device
from facenoise.errors import require
from facenoise.noise.audit_estimate import Judge
from facenoise.noise.search import Searcher, local_searcher
from facenoise.noise.space import Space
from facenoise.progress import log


@dataclass(frozen=True)
class Audit:
    """Arrays have a row for each of N images, or for each of c identities."""

    classes: np.ndarray  # (c,) the distinct labels
    same_as: np.ndarray  # (c,) the position in `classes` of the same person's main name, or −1
    duplicate_of: np.ndarray  # (N,) the first image of which this is a near-copy, or −1
    probabilities: np.ndarray  # (N, 3) clean, closed-set, open-set
    reliable: bool  # False if the embedder is too weak for its verdicts to be believed.
    given: np.ndarray  # (N,) positions in `classes`
    rival: np.ndarray  # (N,) the nearest other person's position in `classes`
    own: np.ndarray  # (N,) the cosine to the rest of the given person's images
    judged: np.ndarray  # (c,) False if the identity has too few images to judge
    strangers: np.ndarray  # (c,) how many of its open-set images are one person

    @cached_property
    def kinds(self) -> np.ndarray:
        return self.probabilities.argmax(1).astype(np.uint8)

    @property
    def verdict(self) -> np.ndarray:
        """(N,) "clean", "closed" or "open"."""
        return np.array(NOISE_TYPES, TEXT)[self.kinds]

    @property
    def suggested_label(self) -> np.ndarray:
        """(N,) the likely label where the verdict is "closed", and the given one elsewhere."""
        return self.classes[np.where(self.kinds == CLOSED, self.rival, self.given)]

    @cached_property
    def counts(self) -> np.ndarray:
        """(c, 3) each identity's images by verdict."""
        return np.bincount(3 * self.given + self.kinds, minlength=3 * len(self.classes)).reshape(-1, 3)

    @cached_property
    def noise_rate(self) -> np.ndarray:
        """(c,) NaN where the identity has too few images to judge."""
        return np.where(self.judged, self.counts[:, 1:].sum(1) / self.counts.sum(1).clip(min=1), np.nan)

    @cached_property
    def second_person(self) -> np.ndarray:
        """(c,) whether two or more of the identity's wrong images show one other person, listed or not."""
        closed, size = self.kinds == CLOSED, len(self.classes)
        pairs, repeats = np.unique(self.given[closed] * size + self.rival[closed], return_counts=True)
        listed = np.isin(np.arange(size), pairs[repeats > 1] // size)
        return self.judged & (listed | (np.minimum(self.strangers, self.counts[:, 2]) > 1.5))

    def summary(self) -> dict[str, Any]:
        clean, closed, outside = self.counts.sum(0).tolist()
        return {
            "images": len(self.given),
            "classes": len(self.classes),
            **dict(zip(NOISE_TYPES, (clean, closed, outside), strict=True)),
            **noise_rates(closed / len(self.given), outside / len(self.given)),
            "with_second_person": int(self.second_person.sum()),
            "same_as_another": int((self.same_as >= 0).sum()),
            "too_few_to_judge": int((~self.judged).sum()),
            "duplicates": int((self.duplicate_of >= 0).sum()),
            "reliable": self.reliable,
        }


def audit_embeddings(embeddings: Any, labels: Any) -> Audit:
    """Judge (N,) labels, numbers or text, by the images' (N, d) embeddings. Those may be a memory map."""
    embeddings, labels = np.asarray(embeddings), np.asarray(labels)
    require(
        embeddings.ndim == 2 and labels.shape == embeddings.shape[:1] and embeddings.dtype.kind in "fi",
        f"An audit takes (N, d) numbers and (N,) labels, not {embeddings.shape} and {labels.shape}.",
    )
    classes, given = distinct(labels)
    return judge_labels(embeddings, given, classes, local_searcher(pick_device()))


def judge_labels(embeddings: np.ndarray, given: np.ndarray, classes: np.ndarray, searcher: Searcher) -> Audit:
    """`given` are positions in `classes`."""
    require(len(classes) >= 2, "An audit needs images of at least 2 identities.")
    space, labels = Space(embeddings), torch.from_numpy(given.astype(np.int64))
    found = Judge(space, labels, len(classes), searcher).run()
    log.info("Looking for near-duplicates.")
    believed = found.judged & (found.kinds.probabilities[:, 0] > 0.5)
    copies = find_duplicates(space, found.nearest, float(found.own[believed].median().nan_to_num(0.9)))
    return Audit(
        classes=classes,
        same_as=found.person.where(found.person != torch.arange(len(classes)), -1).numpy(),
        duplicate_of=copies.numpy(),
        probabilities=found.kinds.probabilities.numpy(),
        reliable=found.kinds.reliable,
        given=labels.numpy(),
        rival=found.rival.numpy(),
        own=found.own.numpy(),
        judged=labels[found.judged].bincount(minlength=len(classes)).numpy() > 0,
        strangers=found.second.numpy(),
    )
