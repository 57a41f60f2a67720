"""What the noise model says about each label, and the verdicts that follow from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from facenoise.data.noise_types import CLEAN, CLOSED, OPEN

# A dropped image costs little, and a stranger under a listed name costs more. So a label moves only when it is sure.
SURE_TO_RELABEL = 0.9
_LEAST_DOUBT_TO_FLAG = 1 / 3


@dataclass(frozen=True)
class LabelEstimate:
    """Whether each of N labels is right. Where two classes are one person, either label is right for that person.

    Attributes:
        p_clean: (N,) the probability that the label is right.
        p_closed: (N,) that the image shows another listed person.
        p_open: (N,) that it shows nobody listed. It is 1 for an unreadable image.
        p_nearest: (N,) that it shows `nearest_other`. This is part of `p_closed`.
        nearest_other: (N,) the nearest class of another person, or the given one if there is none.
        own_scores: (N,) the cosine, after whitening, to the rest of the given person's images; 0 if there are none.
        other_scores: (N,) that to `nearest_other`.
        checked: (N,) bool: the image is readable, and its person has at least `MIN_CLASS_SIZE` different pictures.
            If not, its label is believed unless it clearly shows a person who has.
        main_class: (c,) the class that stands for each class's person: itself, unless it is a second name.
        noise_rate: The share of the checked labels that are wrong.
        overlap: The share of right labels that score no better than one wrong label in 100 does. The higher it is,
            the weaker the embedder. It is 1 if nothing could be judged.
        reliable: Whether the overlap is low enough for the verdicts to be acted on.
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
        """(N, 3) clean, closed-set and open-set."""
        return torch.stack([self.p_clean, self.p_closed, self.p_open], dim=1)

    @property
    def noise_types(self) -> Tensor:
        """(N,) verdicts: `CLEAN`; `CLOSED` if it is sure whose face a wrong label is on; and `OPEN` otherwise."""
        p_wrong = 1 - self.p_clean
        doubt_to_flag = 0.5 if self.reliable else _best_doubt_to_flag(p_wrong)
        wrong_type = torch.where(self.p_nearest > SURE_TO_RELABEL, CLOSED, OPEN)
        return wrong_type.where(p_wrong > doubt_to_flag, CLEAN)


def _best_doubt_to_flag(p_wrong: Tensor) -> float:
    """A weak embedder leaves many wrong labels under an even chance. F1 is then best if flags start at half of it."""
    is_flagged = p_wrong > _LEAST_DOUBT_TO_FLAG
    expected_f1 = 2 * (p_wrong * is_flagged).sum() / (is_flagged.sum() + p_wrong.sum()).clamp(min=1)
    return max(float(expected_f1) / 2, _LEAST_DOUBT_TO_FLAG)
