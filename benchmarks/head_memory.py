"""Measures each rank's memory for the sharded head, in training steps on random embeddings. Start it with torchrun."""

import argparse
import time

import torch

from facenoise.devices import CPU, peak_memory
from facenoise.distributed import all_max, is_main, job, own_span, world_size
from facenoise.networks.head import ShardedHead
from facenoise.plugin import Net
from facenoise.recipe import Head

STEPS = 2  # The optimiser's momentum takes memory only from the second step on.


def peak_gigabytes() -> float:
    """Return the peak memory of this process so far."""
    return peak_memory(CPU) / 1e9


def train_step(head: ShardedHead, optimiser: torch.optim.Optimizer, batch_size: int, step: int) -> None:
    """Take one ArcFace step with no backbone. `batch_size` is the total over all ranks."""
    net = Net(torch.nn.Identity(), head)
    labels = torch.randint(head.classes, (batch_size,))
    embeddings = torch.randn(batch_size, head.embedding_size)
    own_embeddings = embeddings[own_span(batch_size)].requires_grad_()
    with head.using(head.draw(labels, step)):
        loss = net(own_embeddings).with_margin(labels).cross_entropy(labels).mean()
    (loss / world_size()).backward()
    optimiser.step()
    optimiser.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--embedding", type=int, default=512, help="the embedding size")
    parser.add_argument("--batch", type=int, default=512, help="the batch size over all ranks")
    parser.add_argument("--sample-rate", type=float, default=1.0, help="Partial FC's share of the classes")
    options = parser.parse_args()
    with job(torch.device("cpu")):
        torch.manual_seed(0)
        before = peak_gigabytes()
        head = ShardedHead(Head(sample_rate=options.sample_rate), options.classes, options.embedding)
        optimiser = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        for step in range(STEPS):
            start = time.perf_counter()
            train_step(head, optimiser, options.batch, step)
        gigabytes = float(all_max(torch.tensor(peak_gigabytes() - before)))
        seconds = time.perf_counter() - start  # This times only the last step.
        if is_main():
            setting = f"{world_size()} ranks, sample rate {options.sample_rate}"
            print(f"{setting}: {gigabytes:.2f} GB a rank, {seconds:.1f} s a step")


if __name__ == "__main__":
    main()
