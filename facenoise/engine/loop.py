"""The training loop, which all methods share. Every rank runs all of it."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facenoise.devices import send, tensor_float_32
from facenoise.distributed import any_rank, barrier, is_main, world_size
from facenoise.embedding.store import EmbeddingStore
from facenoise.engine.checkpoint import CheckpointWriter, load_checkpoint
from facenoise.engine.feed import Feed, split_batch
from facenoise.engine.health import diagnose, measure_health
from facenoise.engine.monitor import CostMeter, Monitor, round_title
from facenoise.engine.outputs import Outputs
from facenoise.engine.pacing import LOGGED_EVERY, Pauses, SaveTimer, Sigterm
from facenoise.engine.priming import fit_imitation, start_at_centroids
from facenoise.engine.state import State
from facenoise.engine.stepper import Stepper
from facenoise.errors import Stopped, UserError
from facenoise.networks.folding import folding
from facenoise.networks.net import Net, nets_of
from facenoise.noise.estimate import estimate_labels
from facenoise.noise.label_estimate import LabelEstimate
from facenoise.plugin import Batch, Method, NoiseEstimate, Round
from facenoise.progress import log, shows_bars, track
from facenoise.recipe import Recipe
from facenoise.seeding import derive, generator
from facenoise.weights.checkpoint_files import latest_whole, list_checkpoints


class Trainer:
    """Runs a method's plan, starting from the latest checkpoint in the folder if there is one.

    A trainer also implements `Run`, the interface through which a method scans and scores the data.

    Args:
        method: The method to train.
        recipe: The run's settings.
        folder: The paths for checkpoints, metrics.json and TensorBoard.
        train: The training set.
        validation: The held-out images with noisy labels, if the run has any.
        evaluate: A function that returns the figures on test data. They go into the history, and never to the method.
    """

    def __init__(
        self,
        method: Method,
        recipe: Recipe,
        folder: Outputs,
        train: Feed,
        validation: Feed | None = None,
        evaluate: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self.method = method
        self.recipe = recipe
        self.folder = folder
        self.train = train
        self.validation = validation
        self.evaluate = evaluate
        self.rounds = method.plan()
        self.state = State()
        self.rng = generator(recipe.seed)
        self.stepper = Stepper(method, recipe)
        self.checkpoints = CheckpointWriter(folder.checkpoints, recipe.runtime.keep_checkpoints)
        if checkpoint := latest_whole(folder.checkpoints):
            self._resume(checkpoint)
        self._is_new = checkpoint is None
        self._first_estimate: LabelEstimate | None = None  # This holds until the first step changes the networks.
        self._save_timer = SaveTimer(recipe.runtime.checkpoint_minutes)
        self._cost_meter = CostMeter(train.labels.device)
        self._timed_at = time.monotonic()

    def run(self) -> list[dict[str, Any]]:
        """Run the remaining rounds, wait for the last checkpoint to be written, and return every round's record."""
        state = self.state
        monitor = Monitor(self.folder, state.history, self.rounds, state.step)
        with Sigterm() as sigterm, self.checkpoints, monitor, tensor_float_32(False):
            if self._is_new and self.method.setup.can_judge_at_once:
                self._prime()
            for round_ in self.rounds[state.round :]:
                # SIGTERM may interrupt a preparation or an evaluation, because a checkpoint comes just before each.
                if round_.prepare and not state.prepared:
                    self._prepare(round_.prepare)
                self._first_estimate = None
                if round_.loss:
                    with sigterm.deferred():
                        self._take_steps(round_, monitor, sigterm)
                state.finish_round(self._record(round_))
                self.stepper.keep_only(self.rounds[state.round :])
                self.save()
                monitor.round_done(self._latest_estimate())
                monitor.warn(diagnose(state.history, self.recipe, self.method.setup.classes))
        barrier()
        return state.history

    def _prime(self) -> None:
        """Start a pretrained network's class centres at their centroids, and fit the map from a teacher's space."""
        method = self.method.eval()
        setup = method.setup
        teacher = self.train.teacher
        rng = generator(self.recipe.seed, "prime")
        needs_scan = setup.is_warm or (self.recipe.model.init and method.net.imitation)
        with self._unit_embeddings(method.net) if needs_scan else nullcontext() as faces:
            if faces and setup.is_warm:
                estimate = teacher.estimate if teacher else estimate_labels(faces, setup.labels, setup.classes, rng)
                self._first_estimate = estimate
                log.info("Before training, %.0f%% of the labels seem wrong.", 100 * estimate.noise_rate)
                for net in nets_of(method):
                    start_at_centroids(net.head, faces, setup.labels, estimate.p_clean)
            if teacher and method.net.imitation:
                fit_imitation(method.net.imitation, teacher, faces, rng)
        self.stepper.replicas.after_prepare()

    def _latest_estimate(self) -> NoiseEstimate | None:
        """Return the method's noise estimate if it logged a noise rate in this epoch. All ranks must call this."""
        history = self.state.history
        this_epoch = (record for record in history if record["epoch"] == history[-1]["epoch"])
        has_estimated = any("noise_rate" in record["figures"] for record in this_epoch)
        return self.method.noise_estimate() if has_estimated else None

    def _prepare(self, prepare: Callable[["Trainer"], None]) -> None:
        self.rng = generator(self.recipe.seed, "prepare", self.state.round)
        torch.manual_seed(derive(self.recipe.seed, "prepare", self.state.round))
        self.method.eval()
        prepare(self)
        self.stepper.replicas.after_prepare()
        self.state.prepared = True
        self.save()

    def _take_steps(self, round_: Round, monitor: Monitor, sigterm: Sigterm) -> None:
        assert round_.optim, "A round with a loss needs an optimiser."
        state = self.state
        streams = round_.streams()
        steps = self.train.steps(streams)
        later_steps = steps * sum(later.loss is not None for later in self.rounds[state.round + 1 :])
        title = round_title(self.rounds, state.round)
        pauses = Pauses(state.step, steps)
        self.stepper.begin(round_.optim)
        self._cost_meter.restart()

        with closing(self.train.batches(self.recipe.seed, state.round, state.step, streams)) as batches:
            for batch in track(batches, steps - state.step, title) if shows_bars() else batches:
                epoch = round_.epoch + state.step / steps
                lr = round_.optim.lr(epoch)
                terms = self._step(round_, batch, epoch, lr)
                if state.step % LOGGED_EVERY == 0:
                    monitor.step_done(state.step, {"lr": lr, **{name: term.item() for name, term in terms.items()}})
                # A single process can act on SIGTERM at once. Several ranks must wait for their next common pause.
                must_pause = self._save_timer.every_step or (sigterm.received and world_size() == 1)
                if must_pause or state.step == pauses.next_step:
                    self._pause(pauses, sigterm, is_last_step=state.step == steps)
                    steps_left = steps - state.step + later_steps
                    self._cost_meter.report(f"{title}, step {state.step:,} of {steps:,}", len(batch.ids), steps_left)
        self.stepper.end()

    def _step(self, round_: Round, batch: Batch, epoch: float, lr: float) -> dict[str, Tensor]:
        """Take one step. It reads no value from the device, and sends no message between the hosts."""
        state = self.state
        seed = derive(self.recipe.seed, "step", state.round, state.step)
        parts = split_batch(batch, self.recipe.schedule.accumulate)
        if round_.draw:
            rng = generator(seed, "draw")
            for number, part in enumerate(parts):
                values = round_.draw(rng, epoch, len(part.ids))
                parts[number] = replace(
                    part, drawn={name: send(value, part.ids.device) for name, value in values.items()}
                )
        terms = self.stepper.step(round_, parts, lr, seed)
        state.totals = {name: state.totals.get(name, 0) + term for name, term in terms.items()}
        state.trains_head = self.stepper.trains_head
        state.step += 1
        self._cost_meter.count_step()
        return terms

    def _pause(self, pauses: Pauses, sigterm: Sigterm, *, is_last_step: bool) -> None:
        """Check that the loss is finite, and save or stop if any rank needs to."""
        state = self.state
        diverged, stop, is_due, is_writing = pauses.agree(
            state.step,
            not _are_finite([state.totals["loss"]]),
            sigterm.received,
            self._save_timer.is_due(),
            self.checkpoints.is_busy(),
        )
        if diverged:
            self._stop_diverged()
        if stop or is_last_step or self._save_timer.every_step or (is_due and not is_writing):
            self.save()
        if stop:
            self.checkpoints.wait()
            barrier()  # torchrun kills the other ranks when one exits, so all must have saved first.
            raise Stopped(f"Stopped by SIGTERM, and saved after step {state.step} of round {state.round + 1}.")

    def _record(self, round_: Round) -> dict[str, Any]:
        """Return the round's entry in the history. If the round ends an epoch, validate and evaluate first."""
        state = self.state
        figures = {name: total.item() / state.step for name, total in state.totals.items()} | state.figures
        # The round trained a second network, whose loss does not belong in the exported network's curve.
        if round_.loss and not self.method.net.backbone.training:
            figures["peer_loss"] = figures.pop("loss")
        trained_net = self._exported_net_in_training() if round_.loss else None
        self.method.eval()
        if trained_net:
            figures |= measure_health(trained_net, self.train, self.recipe.seed)
            if not state.trains_head:  # An untrained head says nothing about what the backbone has learned.
                del figures["label_auc"]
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

    def _exported_net_in_training(self) -> Net | None:
        """Return the network through which the round trained the exported backbone, which two heads may share."""
        exported = self.method.net.backbone
        return next((net for net in nets_of(self.method) if net.training and net.backbone is exported), None)

    def _count_time(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self._timed_at
        self._timed_at = now

    def _stop_diverged(self) -> NoReturn:
        raise UserError(
            f"The loss or a weight is no longer finite in round {self.state.round + 1}, by step {self.state.step}. "
            "Earlier checkpoints are intact. Start a new run with a lower schedule.lr, with a learning rate warm-up "
            "(schedule.ramp), or with runtime.precision=fp32."
        )

    # Checkpoints.

    def save(self) -> None:
        """Start to write a checkpoint. Training continues while it is written."""
        started = time.monotonic()
        state = self.state
        tensors = [*state.totals.values(), *self.method.parameters(), *self.method.net.buffers()]
        (diverged,) = any_rank(not _are_finite(tensors))
        if diverged:
            self._stop_diverged()
        self._count_time()

        mark = self.stepper.replicas.mark_weights
        best_weights = state.best["weights"] if state.best else {}
        best = state.best | {"weights": mark(best_weights)} if state.best else None
        content = {
            "recipe": self.recipe.as_dict(),
            # These tensors are also in "method", and are stored once.
            "backbone": self.method.net.backbone.state_dict(),
            "method": mark(self.method.state_dict()),
            "optimisers": self.stepper.state(),
            "loss_scale": self.stepper.loss_scale.state_dict() if self.stepper.loss_scale else None,
            "state": vars(state) | {"best": best},
        }
        self.checkpoints.save(content, unchanging=best_weights.values())
        self._save_timer.saved(cost=time.monotonic() - started)

    def _resume(self, checkpoint: Path) -> None:
        content = load_checkpoint(checkpoint)
        try:
            self.method.load_state_dict(content["method"])
        except RuntimeError:
            raise UserError(f"{checkpoint} belongs to another run. Restore this run's checkpoints.") from None
        self.state = state = State(**content["state"])
        state.totals = {name: total.to(self.train.labels.device) for name, total in state.totals.items()}
        barrier()
        if is_main():
            # Any later checkpoints are damaged. Rename them, or they would count among the checkpoints to keep, and the
            # good checkpoint would be deleted.
            checkpoints = list_checkpoints(checkpoint.parent)
            for damaged in checkpoints[checkpoints.index(checkpoint) + 1 :]:
                damaged.replace(damaged.with_name(f"damaged-{damaged.name}-{time.time():.0f}"))
        if state.round == len(self.rounds):
            log.info("Training in %s is already finished.", self.folder.path)
            return
        if self.stepper.loss_scale and content.get("loss_scale"):  # The precision may differ on resuming.
            self.stepper.loss_scale.load_state_dict(content["loss_scale"])
        self.stepper.restore(content["optimisers"], self.rounds[state.round :])
        log.info("%s: Resuming from the checkpoint after step %d.", round_title(self.rounds, state.round), state.step)

    # The methods below implement the `Run` interface, which `plugin/rounds.py` describes.

    def scan(self, function: Callable[[Tensor], Tensor], ids: np.ndarray | None = None) -> EmbeddingStore:
        with folding(self.method):
            return self.train.scan(function, ids, self.method.setup.classes, self.folder.path)

    def _unit_embeddings(self, net: Net) -> EmbeddingStore:
        return self.scan(lambda images: F.normalize(net.embed(images)))

    def judge(self, net: Net) -> LabelEstimate:
        if self.train.teacher:
            return self.train.teacher.estimate
        if self._first_estimate:
            return self._first_estimate
        with self._unit_embeddings(net) as faces:
            return estimate_labels(faces, self.method.setup.labels, self.method.setup.classes, self.rng)

    @property
    def teacher_embeddings(self) -> EmbeddingStore | None:
        return self.train.teacher.embeddings if self.train.teacher else None

    def score(
        self, function: Callable[[Batch], Tensor], ids: np.ndarray | None = None, *, validation: bool = False
    ) -> Tensor:
        feed = self._held_out() if validation else self.train
        with folding(self.method):
            return feed.score(function, ids)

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


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether all values are finite.

    Checking the minimum and the maximum is enough. `isfinite` would allocate a tensor as large as the class centres.
    """
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in tensor.detach().aminmax()]
    return bool(torch.stack(extremes).isfinite().all())
