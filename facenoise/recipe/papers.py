"""Defines the grids of the two papers' tables. The t-tests compare with the first recipe of each grid."""

from dataclasses import dataclass

_EXTENDED_T = ("extended_t3", "extended_t2", "extended_t")
_BASELINES = ("gce", "apl", "dmi", "nlnl", "co_teaching", "co_teaching_plus", "jocor", "s2e", "forward", "t_revision")


@dataclass(frozen=True)
class Table:
    """The grid of runs that `compare --paper` trains for one table.

    Attributes:
        recipes: The shipped recipes to compare.
        seeds: The number of seeds for each recipe at each point of the grid.
        grid: The axes, as for --grid. Each is "field=value,value,…", and every combination is run.
        settings: The settings of every run, as for --set.
    """

    recipes: tuple[str, ...]
    seeds: int
    grid: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()


def _named(prefix: str, *methods: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{method}" for method in methods)


TABLES = {
    "extended-t-cifar": Table(
        _named("cifar10", *_EXTENDED_T, "ce", *_BASELINES),
        seeds=5,
        grid=(
            "data.outside=svhn,cifar100,imagenet32",
            "data.noise_rate=0.2,0.4,0.6,0.8",
            "data.open_fraction=0.25,0.5,0.75",
        ),
    ),
    # The paper trains on VGGFace2 and on MS1MV0 with the same settings, so --data chooses between the two tables.
    "extended-t-faces": Table(_named("ms1mv0", *_EXTENDED_T, "arcface", *_BASELINES), seeds=1),
    "evidentialmix": Table(
        _named("cifar10", "evidentialmix", "dividemix", "ilon", "rog"),
        seeds=1,
        grid=("data.outside=imagenet32,cifar100", "data.noise_rate=0.3,0.6", "data.open_fraction=1,0.75,0.5,0.25,0"),
        settings=("data.flip_includes_true=true",),
    ),
}
