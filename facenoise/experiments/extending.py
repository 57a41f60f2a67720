"""Starts a head from an earlier run's, for the people whom that run knew."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from facenoise.data.dataset import positions_in
from facenoise.data.formats.records import LABEL_MAP, read_label_map
from facenoise.engine.checkpoint import read_sharded_rows
from facenoise.errors import UserError, require
from facenoise.models.checkpoint_files import CHECKPOINTS, latest_whole, read_state
from facenoise.models.net import nets_of
from facenoise.progress import log

_CENTRES = "net.head.centres"
_SCALE = "net.head.scale_logit"


@torch.no_grad()
def keep_known_centres(method: nn.Module, classes: np.ndarray, run: Path) -> None:
    """Gives the method's heads the scale of `run`, and its centre of each of the (c,) `classes` that it names.

    Raises:
        UserError: If `run` is no run folder, has another shape of head, or knows none of the names.
    """
    checkpoint = latest_whole(run / CHECKPOINTS)
    if not (checkpoint and (run / LABEL_MAP).is_file()):
        raise UserError(f"{run} is no run folder with a checkpoint, so it cannot be extended.")
    earlier = positions_in(read_label_map(run / LABEL_MAP), classes)
    known = int((earlier >= 0).sum())
    require(known, f"{run} knows none of these people by name. To keep only its backbone, use model.init alone.")

    weights = read_state(checkpoint)["method"]
    heads = [net.head for net in nets_of(method)]
    own = earlier[heads[0].owned]
    is_known = torch.from_numpy(own >= 0)
    centres = read_sharded_rows(checkpoint, weights[_CENTRES], torch.from_numpy(own)[is_known])
    # A method may have a further head with sub-centres, which starts afresh.
    alike = [head for head in heads if head.centres.shape[1] == centres.shape[1]]
    require(
        alike, f"The head in {run} has another shape. Keep its head.kind, head.sub_centres and model.embedding_size."
    )
    for head in alike:
        head.centres[is_known.to(head.centres.device)] = centres.to(head.centres.device)
        if head.scale_logit is not None and _SCALE in weights:
            head.scale_logit.copy_(weights[_SCALE])
    log.info("%s of the %s people keep their centres from %s.", f"{known:,}", f"{len(classes):,}", run)
