"""Memory of the sharded head on each rank, over training steps on random embeddings. Start it with torchrun."""

import argparse
import resource
import time

import torch

from facenoise.distributed import all_max, is_main, job, own_span, world_size
from facenoise.models.head import ShardedHead
from facenoise.plugin import Net
from facenoise.recipe import Head


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1_000_000)
    parser.add_argument("--embedding", type=int, default=512)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--sample-rate", type=float, default=1.0)
    options = parser.parse_args()
    with job(torch.device("cpu")):
        torch.manual_seed(0)
        before = peak()
        head = ShardedHead(Head(sample_rate=options.sample_rate), options.classes, options.embedding)
        net = Net(torch.nn.Identity(), head)
        optimiser = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        for step in range(2):  # The momentum exists from the second on.
            start = time.perf_counter()
            labels = torch.randint(options.classes, (options.batch,))
            embeddings = torch.randn(options.batch, options.embedding)[own_span(options.batch)].requires_grad_()
            with head.using(head.draw(labels, step)):
                loss = net(embeddings).with_margin(labels).cross_entropy(labels).mean()
            (loss / world_size()).backward()
            optimiser.step()
            optimiser.zero_grad()
        most = float(all_max(torch.tensor(peak() - before)))
        if is_main():
            seconds = time.perf_counter() - start
            print(
                f"{world_size()} ranks, sample rate {options.sample_rate}: {most:.2f} GB a rank, {seconds:.1f} s a step"
            )


if __name__ == "__main__":
    main()
