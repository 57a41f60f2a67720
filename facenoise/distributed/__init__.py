"""Many processes as one job. With a single process, every collective returns its input."""

from facenoise.distributed.collectives import (
    all_max,
    all_sum,
    any_rank,
    barrier,
    from_main,
    gather_rows,
    is_main,
    own_span,
    rank,
    top_k,
    world_size,
)
from facenoise.distributed.job import job

__all__ = [
    "all_max",
    "all_sum",
    "any_rank",
    "barrier",
    "from_main",
    "gather_rows",
    "is_main",
    "job",
    "own_span",
    "rank",
    "top_k",
    "world_size",
]
