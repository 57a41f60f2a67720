"""Search to exploit (Yao et al. 2020): a search over Co-teaching's forget schedule."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import digamma, polygamma
from torch import Tensor, nn

from facenoise.errors import require
from facenoise.methods.co_teaching import exchange, smallest
from facenoise.plugin import Batch, Method, MethodOptions, Round, Run, Setup, Stream

_EPOCHS = 200  # The formula is in the paper's epochs, so any schedule is stretched to these.
_SHAPE = 12


@dataclass(frozen=True, kw_only=True)
class S2E(MethodOptions):
    groups: int = 10  # The search distribution moves after each group.
    trials: int = 6  # In each group.
    length: float = 1.0  # Of a trial, as a share of the schedule.
    subset: float = 1.0  # The share of the classes that trials train on.

    def __post_init__(self) -> None:
        self._check(shares="length subset", counts="groups trials")
        require(self.length > 0 and self.subset > 0, "method.length and subset must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            setup.has_validation, "S2E scores its trials on held-out data. Set data.validation, to 0.1 for example."
        )
        return S2EMethod(setup, self)


def forget_rate(u: np.ndarray, done: float) -> float:
    """The schedule that the 12 numbers `u` describe, at the share `done` of a run."""
    e = _EPOCHS * done
    power = 1 - (1 + u[4] * e / 2) ** -u[3]
    logarithm = 1 - np.log1p(u[8]) / np.log1p(u[8] + u[9] * e / 2)
    rise = u[0] * -np.expm1(-u[2] / 2 * e ** u[1]) + (1 - u[0]) * (u[7] * power + (1 - u[7]) * logarithm)
    fall = u[6] / 2 * done ** (2 * u[5]) + u[10] / 2 * np.log1p(e ** (2 * u[11])) / np.log1p(_EPOCHS ** (2 * u[11]))
    return float(np.clip(rise - fall, 0, 0.99))


def newton_step(theta: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """v = ∇ log Beta(u; θ), and H⁺v for H = vvᵀ + ∇² log Beta. `theta` is (12, 2)."""
    total = theta.sum(1, keepdims=True)
    v = (np.log(np.stack([u, 1 - u], 1)) - digamma(theta) + digamma(total)).ravel()
    curvature = block_diag(*(polygamma(1, pair.sum()) - np.diag(polygamma(1, pair)) for pair in theta))
    values, vectors = np.linalg.eigh(np.outer(v, v) + curvature)
    return v, vectors @ (vectors.T @ v / np.abs(values).clip(min=1e-5))


class S2EMethod(Method):
    """If trials are full runs, the best one's weights are kept. If not, its schedule trains once more in full."""

    def __init__(self, setup: Setup, options: S2E) -> None:
        super().__init__(setup)
        self.options, self.peer, self.best = options, setup.new_net(), setup.new_net()
        count = options.groups * options.trials
        self.theta = nn.Buffer(torch.ones(_SHAPE, 2, dtype=torch.double))
        self.shapes = nn.Buffer(torch.zeros(count, _SHAPE, dtype=torch.double))
        self.scores = nn.Buffer(torch.full((count,), -1.0))
        self.forget = nn.Buffer(torch.tensor(0.0))

    def plan(self) -> list[Round]:
        options, schedule, count = self.options, self.setup.schedule, len(self.scores)
        whole = options.length == options.subset == 1
        lengths = [schedule.part(options.length)] * count + [0 if whole else schedule.epochs]
        rounds: list[Round] = []
        for trial, epochs in enumerate(lengths):
            start = len(rounds)
            if not epochs:
                return [*rounds, Round(stage="select", epoch=start, prepare=self.keep_best_trial)]
            optim = replace(schedule, epochs=epochs).optim(self.net, self.peer, name=f"trial {trial}", start=start)
            stage, share = ("search", options.subset) if trial < count else ("train", 1.0)
            step = partial(Round, stage=stage, optim=optim, loss=self.loss, streams=partial(self.streams, share))
            rounds += [
                step(epoch=start + e, prepare=partial(self.begin_epoch, trial, e / epochs)) for e in range(epochs)
            ]
        return rounds

    def streams(self, share: float) -> list[Stream]:
        return [Stream(members=self.setup.labels < share * self.setup.classes)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        first, second = self.net(batch.images), self.peer(batch.images)
        kept = [smallest(net.cross_entropy(batch.labels), self.forget) for net in (first, second)]
        return {"loss": exchange(first, second, batch.labels, kept), "kept": kept[0].mean()}

    def begin_epoch(self, trial: int, done: float, run: Run) -> None:
        searching = trial < len(self.scores)
        if not done and trial:
            self.finish(trial - 1, run)
            self.reset(self.net, self.peer)
        if not done and searching:
            drawn = run.rng.beta(*self.theta.cpu().numpy().T).clip(1e-6, 1 - 1e-6)
            self.shapes[trial] = torch.from_numpy(drawn)
        shape = self.shapes[trial if searching else int(self.scores.argmax())]
        self.forget.fill_(forget_rate(shape.cpu().numpy(), done))

    def finish(self, trial: int, run: Run) -> None:
        self.scores[trial] = run.validate()
        if int(self.scores.argmax()) == trial:
            self.best.load_state_dict(self.net.state_dict())
        if (trial + 1) % self.options.trials == 0:
            group = slice(trial + 1 - self.options.trials, trial + 1)
            winner = self.shapes[group][self.scores[group].argmax()]
            step = newton_step(self.theta.cpu().numpy(), winner.cpu().numpy())[1]
            self.theta.add_(torch.from_numpy(step).to(self.theta).view(_SHAPE, 2)).clamp_(min=1)

    def keep_best_trial(self, run: Run) -> None:
        self.finish(len(self.scores) - 1, run)
        self.net.load_state_dict(self.best.state_dict())
