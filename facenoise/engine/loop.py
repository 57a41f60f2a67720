"""The one training loop. Every rank runs all of it."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from facenoise.distributed import any_rank, barrier, is_main
from facenoise.engine.checkpoint import load_checkpoint, save_checkpoint
from facenoise.engine.feed import Feed
from facenoise.engine.monitor import Monitor
from facenoise.engine.outputs import Outputs
from facenoise.engine.preemption import catch_sigterm
from facenoise.engine.state import State
from facenoise.engine.stepper import Stepper
from facenoise.errors import Stopped, UserError
from facenoise.models.checkpoint_files import latest_whole, list_checkpoints
from facenoise.models.folding import folding
from facenoise.noise.store import EmbeddingStore
from facenoise.plugin import Batch, Method, Round
from facenoise.progress import log, track
from facenoise.recipe import Recipe
from facenoise.seeding import derive, generator

# Reading a value makes the host wait for the GPU, so the loss is looked at only this often.
_STEPS_BETWEEN_LOOKS = 50


def with_draws(batch: Batch, round_: Round, epoch: float, seed: int) -> Batch:
    if not round_.draw:
        return batch
    values = round_.draw(generator(seed, "draw"), epoch, len(batch.ids))
    drawn = {name: torch.as_tensor(value).to(batch.ids.device, non_blocking=True) for name, value in values.items()}
    return replace(batch, drawn=drawn)


class Trainer:
    """Runs a method's plan from wherever the folder's checkpoint stands. It is also the `Run` that methods see."""

    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        folder: Outputs,
        train: Feed,
        validation: Feed | None = None,
        evaluate: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self.method, self.recipe, self.folder = method, recipe, folder
        self.train, self.validation, self.evaluate = train, validation, evaluate
        self.rounds, self.state, self.rng = method.plan(), State(), generator(recipe.seed)
        self.stepper = Stepper(method, recipe)
        self.replicas = self.stepper.replicas
        if checkpoint := latest_whole(folder.checkpoints):
            self._resume(checkpoint)
        self._saved_at = self._timed_at = time.monotonic()

    def run(self) -> list[dict[str, Any]]:
        """Returns a record of each round."""
        state = self.state
        with Monitor(self.folder, state.history, len(self.rounds), state.step) as monitor:
            for round_ in self.rounds[state.round :]:
                # SIGTERM simply ends a preparation or an evaluation, as a checkpoint comes just before each.
                if round_.prepare and not state.prepared:
                    self._prepare(round_.prepare)
                if round_.loss:
                    with catch_sigterm() as sigterm:
                        self._steps(round_, monitor, sigterm)
                state.finish_round(self._record(round_))
                self.stepper.keep_only(self.rounds[state.round :])
                self.save()
                monitor.round_done()
        return state.history

    def _prepare(self, prepare: Callable[["Trainer"], None]) -> None:
        self.rng = generator(self.recipe.seed, "prepare", self.state.round)
        torch.manual_seed(derive(self.recipe.seed, "prepare", self.state.round))
        self.method.eval()
        prepare(self)
        self.replicas.after_prepare()
        self.state.prepared = True
        self.save()

    def _steps(self, round_: Round, monitor: Monitor, sigterm: threading.Event) -> None:
        assert round_.optim, "A round with a loss needs an optimiser."
        state, seed, streams = self.state, self.recipe.seed, round_.streams()
        steps = self.train.steps(streams)
        self.stepper.begin(round_.optim)
        with closing(self.train.batches(seed, state.round, state.step, streams)) as batches:
            for batch in track(batches, steps - state.step, f"{round_.stage} {state.round + 1}/{len(self.rounds)}"):
                epoch, step_seed = round_.epoch + state.step / steps, derive(seed, "step", state.round, state.step)
                lr = round_.optim.lr(epoch)
                terms = self.stepper.step(round_, with_draws(batch, round_, epoch, step_seed), lr, step_seed)
                state.totals = {name: state.totals.get(name, 0) + term for name, term in terms.items()}
                state.step += 1
                if state.step % _STEPS_BETWEEN_LOOKS == 0:
                    self._require_finite([state.totals["loss"]])
                    monitor.step_done(state.step, {"lr": lr, **{name: term.item() for name, term in terms.items()}})
                overdue = time.monotonic() - self._saved_at >= 60 * self.recipe.runtime.checkpoint_minutes
                if any_rank(overdue or sigterm.is_set() or state.step == steps)[0]:
                    self.save()
                    self._stop_if(sigterm)
        self._stop_if(sigterm)

    def _stop_if(self, sigterm: threading.Event) -> None:
        if any_rank(sigterm.is_set())[0]:
            raise Stopped(
                f"Stopped by SIGTERM, and saved after step {self.state.step} of round {self.state.round + 1}."
            )

    def _record(self, round_: Round) -> dict[str, Any]:
        state = self.state
        figures = {name: total.item() / state.step for name, total in state.totals.items()} | state.figures
        if round_.loss and not self.method.net.backbone.training:  # A helper's loss would spoil the curve.
            figures["peer_loss"] = figures.pop("loss")
        self.method.eval()
        following = self.rounds[state.round + 1 :]
        ends_epoch = not following or following[0].epoch != round_.epoch
        if self.validation and ends_epoch:
            figures["validation"] = self.validate()
            if round_.keep_best:
                state.offer_best(round_.stage, figures["validation"], len(self.validation.loader), self.method)
        if not following or (ends_epoch and (round_.epoch + 1) % self.recipe.runtime.eval_every == 0):
            figures |= self.evaluate()
        self._count_time()
        place = {"stage": round_.stage, "epoch": round_.epoch + 1, "steps": state.step}
        return {**place, "seconds": state.seconds, "figures": figures}

    def _count_time(self) -> None:
        now = time.monotonic()
        self.state.seconds, self._timed_at = self.state.seconds + now - self._timed_at, now

    def _require_finite(self, tensors: list[Tensor]) -> None:
        if any_rank(not all(tensor.isfinite().all() for tensor in tensors))[0]:
            raise UserError(
                f"The loss or a weight is no longer finite in round {self.state.round + 1}, by step {self.state.step}. "
                "Earlier checkpoints are intact. Lower schedule.lr, or set schedule.ramp or runtime.precision=fp32, "
                "in a new run."
            )

    def save(self) -> None:
        state, mark = self.state, self.replicas.mark_weights
        self._require_finite([*state.totals.values(), *self.method.parameters(), *self.method.net.buffers()])
        self._count_time()
        content = {
            "recipe": self.recipe.as_dict(),
            "backbone": self.method.net.backbone.state_dict(),  # Shares its storage with "method".
            "method": mark(self.method.state_dict()),
            "optimisers": self.stepper.state(),
            "state": vars(state) | {"best": state.best and state.best | {"weights": mark(state.best["weights"])}},
        }
        save_checkpoint(self.folder.checkpoints, content, self.recipe.runtime.keep_checkpoints)
        self._saved_at = time.monotonic()

    def _resume(self, checkpoint: Path) -> None:
        content = load_checkpoint(checkpoint)
        try:
            self.method.load_state_dict(content["method"])
        except RuntimeError:
            raise UserError(f"{checkpoint} is from another run. Put this run's own back.") from None
        self.state = state = State(**content["state"])
        state.totals = {name: total.to(self.train.labels.device) for name, total in state.totals.items()}
        barrier()
        # Later ones are damaged. Under their own names they would push the good one out.
        while is_main() and (latest := list_checkpoints(checkpoint.parent)[-1]) != checkpoint:
            latest.replace(latest.with_name(f"damaged-{latest.name}-{time.time():.0f}"))
        if state.round == len(self.rounds):
            log.info("Training in %s is already finished.", self.folder.path)
            return
        round_ = self.rounds[state.round]
        self.stepper.restore(content["optimisers"], self.rounds[state.round :])
        log.info("Resuming %s in round %d, after step %d.", round_.stage, state.round + 1, state.step)

    # The `Run` interface.

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> EmbeddingStore:
        with folding(self.method):
            return self.train.scan(function, ids, self.method.setup.classes, self.folder.path)

    def score(
        self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None, *, validation: bool = False
    ) -> Tensor:
        with folding(self.method):
            return (self._held_out() if validation else self.train).score(function, ids)

    def validate(self) -> float:
        with folding(self.method):
            return self._held_out().accuracy(self.method.predict_label)

    def _held_out(self) -> Feed:
        if not self.validation:
            raise UserError("This method needs a validation split. Set data.validation, to 0.1 for example.")
        return self.validation

    def restore_best(self, stage: str) -> None:
        if self.state.best and self.state.best["stage"] == stage:
            self.method.load_state_dict(self.state.best["weights"])
            self.state.best = None

    def log(self, figures: dict[str, float]) -> None:
        self.state.figures |= figures
