"""The noise model's probabilities for each label, and the verdicts that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN

# A label is changed only above this probability, because a stranger under a listed name does more harm than a dropped
# image.
SURE_TO_RELABEL = 0.9
_LEAST_DOUBT_TO_FLAG = 1 / 3


@dataclass(frozen=True)
class LabelEstimate:
    """The estimate of whether each of N labels is right.

    If two classes show the same person, either label counts as right for that person.

    Attributes:
        p_clean: (N,) the probability that the label is right.
        p_closed: (N,) the probability that the image shows another listed person.
        p_open: (N,) the probability that the image shows nobody listed. It is 1 for an unreadable image.
        p_nearest: (N,) the probability that the image shows `nearest_other`. It is a part of `p_closed`.
        nearest_other: (N,) the nearest class of another person, or the given class if there is no other.
        own_scores: (N,) the whitened cosine to the given person's other images, or 0 if there are none.
        other_scores: (N,) the whitened cosine to `nearest_other`.
        checked: (N,) whether the image is readable and its person has at least `MIN_CLASS_SIZE` different pictures. An
            unchecked label is accepted, unless the image clearly shows a person who can be checked.
        main_class: (c,) the class that represents each class's person. It is the class itself, unless that is a second
            name of the person.
        noise_rate: The share of the checked labels that are wrong.
        overlap: The score overlap, which is the share of right labels that score below the 99th percentile of wrong
            labels. A weaker embedder has a higher overlap. It is 1 if nothing could be judged.
        reliable: Whether the score overlap is low enough to act on the verdicts.
    """

    p_clean: Tensor
    p_closed: Tensor
    p_open: Tensor
    p_nearest: Tensor
    nearest_other: Tensor
    own_scores: Tensor
    other_scores: Tensor
    checked: Tensor
    main_class: Tensor
    noise_rate: float
    overlap: float
    reliable: bool

    @property
    def probabilities(self) -> Tensor:
        """Return (N, 3) the probabilities of clean, closed-set and open-set."""
        return torch.stack([self.p_clean, self.p_closed, self.p_open], dim=1)

    @property
    def noise_types(self) -> Tensor:
        """Return (N,) the verdicts. A wrong label is `CLOSED` if the true class is nearly certain, and else `OPEN`."""
        p_wrong = 1 - self.p_clean
        doubt_to_flag = 0.5 if self.reliable else _best_doubt_to_flag(p_wrong)
        wrong_type = torch.where(self.p_nearest > SURE_TO_RELABEL, CLOSED, OPEN)
        return wrong_type.where(p_wrong > doubt_to_flag, CLEAN)


def _best_doubt_to_flag(p_wrong: Tensor) -> float:
    """Return the threshold on P(wrong) that maximises the expected F1, which is half of that F1.

    A weak embedder leaves many wrong labels below an even chance, so a threshold of 0.5 would miss them.
    """
    is_flagged = p_wrong > _LEAST_DOUBT_TO_FLAG
    expected_f1 = 2 * (p_wrong * is_flagged).sum() / (is_flagged.sum() + p_wrong.sum()).clamp(min=1)
    return max(float(expected_f1) / 2, _LEAST_DOUBT_TO_FLAG)
