"""Runs of the real loop on vectors, with a net that has no batch norm, so that any number of ranks must agree."""

import sys
from pathlib import Path

import torch
from helpers import noisy_vectors

from facenoise.distributed import is_main, job
from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.engine.run_folder import RunFolder
from facenoise.methods import ArcFace, ExtendedT
from facenoise.models.head import CosineHead
from facenoise.plugin import Net, Setup
from facenoise.recipe import Head, Recipe, Runtime, Schedule

CLASSES = 11  # Neither 2 nor 3 divides it, nor the batch; and a scan's last batch has one sample.
SCHEDULE = Schedule(epochs=3, batch_size=35, lr=1e-3, milestones=(0.9,))
METHODS = {"arcface": ArcFace(), "extended_t3": ExtendedT(clusters=3, revise_lr=1e-4)}
HEADS = {"plain": Head(), "sampled": Head(kind="cosface", sub_centres=2, sample_rate=0.3, filter=0.3)}
CASES = {
    f"{name}-{kind}": Recipe(
        method=method, head=head, schedule=SCHEDULE, runtime=Runtime(checkpoint_minutes=0, keep_checkpoints=99)
    )
    for name, method in METHODS.items()
    for kind, head in HEADS.items()
}


class Vectors:
    def __init__(self, vectors):
        self.vectors, self.loaded = vectors, 0

    def __len__(self):
        return len(self.vectors)

    def load(self, batches):
        for ids in batches:
            self.loaded += len(ids)
            yield ids, self.vectors[ids]


def trainer(case, folder):
    recipe = CASES[case]
    vectors, labels, _ = noisy_vectors(classes=CLASSES, each=16, spread=0.5)
    torch.manual_seed(0)

    def new_net():
        return Net(torch.nn.Linear(64, 16), CosineHead(recipe.head, CLASSES, 16))

    method = recipe.method.build(Setup(labels=labels, classes=CLASSES, schedule=SCHEDULE, new_net=new_net))
    folder.mkdir(parents=True, exist_ok=True)
    feeds = (Feed(Vectors(vectors[::step]), labels[::step], SCHEDULE.batch_size) for step in (1, 3))
    return Trainer(method, recipe, RunFolder(folder), *feeds)


def run_all(root):
    """Trains each case. One that has a checkpoint first saves what it loaded, then carries on."""
    for case in CASES:
        run = trainer(case, root / case)
        if run.state.step:
            run.save()
        run.run()
        if is_main():
            held = len(run.method.net.head.centres)
            torch.save({"classes": held, "samples": run.train.loader.loaded}, root / f"{case}.pt")


if __name__ == "__main__":
    with job(torch.device("cpu")):
        for root in sys.argv[1:]:
            run_all(Path(root))
