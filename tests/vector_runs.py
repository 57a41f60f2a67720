"""Runs of the real loop on vectors, with a net that has no batch norm, so that any number of ranks must agree."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from helpers import noisy_vectors

from facenoise import methods as m
from facenoise.distributed import is_main, job
from facenoise.engine.feed import Feed
from facenoise.engine.loop import Trainer
from facenoise.engine.teacher import Teacher
from facenoise.networks.head import ShardedHead
from facenoise.networks.imitation import Imitation
from facenoise.plugin import Net, Setup
from facenoise.recipe import Head, Model, Recipe, Runtime, Schedule
from facenoise.training.run_folder import RunFolder

CLASSES = 11  # Neither 2 nor 3 divides this or the batch size, and a scan's last batch has one sample.
SCHEDULE = Schedule(epochs=3, batch_size=35, lr=1e-3, milestones=(0.9,))
ANY_HEAD = {
    "ce": m.CE(),
    "gce": m.GCE(warmup=0.3),
    "apl": m.APL(warmup=0.3),
    "co_teaching": m.CoTeaching(forget_rate=0.4),
    "co_teaching_plus": m.CoTeachingPlus(forget_rate=0.4),
    "jocor": m.JoCoR(forget_rate=0.4),
    "forward": m.Forward(),
    "t_revision": m.TRevision(revise_lr=1e-4),
    "ilon": m.ILON(per_class=3),
}
MARGIN_HEAD = {
    "boundaryface": m.BoundaryFace(),
    "extended_t3": m.ExtendedT(clusters=3, revise_lr=1e-4),
    "sub_center": m.SubCenter(search=0.3),
    "triage": m.Triage(interval=1, relabel=0.7, negatives=1),
}
CHOICES = {
    "arcface": (
        Head(),
        ANY_HEAD | MARGIN_HEAD | {
            "dmi": m.DMI(classes="batch", tune=0.3),
            "nlnl": m.NLNL(search=0.3, warmup=0.3, negatives=None, top_k=3, search_lr=1e-3),
            "s2e": m.S2E(groups=1, trials=2, length=0.3, subset=0.6),
            "dividemix": m.DivideMix(mixing=0, unlabelled_weight=0, entropy_penalty=True),
            "evidentialmix": m.EvidentialMix(split="cosines", mixing=0, unlabelled_weight=1, evidence_warmup=1),
            "evidentialmix_exp": m.EvidentialMix(split="exp", unlabelled_weight=1, evidence_warmup=1),
        },
    ),
    "linear": (
        Head(kind="linear"),
        {name: ANY_HEAD[name] for name in ("gce", "apl", "forward", "t_revision")} | {
            "dmi": m.DMI(tune=0.3),
            "nlnl": m.NLNL(search=0.3, threshold=0.1),
            "s2e": m.S2E(groups=2, trials=1),
            "dense_extended_t2": m.DenseExtendedT(clusters=2, top=0.1, wait=False),
            "dense_extended_t": m.DenseExtendedT(top=0.1, meta="smallest", weighted="corrected"),
            "dividemix": m.DivideMix(),
            "evidentialmix": m.EvidentialMix(evidence_warmup=1),
            "rog": m.RoG(),
        },
    ),
    "sampled": (
        Head(kind="cosface", learn_scale=False, sub_centres=2, sample_rate=0.3, filter=0.3),
        {name: ANY_HEAD[name] for name in ("ce", "apl", "jocor", "forward")} | MARGIN_HEAD,
    ),
    "warm": (Head(), {name: MARGIN_HEAD[name] for name in ("triage", "extended_t3", "sub_center")}),
    "taught": (
        Head(),
        {"ce": m.CE(), "evidentialmix": m.EvidentialMix(mixing=0, unlabelled_weight=1)}
        | {name: MARGIN_HEAD[name] for name in ("triage", "extended_t3")},
    ),
    "sampled_learned": (Head(sample_rate=0.3, filter=0.3), {"ce": m.CE()}),
    "adaface": (Head(kind="adaface", margin=0.4), {"triage": MARGIN_HEAD["triage"]}),
    "combined": (Head(kind="combined", learn_scale=False, sample_rate=0.5), {"jocor": ANY_HEAD["jocor"]}),
    "accumulated": (Head(learn_scale=False, sample_rate=0.5), {"ce": m.CE()}),
}  # fmt: skip
SCHEDULES = {
    "linear": replace(SCHEDULE, lr=0.03),
    "accumulated": replace(SCHEDULE, batch_size=36, accumulate=2, decay="polynomial", decay_norms=False),
}
# The vectors themselves are the teacher's embeddings.
MODELS = {"warm": Model(init="as it is"), "taught": Model(init="as it is", teacher="the vectors")}
EVERY_STEP = Runtime(checkpoint_minutes=0, keep_checkpoints=999)
CASES = {
    f"{name}-{kind}": Recipe(
        method=method,
        model=MODELS.get(kind, Model()),
        head=head,
        schedule=SCHEDULES.get(kind, SCHEDULE),
        runtime=EVERY_STEP,
    )
    for kind, (head, methods) in CHOICES.items()
    for name, method in methods.items()
}


class Vectors:
    def __init__(self, vectors, device="cpu"):
        self.vectors = vectors
        self.device = device
        self.loaded = 0

    def __len__(self):
        return len(self.vectors)

    def load(self, batches):
        for ids in batches:
            self.loaded += len(ids)
            yield ids, self.vectors[ids].to(self.device, non_blocking=True)


class CheckedTrainer(Trainer):
    """Asserts at each step that the round's modules are in train mode, and that no others are."""

    def _step(self, round_, *arguments):
        trained = {module for each in round_.optim.modules for module in each.modules()}
        terms = super()._step(round_, *arguments)
        wrong = [name for name, module in self.method.named_modules() if module.training != (module in trained)]
        assert not wrong, f"In the wrong mode during {round_.stage}: {wrong}"
        return terms


def trainer(recipe, folder, data=None, backbone=lambda: torch.nn.Linear(64, 16), width=16, device="cpu"):
    vectors, labels, *_ = data or noisy_vectors(classes=CLASSES, each=16, spread=0.5)
    classes = int(labels.max()) + 1
    labels = labels.to(device)
    model = recipe.model
    torch.manual_seed(0)

    def new_net(head=None):
        fp16 = recipe.runtime.precision == "fp16"
        net = Net(backbone(), ShardedHead(head or recipe.head, classes, width), fp16=fp16)
        if model.teacher:
            net.imitation = Imitation(vectors.shape[1], width, model.distillation)
        return net.to(device)

    setup = Setup(labels=labels, classes=classes, schedule=recipe.schedule, new_net=new_net, has_validation=True)
    setup = replace(setup, is_warm=model.is_warm, has_teacher=bool(model.teacher))
    folder.mkdir(parents=True, exist_ok=True)
    feeds = [Feed(Vectors(vectors[::step], device), labels[::step], recipe.schedule.batch_size) for step in (1, 3)]
    if model.teacher:
        unit = torch.nn.functional.normalize(vectors)
        feeds[0] = replace(feeds[0], teacher=Teacher([unit], labels, classes, folder, recipe.seed))
    return CheckedTrainer(recipe.method.build(setup).to(device), recipe, RunFolder(folder), *feeds)


def run_of(method, vectors, folder):
    """Return the loop's `Run`, so that a test can call a `prepare` directly."""
    feed = Feed(Vectors(vectors), method.setup.labels, 2048)
    return Trainer(method, Recipe(method=method.options), RunFolder(folder), feed)


@mock.patch("os.fsync", lambda _: None)  # A checkpoint at every step would spend its time waiting for the disk.
def run_all(root):
    """Train each case that has a folder. A case with a checkpoint first saves what it loaded, and then resumes."""
    for case in filter(lambda case: (root / case).exists(), CASES):
        run = trainer(CASES[case], root / case)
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
