"""Any list of decisions gives the outcome that a slow model of sets gives, and the review states what `pack` writes."""

import random
from dataclasses import replace

import numpy as np
import pytest
from reviews import packed_labels

from facenoise.auditing.verdicts import NOBODY, Audit
from facenoise.cleaning.decisions import Decision
from facenoise.cleaning.outcome import Outcome
from facenoise.cleaning.reviewing import Review
from facenoise.report.review_server import make_app


def plain_audit(classes):
    return Audit.unjudged(np.array([f"p{i}" for i in range(classes)]), np.arange(classes))


@pytest.mark.parametrize("seed", range(20))
def test_merges_join_whole_groups_under_the_last_chosen_name(seed):
    rng = random.Random(seed)
    audit = replace(plain_audit(8), same_as=np.array([NOBODY, 0, 0, *[NOBODY] * 5]))
    name_of = audit.person.tolist()
    decisions = []
    for _ in range(8):
        label, other = rng.sample(range(8), 2)
        decisions.append(Decision("identity", label, "merge", other))
        joined = (name_of[label], name_of[other])
        name_of = [other if name in joined else name for name in name_of]
        assert Outcome(audit, decisions).labels.tolist() == name_of
    label, other = rng.sample(range(8), 2)
    parted = Outcome(audit, [*decisions, Decision("identity", label, "separate", other)]).labels
    assert parted[label] != parted[other]
    assert len(set(parted)) == len(set(name_of)) + (name_of[label] == name_of[other])


def test_images_that_are_called_copies_of_each_other_do_not_all_go():
    audit = replace(Audit.unjudged(np.array(["a"]), np.zeros(3, int)), duplicate_of=np.array([NOBODY, 0, 1]))
    outcome = Outcome(audit, [Decision("image", 0, "copy", 2)], drop_duplicates=True)
    assert outcome.labels.tolist() == [NOBODY, NOBODY, 0]


@pytest.mark.parametrize("seed", range(5))
def test_after_any_steps_the_server_states_what_pack_writes(audited, editable, tmp_path, seed):
    rng = random.Random(seed)
    review = Review(editable)
    client = make_app(review, "token").test_client()
    paths = review.data.images.paths.tolist()
    labels = [review.record.label_of(name) for name in ("p00", "p01", "p02", "alias", "Zoë")]
    ids = np.flatnonzero(np.isin(review.data.labels, labels)).tolist()
    for number in range(25):
        identities = len(review.record.keys)
        label, other = rng.sample([*labels, *range(len(review.audit.classes), identities)], 2)
        i = rng.choice(ids)
        steps = [
            *([["image", i, action]] for action in ("keep", "drop")),
            *([["identity", label, action]] for action in ("keep", "drop")),
            *([["identity", label, action, other]] for action in ("merge", "merge", "separate")),
            *([["set", 0, action]] for action in ("drop_copies", "keep_copies")),
            [["image", i, "move", other]],
            [["identity", label, "rename", None, rng.choice(["Lee", "lee", "p01"])]],
            [["identity", identities, "create", None, f"new {number}"], ["image", i, "move", identities]],
        ]
        route = "undo" if rng.random() < 0.15 else "decide"
        assert client.post(f"/token/{route}", json={"step": rng.choice(steps)}).status_code == 200

    fates = client.post("/token/state", json={"ids": list(range(len(paths)))}).json["images"]
    texts = {paths[int(i)]: fate["text"] for i, fate in fates.items() if not fate["dropped"]}
    shown = {
        path: path.partition("/")[0] if text == "Kept" else text.removeprefix("To ") for path, text in texts.items()
    }
    assert shown == packed_labels(audited / "data", editable, tmp_path / "cleaned")
