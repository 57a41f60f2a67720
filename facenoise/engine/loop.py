"""The one training loop."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from facenoise.engine.checkpoint import load_checkpoint, save_checkpoint
from facenoise.engine.feed import Feed
from facenoise.engine.monitor import Monitor
from facenoise.engine.run_folder import RunFolder
from facenoise.engine.state import State
from facenoise.errors import UserError
from facenoise.models.net import Net
from facenoise.ops.rows import Rows
from facenoise.plugin import Batch, Method, Round
from facenoise.progress import log, track
from facenoise.recipe import Recipe
from facenoise.seeding import derive, generator

# Reading a value makes the host wait for the GPU, so the loss is looked at only this often.
_STEPS_BETWEEN_LOOKS = 50


class Trainer:
    """Runs a method's plan from wherever the folder's checkpoint stands. It is also the `Run` that methods see."""

    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        folder: RunFolder,
        train: Feed,
        validation: Feed | None = None,
        evaluate: Callable[[Net], dict[str, float]] = lambda net: {},
    ) -> None:
        self.method, self.recipe, self.folder = method, recipe, folder
        self.train, self.validation, self.evaluate = train, validation, evaluate
        self.rounds = method.plan()
        self.state = State()
        self.rng = generator(recipe.seed)
        self._optimiser: tuple[str, torch.optim.Optimizer] | None = None
        self._saved_at = self._timed_at = time.monotonic()
        if folder.checkpoint.is_file():
            self._resume()

    def run(self) -> list[dict[str, Any]]:
        """Returns a record of each round."""
        state = self.state
        with Monitor(self.folder, state.history, len(self.rounds), self.train.steps, state.step) as monitor:
            for round_ in self.rounds[state.round :]:
                if round_.prepare and not state.prepared:
                    self._prepare(round_.prepare)
                self._steps(round_, monitor)
                state.finish_round(self._record(round_))
                self._save()
                monitor.round_done()
        return state.history

    def _prepare(self, prepare: Callable[["Trainer"], None]) -> None:
        self.rng = generator(self.recipe.seed, "prepare", self.state.round)
        torch.manual_seed(derive(self.recipe.seed, "prepare", self.state.round))
        self.method.eval()
        prepare(self)
        self.state.prepared = True
        self._save()

    def _steps(self, round_: Round, monitor: Monitor) -> None:
        state, seed, optimiser = self.state, self.recipe.seed, self._optimiser_for(round_)
        self.method.eval()
        for module in round_.optim.modules:
            module.train()
        title = f"{round_.stage} {state.round + 1}/{len(self.rounds)}"
        batches = self.train.batches(seed, state.round, state.step)
        for batch in track(batches, self.train.steps - state.step, title):
            torch.manual_seed(derive(seed, "step", state.round, state.step))  # For dropout.
            lr = round_.optim.lr(round_.epoch + state.step / self.train.steps)
            terms = self._step(round_, optimiser, batch, lr)
            state.totals = {name: state.totals.get(name, 0) + term.detach() for name, term in terms.items()}
            state.step += 1
            if state.step % _STEPS_BETWEEN_LOOKS == 0:
                self._require_finite([state.totals["loss"]])
                monitor.step_done(state.step, {"lr": lr, **{name: term.item() for name, term in terms.items()}})
            if time.monotonic() - self._saved_at >= 60 * self.recipe.runtime.checkpoint_minutes:
                self._save()
        self._require_finite_state()

    def _step(self, round_: Round, optimiser: torch.optim.Optimizer, batch: Batch, lr: float) -> dict[str, Tensor]:
        for group in optimiser.param_groups:
            group["lr"] = lr
        terms = round_.loss(batch)
        terms["loss"].backward()
        if clip := self.recipe.schedule.clip:
            for net in self.method.children():
                if isinstance(net, Net) and net.training:
                    nn.utils.clip_grad_norm_(net.backbone.parameters(), clip)
        optimiser.step()
        self.method.zero_grad()
        return terms

    def _optimiser_for(self, round_: Round) -> torch.optim.Optimizer:
        optim = round_.optim
        if not self._optimiser or self._optimiser[0] != optim.name:
            self._optimiser = optim.name, optim.build(nn.ModuleList(optim.modules).parameters())
        return self._optimiser[1]

    def _record(self, round_: Round) -> dict[str, Any]:
        state = self.state
        figures = {name: total.item() / state.step for name, total in state.totals.items()} | state.figures
        self.method.eval()
        if self.validation:
            figures["validation"] = self.validation.accuracy(self.method.net)
            if round_.keep_best:
                state.offer_best(round_.stage, figures["validation"], len(self.validation.loader), self.method)
        following = self.rounds[state.round + 1 :]
        due = (round_.epoch + 1) % self.recipe.runtime.eval_every == 0
        if not following or (due and following[0].epoch != round_.epoch):
            figures |= self.evaluate(self.method.net)
        self._count_time()
        return {"stage": round_.stage, "epoch": round_.epoch + 1, "seconds": state.seconds, "figures": figures}

    def _count_time(self) -> None:
        now = time.monotonic()
        self.state.seconds, self._timed_at = self.state.seconds + now - self._timed_at, now

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            kept = f"{self.folder.checkpoint} is intact. " if self.folder.checkpoint.exists() else ""
            raise UserError(
                f"The loss or a weight is no longer finite in round {self.state.round + 1}, by step {self.state.step}. "
                f"{kept}Lower schedule.lr, or set schedule.ramp or runtime.precision=fp32, in a new run."
            )

    def _require_finite_state(self) -> None:
        self._require_finite([*self.state.totals.values(), *self.method.parameters(), *self.method.net.buffers()])

    def _save(self) -> None:
        self._require_finite_state()
        self._count_time()
        name, optimiser = self._optimiser or (None, None)
        content = {
            "recipe": self.recipe.as_dict(),
            "backbone": self.method.net.backbone.state_dict(),  # Shares its storage with "method".
            "method": self.method.state_dict(),
            "optimiser": {"name": name, "state": optimiser.state_dict()} if optimiser else None,
            "state": vars(self.state),
        }
        save_checkpoint(self.folder.checkpoint, content)
        self._saved_at = time.monotonic()

    def _resume(self) -> None:
        content = load_checkpoint(self.folder.checkpoint)
        try:
            self.method.load_state_dict(content["method"])
        except RuntimeError:
            raise UserError(f"{self.folder.checkpoint} is from another run. Put this run's own back.") from None
        self.state = state = State(**content["state"])
        state.totals = {name: total.to(self.train.labels.device) for name, total in state.totals.items()}
        if state.round == len(self.rounds):
            log.info("Training in %s is already finished.", self.folder.path)
            return
        round_, saved = self.rounds[state.round], content["optimiser"]
        if saved and saved["name"] == round_.optim.name:
            self._optimiser_for(round_).load_state_dict(saved["state"])
        log.info("Resuming %s in round %d, after step %d.", round_.stage, state.round + 1, state.step)

    # The `Run` interface.

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> Rows:
        return self.train.scan(function, ids, self.folder.path)

    def restore_best(self, stage: str) -> None:
        if self.state.best and self.state.best["stage"] == stage:
            self.method.load_state_dict(self.state.best["weights"])
            self.state.best = None

    def log(self, figures: dict[str, float]) -> None:
        self.state.figures |= figures
