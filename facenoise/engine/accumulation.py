"""Cuts a step's batch into parts, whose gradients are added up before the optimiser steps."""

from dataclasses import replace

import torch

from facenoise.distributed import rank, rank_spans
from facenoise.errors import require
from facenoise.plugin import Batch


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Batches of nearly one size. Each takes a share of every rank's images, so that no image has to move."""
    if parts == 1:
        return [batch]
    spans = rank_spans(len(batch.ids))
    require(
        min(span.stop - span.start for span in spans) >= 2 * parts,
        f"schedule.accumulate={parts} leaves a process under the 2 images at a time that batch norm needs. Lower it.",
    )
    others = [split_batch(other, parts) for other in batch.others]
    own_start = spans[rank()].start
    batches = []
    for part in range(parts):
        pieces = [_piece(span, part, parts) for span in spans]
        own = slice(pieces[rank()].start - own_start, pieces[rank()].stop - own_start)
        batches.append(
            replace(
                batch,
                views=tuple(view[own] for view in batch.views),
                ids=torch.cat([batch.ids[piece] for piece in pieces]),
                labels=torch.cat([batch.labels[piece] for piece in pieces]),
                others=tuple(split[part] for split in others),
            )
        )
    return batches


def _piece(span: slice, part: int, parts: int) -> slice:
    size = span.stop - span.start
    return slice(span.start + size * part // parts, span.start + size * (part + 1) // parts)
