"""The largest group of like faces in each class, by pairwise votes. A centroid would blur two people into one."""

from collections.abc import Iterator
from itertools import islice, pairwise

import torch
from torch import Tensor

from facenoise.noise.space import Space

_WINDOW = 256
_MEASURED_ON = 20_000
# Where a link lies, between a random pair's cosine (0) and a typical nearest classmate's (1).
STRICT, LOOSE = 0.65, 0.5


def windows(labels: Tensor) -> Iterator[Tensor]:
    """Ids in runs of up to twice `_WINDOW`. Only a class longer than `_WINDOW` is ever cut, into random pieces."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    ordered, by_class = labels[order].sort(stable=True)
    order, marks = order[by_class], torch.arange(0, len(labels), _WINDOW)
    starts, ends = (torch.searchsorted(ordered, ordered[marks], right=side) for side in (False, True))
    pieces = (ends - starts + _WINDOW - 1) // _WINDOW
    cuts = starts + (marks - starts) // _WINDOW * (ends - starts) // pieces
    return (order[start:stop] for start, stop in pairwise([*cuts.unique().tolist(), len(labels)]))


class Groups:
    def __init__(self, space: Space, labels: Tensor) -> None:
        self.space, generator, same, other = space, torch.Generator().manual_seed(0), [], []
        for ids in islice(windows(labels), 0, None, len(labels) // _MEASURED_ON + 1):
            rows, mates = space.rows(ids), (labels[ids, None] == labels[ids]).fill_diagonal_(False)
            same.append((rows @ rows.T).where(mates, -1).amax(1)[mates.any(1)])
            other.append((rows * space.rows(torch.randint(len(labels), ids.shape, generator=generator))).sum(1))
        nearest, chance = torch.cat(same), torch.cat(other)
        self.typical, self.chance = float(nearest.quantile(0.6)) if len(nearest) else 1.0, float(chance.median())
        self.softness = max(float((chance - self.chance).abs().median()) / 2, 1e-3)

    def cosine_at(self, level: float) -> float:
        return self.chance + level * (self.typical - self.chance)

    def largest(self, labels: Tensor, allowed: Tensor, level: float) -> Tensor:
        """(N,) how far each sample belongs to its class's largest group. `allowed` weights who may be in it."""
        members = torch.zeros_like(allowed)
        for ids in windows(labels):
            if allowed[ids].any():
                rows, mates, weights = self.space.rows(ids), labels[ids, None] == labels[ids], allowed[ids]
                links = torch.sigmoid((rows @ rows.T - self.cosine_at(level)) / self.softness) * mates
                seeds = (mates * (weights * (links @ weights) + 1e-9)).argmax(1)
                group = weights * links.gather(1, seeds[:, None])[:, 0]
                # One link may be chance, so each face is judged again by the share of the group that it links to.
                share = (links @ group) / (mates.float() @ group).clamp(min=1e-6)
                members[ids] = weights * (2 * share - 0.3).clamp(0, 1)
        return members
