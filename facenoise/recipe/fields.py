"""The fields of a recipe. docs/recipes.md lists them all."""

import json
import re
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import partial
from typing import Any, Literal

from facenoise.data.loading.augment import Augment
from facenoise.errors import require
from facenoise.networks.backbones import FUNCTION, Model
from facenoise.networks.logits import Head
from facenoise.plugin import MethodOptions, Schedule
from facenoise.recipe.settings import flatten


@dataclass(frozen=True, kw_only=True)
class Data:
    """The data that a run trains on. The fields from `noise_rate` on are for experiments, and real noise needs none.

    Attributes:
        path: Aligned crops, in any form that `--data` takes. For CIFAR, it is the folder with the batch files.
        source: How the data is obtained. "files" uses `path` as it is, "noisy-lfw" splits an aligned LFW by our
            protocol, "synthetic" draws faces, and "cifar10" and "cifar100" train a classifier.
        validation: The share of the data, with its wrong labels, that is held out for choosing the best epoch.
        augment: The random changes to each training image.
        noise_rate: The share of the labels to make wrong.
        open_fraction: The share of the wrong labels that are open-set.
        flip_includes_true: Whether a flipped label may land on the true label, as in EvidentialMix's code. It applies
            only to uniform noise.
        look_alikes: A model or an .npz with which to find look-alikes. It makes the noise web-like, not uniform.
        outside: Faces of people who are not in the data. For CIFAR: "cifar100", "svhn", "imagenet32" or a folder.
        clean_only: Whether to drop every sample that was made wrong. The result is the oracle.
        correct_labels: Whether to give closed-set samples their true labels, merge split identities, and drop the
            open-set samples. The result is the corrected oracle, which shows what perfect relabelling would give.
        exclude: A file that lists classes to leave out of LFW, or out of CIFAR's outside set.
        identities: The number of people that "synthetic" draws.
        human_labels: CIFAR-10N's file, whose labels replace any injected noise.
        human_set: The set of labels to use from that file.
        subset: The share of CIFAR's training set to use, counted from its first image.
    """

    path: str | None = None
    source: Literal["files", "noisy-lfw", "synthetic", "cifar10", "cifar100"] = "files"
    validation: float = 0.0
    augment: Augment = field(default_factory=Augment)

    noise_rate: float = 0.0
    open_fraction: float = 0.0
    flip_includes_true: bool = False
    look_alikes: str | None = None
    outside: str | None = None
    clean_only: bool = False
    correct_labels: bool = False
    exclude: str | None = None
    identities: int = 200
    human_labels: str | None = None
    human_set: str = "worse_label"
    subset: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.validation <= 0.5, "data.validation must be from 0 to 0.5.")
        require(0 <= self.noise_rate < 1, "data.noise_rate must be at least 0 and below 1.")
        require(0 <= self.open_fraction <= 1, "data.open_fraction must be from 0 to 1.")
        require(self.identities >= 4, "data.identities must be at least 4.")
        require(
            not self.exclude or self.source == "noisy-lfw" or self.is_cifar,
            "data.exclude is for noisy-LFW and CIFAR recipes only.",
        )
        require(
            not (self.clean_only and self.correct_labels),
            "data.clean_only drops the samples that data.correct_labels would correct. Set one of them to false.",
        )
        require(not self.look_alikes or not self.is_cifar, "data.look_alikes is for faces only.")
        require(not self.human_labels or self.is_cifar, "data.human_labels is for CIFAR recipes only.")
        require(0 < self.subset <= 1, "data.subset must be above 0, and at most 1.")
        require(self.subset == 1 or self.is_cifar, "data.subset is for CIFAR recipes only.")

    @property
    def is_cifar(self) -> bool:
        return self.source in ("cifar10", "cifar100")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The options that concern the machine and not the experiment. They may change when a run is resumed.

    Attributes:
        device: The device to train on. "auto" is a GPU if PyTorch can use one.
        precision: The backbone's number format. "auto" is bf16 where the hardware has it, and otherwise fp32.
            "fp16" is for GPUs before Ampere.
        compile: Whether to use `torch.compile`. "auto" compiles on a GPU, if the run is long enough to gain.
        graph: Whether to replay CUDA graphs. They cover the whole step on one GPU, and the backbone on several.
        loader: The image decoder. "auto" is DALI on a GPU, if it is installed and works, and otherwise OpenCV.
            "memory" decodes a small set once, and keeps it on the device.
        workers: The number of decoding processes. The default is up to 8 with a GPU, and none on a CPU.
        eval_every: The number of epochs between verifications.
        checkpoint_minutes: The minimum time between checkpoints within an epoch. With 0, every step is saved.
        keep_checkpoints: The number of recent checkpoints to keep.
    """

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"
    graph: bool = True
    loader: Literal["auto", "dali", "opencv", "memory"] = "auto"
    workers: int | None = None
    eval_every: int = 1
    checkpoint_minutes: float = 2.0
    keep_checkpoints: int = 2

    def __post_init__(self) -> None:
        require(self.eval_every >= 1, "runtime.eval_every must be at least 1.")
        require(
            self.keep_checkpoints >= 2, "runtime.keep_checkpoints must be at least 2, in case the latest is damaged."
        )
        require((self.workers or 0) >= 0, "runtime.workers cannot be negative.")


@dataclass(frozen=True)
class Origin:
    """Which of a recipe's values come from facenoise and which from the user. Resuming a run needs to know that.

    Attributes:
        based_on: The shipped recipe that this recipe started from, with any `--set method=NAME`. It is empty for a
            recipe that was written from scratch.
        defaults: The values that the shipped recipe supplied, by the names that `--set` takes.
        given: The fields that the user has named, in `--set` or in a recipe file.
    """

    based_on: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    given: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that defines a run. A recipe is frozen, so use `dataclasses.replace` to make a changed copy.

    Attributes:
        method: The way to treat wrong labels, from `facenoise.methods` or a plug-in.
        model: The backbone.
        head: The classifier that trains the backbone.
        schedule: The epochs, the batch, and the optimiser with its learning rate.
        data: The images, their augmentation, and any injected noise.
        eval: The benchmarks to verify on, during and after training.
        seed: The seed of the weights, the order, the augmentation, the validation split and the injected noise.
        runtime: The options for this machine.
        origin: Where the values come from. `load_recipe` fills this in, and it is not a setting.
    """

    method: MethodOptions
    model: Model = field(default_factory=Model)
    head: Head = field(default_factory=Head)
    schedule: Schedule = field(default_factory=Schedule)
    data: Data = field(default_factory=Data)
    eval: tuple[str, ...] = ()
    seed: int = 0
    runtime: Runtime = field(default_factory=Runtime)
    origin: Origin = field(default_factory=Origin, compare=False, repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as nested dictionaries of plain values, exactly as they are read back from JSON."""
        plain = _plain(asdict(self))
        del plain["origin"]
        for group, name in (("model", "backbone"), ("head", "kind")):
            if callable(getattr(getattr(self, group), name)):
                plain[group][name] = FUNCTION + plain[group][name]
        return {**plain, "method": {"class": type(self.method).__name__, **plain["method"]}}

    def as_flat_dict(self) -> dict[str, Any]:
        """Return the values of `as_dict` by the names that `--set` takes."""
        return flatten(self.as_dict())

    def class_defaults(self) -> dict[str, Any]:
        """Return the default that facenoise's classes give each field, in the form of `as_flat_dict`.

        A plug-in's defaults are left out, because they are the user's code. The defaults that it inherits are included.
        """
        base = next(cls for cls in type(self.method).__mro__ if cls.__module__.startswith("facenoise."))
        options = {option.name: option.default for option in fields(base) if option.default is not MISSING}
        method = {"class": type(self.method).__name__, **_plain(options)}
        return flatten(Recipe(method=self.method).as_dict() | {"method": method})

    def defaults(self) -> dict[str, Any]:
        """Return facenoise's value for each field: the shipped recipe's value, or otherwise the class's default."""
        has_shipped_method = self.origin.defaults.get("method.class") == type(self.method).__name__
        return {
            name: self.origin.defaults.get(name, value) if has_shipped_method or "method." not in name else value
            for name, value in self.class_defaults().items()
        }


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=_name))


def _name(value: object) -> str:
    """Return a name for a value that JSON cannot hold. It has no memory address, so it is the same in each run."""
    if isinstance(value, partial):
        arguments = [*map(_name, value.args), *(f"{key}={_name(item)}" for key, item in value.keywords.items())]
        return f"{_name(value.func)}({', '.join(arguments)})"
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))
