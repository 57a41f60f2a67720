"""Initialises a new run's head with an earlier run's centres, for the people who are in both."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from facenoise.data.dataset import Dataset, positions_in, rank_in_class
from facenoise.data.formats.records import LABEL_MAP, read_label_map
from facenoise.distributed import from_main
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import TorchEmbedder
from facenoise.engine.checkpoint import read_sharded_rows
from facenoise.errors import UserError, require
from facenoise.networks.net import nets_of
from facenoise.progress import log
from facenoise.seeding import generator
from facenoise.weights.checkpoint_files import CHECKPOINTS, latest_whole, read_state
from facenoise.weights.provenance import trained_on

_CENTRES = "net.head.centres"
_SCALE = "net.head.scale_logit"
_FACES_PER_CLASS = 16  # This many faces give a usable centroid even if half of the labels are wrong.
_RIVALS = 1024  # This many random earlier centres are the impostors that each centroid is compared with.
_CLASSES_AT_ONCE = 4096
# A centroid matches its centre if their cosine is this fraction of the way from the median best impostor's cosine to 1.
_MATCH_FRACTION = 1 / 3


@torch.no_grad()
def keep_known_centres(method: nn.Module, data: Dataset, run: Path, *, are_faces: bool) -> None:
    """Copy into the method's heads the scale of `run`, and its centre for each class that is also in `data`.

    Two sets may use one name, such as a number, for different people. So if the images `are_faces`, a class keeps the
    centre that has its name only if its faces match that centre. Every rank calls this.

    Raises:
        UserError: If `run` is not a run folder, has another shape of head, or knows none of the names.
    """
    checkpoint = latest_whole(run / CHECKPOINTS)
    if not (checkpoint and (run / LABEL_MAP).is_file()):
        raise UserError(f"{run} is no run folder with a checkpoint, so it cannot be extended.")
    earlier_names = read_label_map(run / LABEL_MAP)
    earlier = torch.from_numpy(positions_in(earlier_names, data.classes))
    is_known = earlier >= 0
    named = int(is_known.sum())
    require(named, f"{run} knows none of these people by name. To keep only its backbone, use model.init alone.")

    weights = read_state(checkpoint)["method"]
    read_centres = partial(read_sharded_rows, checkpoint, weights[_CENTRES])
    width = read_centres(earlier[:0]).shape[1]
    # A method may have a further head with sub-centres, which starts afresh.
    nets = [net for net in nets_of(method) if net.head.centres.shape[1] == width]
    require(
        nets, f"The head in {run} has another shape. Keep its head.kind, head.sub_centres and model.embedding_size."
    )
    record = trained_on(run)
    is_same_data = record is not None and record.fingerprint == data.fingerprint()
    if are_faces and not is_same_data:
        centroids = _centroids(nets[0].backbone, data, is_known.numpy())
        is_known = _matches_its_centre(centroids, earlier, read_centres, len(earlier_names))
        is_known = from_main(is_known.to(nets[0].head.centres.device).long()).cpu() > 0

    for head in (net.head for net in nets):
        is_kept = is_known[head.owned]
        device = head.centres.device
        head.is_inherited = is_kept.to(device)
        head.centres[head.is_inherited] = read_centres(earlier[head.owned][is_kept]).to(device)
        if head.scale_logit is not None and _SCALE in weights:
            head.scale_logit.copy_(weights[_SCALE])
    kept = int(is_known.sum())
    log.info("%s of the %s people keep their centres from %s.", f"{kept:,}", f"{len(data.classes):,}", run)
    if kept < named:
        log.info("%s others have a known name but different faces, so they get new centres.", f"{named - kept:,}")


def _centroids(backbone: nn.Module, data: Dataset, is_wanted: np.ndarray) -> Tensor:
    """Return (c, d) unit centroids on the CPU, from a random few faces of each class that (c,) `is_wanted`."""
    shuffled = generator(0, "extend").permutation(len(data))
    labels = data.labels[shuffled]
    chosen = np.sort(shuffled[(rank_in_class(labels) < _FACES_PER_CLASS) & is_wanted[labels]])
    chosen_labels = torch.from_numpy(data.labels[chosen]).long()

    embedder = TorchEmbedder(backbone)
    sums = torch.zeros(len(data.classes), embedder.width())
    done = 0
    for rows in embed_batches(embedder, data.select(chosen).images, embedder.device):
        sums.index_add_(0, chosen_labels[done : done + len(rows)], rows.cpu())
        done += len(rows)
    backbone.train()
    return F.normalize(sums)


def _matches_its_centre(
    centroids: Tensor, earlier: Tensor, read_centres: Callable[[Tensor], Tensor], earlier_classes: int
) -> Tensor:
    """Return (c,) whether each centroid matches the earlier centre of the same name better than other centres.

    Args:
        centroids: (c, d) each class's unit centroid.
        earlier: (c,) the earlier run's class of the same name, or −1.
        read_centres: A function that returns the earlier head's rows for the given classes.
        earlier_classes: The number of classes in the earlier run.
    """
    width = centroids.shape[1]

    def unit_centres(classes: Tensor) -> Tensor:
        """Return (n, sub-centres, d). A linear head's bias, which ends its row, is left out."""
        rows = read_centres(classes)
        return F.normalize(rows[:, : rows.shape[1] // width * width].unflatten(1, (-1, width)), dim=2)

    rivals = torch.from_numpy(generator(0, "rivals").permutation(earlier_classes)[:_RIVALS])
    rival_centres = unit_centres(rivals)
    named = (earlier >= 0).nonzero()[:, 0]
    to_own = torch.zeros(len(earlier))
    to_best_rival = torch.zeros(len(earlier))
    for classes in named.split(_CLASSES_AT_ONCE):
        to_own[classes] = (unit_centres(earlier[classes]) * centroids[classes, None]).sum(2).amax(1)
        to_rivals = torch.einsum("nd,rkd->nrk", centroids[classes], rival_centres).amax(2)
        to_best_rival[classes] = to_rivals.where(rivals != earlier[classes, None], -1).amax(1)
    usual = to_best_rival[named].median().clamp(min=0)
    is_close = to_own > usual + _MATCH_FRACTION * (1 - usual)
    # After a short run, no centre is close to its faces. But if most centroids are nearest to the centre of the same
    # name, the names are no coincidence.
    is_nearest = to_own > to_best_rival
    return is_close | (is_nearest & (is_nearest[named].float().mean() > 0.5))
