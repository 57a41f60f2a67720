"""The fields of a recipe. docs/recipes.md lists them all."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from facenoise.data.loading.augment import Augment
from facenoise.errors import require
from facenoise.models.backbones import Model
from facenoise.models.logits import Head
from facenoise.plugin import MethodOptions, Schedule


@dataclass(frozen=True, kw_only=True)
class Data:
    path: str | None = None
    source: Literal["files", "noisy-lfw", "synthetic", "cifar10", "cifar100"] = "files"
    validation: float = 0.0  # The share held out, noise and all, to choose between epochs.
    augment: Augment = field(default_factory=Augment)

    # For experiments.
    noise_rate: float = 0.0
    open_fraction: float = 0.0  # The share of the noise that is open-set.
    flip_includes_true: bool = False
    look_alikes: str | None = None  # A model or an .npz to find them with. It makes the noise web-like, not uniform.
    outside: str | None = None  # People who are not in the data. For CIFAR: cifar100, svhn, imagenet32 or a folder.
    clean_only: bool = False  # The oracle: drop what the injector corrupted.
    exclude: str | None = None  # A file of classes to leave out: of LFW, or of CIFAR's outside set.
    identities: int = 200  # synthetic: how many to draw.
    human_labels: str | None = None  # CIFAR-10N's file, whose labels replace any injected noise.
    human_set: str = "worse_label"

    def __post_init__(self) -> None:
        require(0 <= self.validation <= 0.5, "data.validation must be from 0 to 0.5.")
        require(0 <= self.noise_rate < 1, "data.noise_rate must be from 0 to under 1.")
        require(0 <= self.open_fraction <= 1, "data.open_fraction must be from 0 to 1.")
        require(self.identities >= 4, "data.identities must be at least 4.")
        require(
            not self.exclude or self.source == "noisy-lfw" or self.is_cifar,
            "data.exclude is for noisy-LFW and CIFAR recipes only.",
        )
        require(not self.look_alikes or not self.is_cifar, "data.look_alikes is for faces only.")
        require(not self.human_labels or self.is_cifar, "data.human_labels is for CIFAR recipes only.")

    @property
    def is_cifar(self) -> bool:
        return self.source in ("cifar10", "cifar100")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How to run, not what to run: these may change when a run is resumed."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"  # auto: if the run is long enough to gain.
    graph: bool = True  # On one GPU, replay each step as a CUDA graph.
    loader: Literal["auto", "dali", "opencv", "memory"] = "auto"  # auto: DALI, if it is installed and a GPU trains.
    workers: int | None = None  # Decoding processes. Default: up to 8 with a GPU, none on a CPU.
    eval_every: int = 1  # epochs
    checkpoint_minutes: float = 2.0  # Also around every epoch, and on SIGTERM.
    keep_checkpoints: int = 2

    def __post_init__(self) -> None:
        require(self.eval_every >= 1, "runtime.eval_every must be at least 1.")
        require(self.keep_checkpoints >= 2, "runtime.keep_checkpoints must be at least 2, to have one to fall back on.")
        require((self.workers or 0) >= 0, "runtime.workers cannot be negative.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: MethodOptions
    model: Model = field(default_factory=Model)
    head: Head = field(default_factory=Head)
    schedule: Schedule = field(default_factory=Schedule)
    data: Data = field(default_factory=Data)
    eval: tuple[str, ...] = ()  # Benchmarks to verify on during and after training.
    seed: int = 0
    runtime: Runtime = field(default_factory=Runtime)

    def as_dict(self) -> dict[str, Any]:
        """Plain values only, as they come back from JSON."""
        plain = json.loads(json.dumps(asdict(self), default=_name))
        return {**plain, "method": {"class": type(self.method).__name__, **plain["method"]}}


def _name(value: object) -> str:
    """For a plug-in's field that JSON cannot hold. A function's own text would change with its address."""
    return getattr(value, "__qualname__", None) or str(value)
