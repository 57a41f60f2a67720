"""The grids behind the two papers' tables. The first recipe of each is the one that t-tests compare with."""

from dataclasses import dataclass

_BASELINES = "gce apl dmi nlnl co_teaching co_teaching_plus jocor s2e forward t_revision"
_EXTENDED_T = "extended_t3 extended_t2 extended_t"


@dataclass(frozen=True)
class Table:
    recipes: tuple[str, ...]
    seeds: int
    grid: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()


def _named(prefix: str, methods: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{method}" for method in methods.split())


TABLES = {
    "extended-t-cifar": Table(
        _named("cifar10", f"{_EXTENDED_T} ce {_BASELINES}"),
        seeds=5,
        grid=(
            "data.outside=svhn,cifar100,imagenet32",
            "data.noise_rate=0.2,0.4,0.6,0.8",
            "data.open_fraction=0.25,0.5,0.75",
        ),
    ),
    # The paper trains on VGGFace2 and on MS1MV0 with the same settings, so --data chooses between the two tables.
    "extended-t-faces": Table(_named("ms1mv0", f"{_EXTENDED_T} arcface {_BASELINES}"), seeds=1),
    "evidentialmix": Table(
        _named("cifar10", "evidentialmix dividemix ilon rog"),
        seeds=1,
        grid=("data.outside=imagenet32,cifar100", "data.noise_rate=0.3,0.6", "data.open_fraction=1,0.75,0.5,0.25,0"),
        settings=("data.flip_includes_true=true",),
    ),
}
