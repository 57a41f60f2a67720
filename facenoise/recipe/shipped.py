"""Lists the recipes that come with facenoise.

Most are files under recipes/. The others are *variants*: a name for another recipe with a few settings.
"""

from pathlib import Path

from facenoise.errors import require, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the recipes inside the package, and a checkout has them beside it.
_FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

_LEADING_METHODS = ("triage", "evidentialmix", "extended_t", "extended_t2", "extended_t3")
_NOISY_SETS = ("noisy_lfw", "noisy_celebs")
_ARCFACE_TORCH = (
    "ms1mv3_r50",
    "glint360k_r50",
    "webface4m_r50",
    "webface12m_r50",
    "webface42m_r100",
    "webface42m_vit_b",
)
# The CIFAR methods, each with the options that were tuned for frozen features on held-out training images.
_EARLY_ESTIMATE = ("method.warmup=0.15", "method.top=0.02", "method.shrink=0")
_ON_FROZEN_FEATURES = {
    **dict.fromkeys(("extended_t", "extended_t2", "extended_t3"), _EARLY_ESTIMATE),
    **dict.fromkeys(("apl", "co_teaching", "co_teaching_plus", "dividemix", "evidentialmix", "ilon", "rog"), ()),
    "dmi": ("method.tune=0.25", "method.lr=1e-3"),
    "forward": ("method.warmup=0.05", "method.top=0.04", "method.shrink=0"),
    "gce": ("method.q=1",),
    "jocor": ("method.agreement=0.5",),
    "nlnl": ("method.search=0.5",),
    "s2e": ("method.groups=2", "method.trials=2", "method.length=0.25"),
    "t_revision": ("method.warmup=0.15", "method.shrink=0.6"),
}

# From each variant's name to its base recipe, followed by its settings.
VARIANTS: dict[str, tuple[str, ...]] = {
    "cpu_finetune": ("finetune",),
    # The Extended T paper trains on VGGFace2 (8,631 people, 3.1 million images) with its settings for MS1MV0.
    **{f"vggface2_{method}": (f"ms1mv0_{method}",) for method in ("arcface", *_LEADING_METHODS)},
    **{
        f"{name}_{method}": (f"{name}_arcface", f"method={method}")
        for name in _NOISY_SETS
        for method in _LEADING_METHODS
    },
    **{
        f"frozen_cifar10_{method}": ("frozen_cifar10_ce", f"method={method}", *options)
        for method, options in _ON_FROZEN_FEATURES.items()
    },
    # The oracle shows what perfect filtering would give, and the corrected oracle what perfect relabelling would give.
    **{f"{name}_oracle": (f"{name}_arcface", "data.clean_only=true") for name in _NOISY_SETS},
    **{f"{name}_corrected_oracle": (f"{name}_arcface", "data.correct_labels=true") for name in _NOISY_SETS},
    # Wrong labels can collapse the embeddings at arcface_torch's fixed scale, so these variants learn the scale.
    **{f"{name}_triage": (name, "method=triage", "head.learn_scale=true") for name in _ARCFACE_TORCH},
}


def recipe_files() -> dict[str, Path]:
    """Return the file of each shipped recipe that is not a variant, by the recipe's name."""
    return {path.stem: path for path in _FOLDER.rglob("*.py")}


def shipped_recipes() -> list[str]:
    """Return the names of all shipped recipes, in alphabetical order."""
    return sorted([*recipe_files(), *VARIANTS])


def recipe_with_method(method: str, *, for_cifar: bool) -> str:
    """Return the name of the shipped recipe from which `--set method=...` takes the method and its options.

    That is ms1mv0_METHOD for faces and cifar10_METHOD for CIFAR, or the other if only the other exists.

    Args:
        method: A name such as "co_teaching". Letter case, hyphens and underscores do not matter.
        for_cifar: Whether the run trains on CIFAR.

    Raises:
        UserError: If no shipped method has that name.
    """
    prefixes = ("cifar10_", "ms1mv0_") if for_cifar else ("ms1mv0_", "cifar10_")
    names = shipped_recipes()
    choices = [(name.removeprefix(prefix), name) for prefix in prefixes for name in names if name.startswith(prefix)]
    matches = [name for choice, name in choices if _letters(choice) == _letters(method)]
    hint = suggest(method.lower(), sorted(dict(choices)))
    require(matches, f"'{method}' is not a shipped method. {hint} A method of your own needs a recipe file.")
    return matches[0]


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
