"""Lists the likeliest pairs of identities that are one person, among those that the noise model does not compare."""

import math
from dataclasses import replace

import torch

from facenoise.auditing.new_identities import People
from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.distributed import from_main
from facenoise.noise.people import nearest_people
from facenoise.noise.split_identities import NEAR_MISS

# The list has at most this share of the identities that were compared, but a small set may still get a few rows.
_LISTED_SHARE = 0.01
_FEWEST_ROWS = 10
_MOST_ROWS = 200
_SINGLE_FACE_LEVEL = 0.5  # One or two photos are noisy, so a listed identity needs this `Matches.level`.


def with_near_misses(audit: Audit, people: People) -> Audit:
    """Return `audit` with near misses for its new identities, and for identities that are too small to check.

    Every rank must call this.
    """
    if math.isnan(people.spread.same_person) or not audit.reliable:
        return audit
    device = people.sizes.device
    has_a_face = people.sizes > 0.5
    is_new = torch.arange(len(audit.classes), device=device) >= audit.listed
    is_small = torch.from_numpy(~audit.checked & (audit.near_miss == NOBODY) & (audit.same_as == NOBODY)).to(device)
    asking = (has_a_face & (is_new | is_small)).nonzero()[:, 0]
    found = nearest_people(people.sums, people.sizes, asking, has_a_face.nonzero()[:, 0], people.spread)
    person, similarity, level = map(from_main, found)

    rows = min(max(round(_LISTED_SHARE * len(asking)), _FEWEST_ROWS), _MOST_ROWS)
    likeliest = level.argsort(descending=True, stable=True)
    is_near = level > torch.where(is_new[asking], NEAR_MISS, _SINGLE_FACE_LEVEL)
    # If two identities name each other, the pair is listed only under the later one.
    named = torch.full_like(is_new, NOBODY, dtype=torch.long).index_copy_(0, asking[is_near], person[is_near])
    is_repeat = (named[person] == asking) & (person > asking)
    likeliest = likeliest[(is_near & ~is_repeat)[likeliest]][:rows]
    listed = asking[likeliest].cpu().numpy()
    near_miss = audit.near_miss.copy()
    near_miss[listed] = person[likeliest].cpu().numpy()
    similarities = audit.similarity.copy()
    similarities[listed] = similarity[likeliest].cpu().numpy()
    return replace(audit, near_miss=near_miss, similarity=similarities)
