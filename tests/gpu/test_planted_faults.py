"""Faults that only a GPU would show, planted in the product. The simulated device must show each of them too."""

from dataclasses import dataclass, replace

import gpu_runs
import numpy as np
import pytest
import torch
import vector_runs

from facenoise.embedding.store import EmbeddingStore
from facenoise.engine import compiling, graphs, loop
from facenoise.engine.stepper import Stepper
from facenoise.networks.head import ShardedHead
from facenoise.plugin import OneLoss, plain_loss

DIFFERENT_RESULT = "not close"


def recursive_train_mode(patch):
    def activations(net, image):
        training = net.training
        net.eval().embed(image)
        net.train(training)
        return 1

    patch.setattr(compiling, "activations", activations)


def stale_batch(patch):
    patch.setattr(graphs, "tensors_in", lambda _: iter(()))


def stale_draws(patch):
    real = graphs.tensors_in
    patch.setattr(
        graphs, "tensors_in", lambda value: iter(()) if isinstance(value, dict) and "forget" in value else real(value)
    )
    # The rate must change between the steps of one graph.
    patch.setattr(
        "facenoise.methods.co_teaching.TwoNets.draw", lambda _, rng, *__: {"forget": rng.random(), "done": 1.0}
    )


def rate_as_a_number(patch):
    real = Stepper._step

    def step(self, loss, optimiser, inputs):
        for group in optimiser.param_groups:
            group["lr"] = self.planted_rate
        return real(self, loss, optimiser, inputs)

    def with_rate(self, round_, parts, lr, seed, real=Stepper.step):
        self.planted_rate = lr * (seed % 10)
        return real(self, round_, parts, lr, seed)

    patch.setattr(Stepper, "_step", step)
    patch.setattr(Stepper, "step", with_rate)


def sample_kept_in_python(patch):
    real = Stepper._step

    def step(self, loss, optimiser, inputs):
        return real(self, loss, optimiser, (inputs[0], self.planted_samples))

    def with_samples(self, round_, parts, lr, seed, real=Stepper.step):
        self.planted_samples = [head.draw(parts[0].labels, seed) for head in self.replicas.heads.values()]
        return real(self, round_, parts, lr, seed)

    patch.setattr(Stepper, "_step", step)
    patch.setattr(Stepper, "step", with_samples)


def no_replay_after_capture(patch):
    def capture(work, real=graphs.capture):
        results, replay = real(work)
        calls = iter([lambda: None])
        return results, lambda: next(calls, replay)()

    patch.setattr(graphs, "capture", capture)


def columns_on_the_host(patch):
    real = ShardedHead._all_columns
    patch.setattr(ShardedHead, "_all_columns", lambda head: replace(real(head), classes=torch.arange(head.classes)))


def draws_on_the_host(patch):
    patch.setattr(loop, "send", lambda value, _: torch.as_tensor(value))


def numpy_of_device_rows(patch):
    patch.setattr(EmbeddingStore, "append", lambda _, rows: rows.numpy())


@pytest.mark.parametrize(
    ("plant", "case", "symptom"),
    [
        (recursive_train_mode, "sub_center-arcface", "In the wrong mode during sub-centres"),
        (stale_batch, "ce-arcface", DIFFERENT_RESULT),
        (stale_draws, "co_teaching-arcface", DIFFERENT_RESULT),
        (rate_as_a_number, "ce-arcface", DIFFERENT_RESULT),
        (sample_kept_in_python, "ce-sampled", DIFFERENT_RESULT),
        (no_replay_after_capture, "ce-arcface", DIFFERENT_RESULT),
        (columns_on_the_host, "ce-arcface", "indices should be either on cpu"),
        (draws_on_the_host, "nlnl-linear", "on the same device"),
        (numpy_of_device_rows, "triage-arcface", "can't convert cuda"),
    ],
)
def test_a_planted_fault_fails_the_comparison_with_the_cpu(plant, case, symptom, gpu, monkeypatch, tmp_path):
    plant(monkeypatch)
    with pytest.raises((AssertionError, RuntimeError, TypeError), match=symptom):
        gpu_runs.compare(case, tmp_path, gpu)


READS = {
    "_local_scalar_dense": lambda batch: batch.labels.sum().item(),
    "index": lambda batch: batch.ids[batch.labels > 0],
    "bincount": lambda batch: batch.labels.bincount(),
    "tolist": lambda batch: batch.labels.tolist(),
    "a blocking copy": lambda batch: batch.labels.cpu(),
    "an index from the host": lambda batch: batch.labels[np.arange(2)],
    "tensor copies from the host": lambda batch: torch.tensor([1.0], device=batch.ids.device),
}


@pytest.mark.parametrize("read", READS)
def test_a_host_read_in_a_loss_is_recorded_and_the_steps_run_eagerly(read, gpu, monkeypatch, tmp_path, caplog):
    @dataclass(frozen=True, kw_only=True)
    class Reading(OneLoss):
        def loss(self, net, batch):
            READS[read](batch)
            return plain_loss(net, batch)

    monkeypatch.setitem(vector_runs.CASES, "reading", replace(vector_runs.CASES["ce-arcface"], method=Reading()))
    steps, used_graphs = gpu_runs.compare("reading", tmp_path, gpu)
    assert not used_graphs
    assert all(step["events"] == [("host read", read)] for step in steps)
    assert caplog.text.count("runs eagerly: it reads a value on the host") == 1
