"""Runs several processes as one job. With a single process, every collective returns its input."""

from facenoise.distributed.collectives import (
    all_max,
    all_sum,
    alone,
    any_rank,
    barrier,
    from_main,
    gather_json,
    gather_rows,
    is_main,
    merge_top_k,
    own_span,
    rank,
    rank_spans,
    side_max,
    stack_ranks,
    start_sum,
    world_size,
)
from facenoise.distributed.job import job

__all__ = [
    "all_max",
    "all_sum",
    "alone",
    "any_rank",
    "barrier",
    "from_main",
    "gather_json",
    "gather_rows",
    "is_main",
    "job",
    "merge_top_k",
    "own_span",
    "rank",
    "rank_spans",
    "side_max",
    "stack_ranks",
    "start_sum",
    "world_size",
]
