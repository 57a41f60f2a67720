"""Search to exploit (Yao et al. 2020): a search over Co-teaching's forget schedule."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import digamma, polygamma
from torch import Tensor, nn

from facenoise.methods.co_teaching import teach_each_other
from facenoise.plugin import Batch, Count, Method, MethodOptions, Round, Run, Setup, Share, Stream, require

_EPOCHS = 200  # The formula assumes the paper's 200 epochs, so any schedule is rescaled to this length.
_SCHEDULE_PARAMETERS = 12  # This many numbers describe a forget schedule.
_MAX_FORGET_RATE = 0.99  # The rate is clipped, because the formula can leave the range from 0 to 1.
_MIN_EIGENVALUE = 1e-5  # This bounds the Newton step where the curvature vanishes.
_EDGE = 1e-6  # Draws stay this far from 0 and 1, where their log density is not finite.


@dataclass(frozen=True, kw_only=True)
class S2E(MethodOptions):
    """A search for Co-teaching's forget schedule. It needs a validation split.

    1. For each trial, draw the 12 numbers u of a forget schedule from 12 Beta distributions with parameters θ.
    2. Train Co-teaching with that schedule, and score it on the noisy validation split.
    3. After each group of trials, move the (12, 2) θ towards the group's best u with a Newton step.
    4. If the trials were full runs, keep the best trial's weights. Otherwise train once more, in full, with its
       schedule.

    Departures from the authors' code: trials are scored on held-out training images, and not on test images. They can
    also be shortened, with `length` and `subset`.

    Attributes:
        groups: The number of groups of trials.
        trials: The number of trials in each group.
        length: The length of a trial, as a share of the schedule.
        subset: The share of the classes that trials train on.
    """

    groups: Count = 10
    trials: Count = 6
    length: Share = 1.0
    subset: Share = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.length > 0 and self.subset > 0, "method.length and subset must be above 0.")

    def build(self, setup: Setup) -> Method:
        require(
            setup.has_validation, "S2E scores its trials on held-out data. Set data.validation, to 0.1 for example."
        )
        return S2EMethod(setup, self)


def forget_rate(u: np.ndarray, done: float) -> float:
    """Return the forget rate after the share `done` of a run, on the schedule that the 12 numbers `u` describe.

    The schedule is a rising curve minus two other curves.
    """
    epoch = _EPOCHS * done
    exponential = -np.expm1(-u[2] / 2 * epoch ** u[1])
    power = 1 - (1 + u[4] * epoch / 2) ** -u[3]
    logarithmic = 1 - np.log1p(u[8]) / np.log1p(u[8] + u[9] * epoch / 2)
    rise = u[0] * exponential + (1 - u[0]) * (u[7] * power + (1 - u[7]) * logarithmic)

    power_fall = u[6] / 2 * done ** (2 * u[5])
    logarithmic_fall = u[10] / 2 * np.log1p(epoch ** (2 * u[11])) / np.log1p(_EPOCHS ** (2 * u[11]))
    return float(np.clip(rise - (power_fall + logarithmic_fall), 0, _MAX_FORGET_RATE))


def newton_step(theta: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return v = ∇ log Beta(u; θ) and the step H⁺v, where H = vvᵀ + ∇² log Beta(u; θ).

    `theta` is (12, 2), and both results are (24,). H⁺ inverts the absolute values of H's eigenvalues, so that the step
    always raises the density.
    """
    log_u = np.log(np.stack([u, 1 - u], axis=1))
    gradient = (log_u - digamma(theta) + digamma(theta.sum(1, keepdims=True))).ravel()
    curvature = block_diag(*(polygamma(1, pair.sum()) - np.diag(polygamma(1, pair)) for pair in theta))
    eigenvalues, eigenvectors = np.linalg.eigh(np.outer(gradient, gradient) + curvature)
    step = eigenvectors @ (eigenvectors.T @ gradient / np.abs(eigenvalues).clip(min=_MIN_EIGENVALUE))
    return gradient, step


class S2EMethod(Method):
    """S2E's state and steps.

    Attributes:
        peer: Co-teaching's second network.
        best: A copy of `net` after the best trial so far.
        theta: (12, 2) the parameters of the Beta distributions.
        shapes: (trials, 12) the numbers u that each trial drew.
        scores: (trials,) each trial's validation accuracy, or −1 until it has finished.
        forget: The current epoch's forget rate.
    """

    def __init__(self, setup: Setup, options: S2E) -> None:
        super().__init__(setup)
        self.options = options
        self.peer = setup.new_net()
        self.best = setup.new_net()
        self.all_trials = options.groups * options.trials
        self.theta = nn.Buffer(torch.ones(_SCHEDULE_PARAMETERS, 2, dtype=torch.double))
        self.shapes = nn.Buffer(torch.zeros(self.all_trials, _SCHEDULE_PARAMETERS, dtype=torch.double))
        self.scores = nn.Buffer(torch.full((self.all_trials,), -1.0))
        self.forget = nn.Buffer(torch.tensor(0.0))

    def plan(self) -> list[Round]:
        options = self.options
        schedule = self.setup.schedule
        rounds: list[Round] = []
        for trial in range(self.all_trials):
            rounds += self._trial("search", trial, len(rounds), schedule.part(options.length), options.subset)
        trials_are_full_runs = options.length == options.subset == 1
        if trials_are_full_runs:
            rounds.append(Round(stage="select", epoch=len(rounds), prepare=self.keep_best_trial))
        else:
            rounds += self._trial("train", self.all_trials, len(rounds), schedule.epochs, subset=1.0)
        return rounds

    def _trial(self, stage: str, trial: int, start: int, epochs: int, subset: float) -> list[Round]:
        """Return the rounds of one Co-teaching run from the epoch `start`.

        The final full run counts as one more trial.
        """
        schedule = replace(self.setup.schedule, epochs=epochs)
        optim = schedule.optim(self.net, self.peer, name=f"trial {trial}", start=start)
        train = partial(Round, stage=stage, optim=optim, loss=self.loss, streams=partial(self.streams, subset))
        return [
            train(epoch=start + epoch, prepare=partial(self.begin_epoch, trial, epoch / epochs))
            for epoch in range(epochs)
        ]

    def streams(self, subset: float) -> list[Stream]:
        return [Stream(members=self.setup.labels < subset * self.setup.classes)]

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        loss, kept, _ = teach_each_other(self.net(batch.images), self.peer(batch.images), batch.labels, self.forget)
        return {"loss": loss, "kept": kept.mean()}

    def begin_epoch(self, trial: int, done: float, run: Run) -> None:
        """Set the forget rate for the epoch that begins after the share `done` of `trial`."""
        if done == 0:
            self.begin_trial(trial, run)
        shape = self.shapes[trial if trial < self.all_trials else int(self.scores.argmax())]
        self.forget.fill_(forget_rate(shape.cpu().numpy(), done))

    def begin_trial(self, trial: int, run: Run) -> None:
        if trial > 0:
            self.finish_trial(trial - 1, run)
            self.reset(self.net, self.peer)
        if trial < self.all_trials:
            alphas, betas = self.theta.cpu().numpy().T
            self.shapes[trial] = torch.from_numpy(np.clip(run.rng.beta(alphas, betas), _EDGE, 1 - _EDGE))

    def finish_trial(self, trial: int, run: Run) -> None:
        """Score a trial. After the last trial of a group, move the distributions towards the group's best trial."""
        self.scores[trial] = run.validate()
        if int(self.scores.argmax()) == trial:
            self.best.load_state_dict(self.net.state_dict())
        finished = trial + 1
        if finished % self.options.trials == 0:
            group = slice(finished - self.options.trials, finished)
            winner = self.shapes[group][self.scores[group].argmax()]
            _, step = newton_step(self.theta.cpu().numpy(), winner.cpu().numpy())
            self.theta.add_(torch.from_numpy(step).to(self.theta).view(_SCHEDULE_PARAMETERS, 2))
            self.theta.clamp_(min=1)

    def keep_best_trial(self, run: Run) -> None:
        self.finish_trial(self.all_trials - 1, run)
        self.net.load_state_dict(self.best.state_dict())
