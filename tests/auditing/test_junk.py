"""Blanks, placeholders and copies, with an embedder that reads synthetic pictures."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import write

import facenoise
from facenoise.auditing.reasons import Reason
from facenoise.auditing.whole_set import audit_set
from facenoise.data.dataset import Dataset, remap
from facenoise.data.images import MemoryImages, decode, encode_jpeg
from facenoise.data.loading.augment import to_inputs
from facenoise.devices import CPU
from facenoise.embedding.embedded_set import embed_batches
from facenoise.embedding.embedders import ImageEmbedder

PEOPLE, EACH = 20, 8
FACES = PEOPLE * EACH


class Stripes(ImageEmbedder):
    """A "face" is 56 stripes under a green band. Like a real embedder, it puts all other pictures near one point."""

    def forward(self, images):
        stripes = F.normalize(images[:, 0, 32:, :].mean(1)[:, ::2] - images[:, 0, 32:].mean((1, 2))[:, None])
        band = images[:, :, :12]
        is_face = (
            (band[:, 1].amin((1, 2)) > 0.7) & (band[:, 0].amax((1, 2)) < -0.7) & (images[:, 1, 32:].amax((1, 2)) < 0.5)
        )
        return torch.cat([stripes, 2.0 * ~is_face[:, None]], dim=1)

    def mirrored(self, images):
        return self.forward(images)

    def fingerprint(self):
        return "stripes"


def audit_of(data):
    return audit_set(Stripes(), embed_batches(Stripes(), data.images, CPU, cached=True), data, CPU, None)


def picture(stripes, is_face=True):
    pixels = np.empty((112, 112, 3), np.uint8)
    pixels[:] = (128 + 12 * stripes).clip(70, 180).repeat(2)[None, :, None]
    if is_face:
        pixels[:16] = (0, 255, 0)
    return encode_jpeg(pixels, 95)


def make_set(extras):
    """The people's photos, and then `extras`, a list of (person, picture)."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(PEOPLE, 56))
    photos = [
        (person, picture(centres[person] + 0.6 * rng.normal(size=56))) for person in range(PEOPLE) for _ in range(EACH)
    ]
    labels, pictures = zip(*photos, *extras, strict=True)
    return Dataset(MemoryImages(list(pictures)), *remap(np.array(labels)))


RNG = np.random.default_rng(1)
BLANK = picture(np.zeros(56), is_face=False)
STRANGER = picture(RNG.normal(size=56))
CASES = {
    Reason.BLANK: [(person, BLANK) for person in (0, 1) for _ in range(15)],
    Reason.MANY_NAMES: [(person, STRANGER) for person in (0, 1) for _ in range(15)],
    Reason.NO_FACE: [(person, picture(RNG.normal(size=56), is_face=False)) for person in (0, 1, 2) for _ in range(15)],
    Reason.UNREADABLE: [(0, b"not a picture")],
}


@pytest.mark.parametrize("reason", CASES)
def test_junk_is_flagged_with_its_reason_and_outvotes_nobody(reason):
    audit = audit_of(make_set(CASES[reason]))
    assert audit.verdict.tolist() == ["clean"] * FACES + ["open"] * len(CASES[reason])
    assert set(audit.reasons[FACES:]) == {reason}
    assert audit.summary()["junk"] == {reason.text: len(CASES[reason])}
    assert audit.same_as.max() == -1
    assert not audit.second_person.any()
    assert audit.reliable


def test_a_folder_of_placeholders_is_no_person():
    audit = audit_of(make_set([(person, STRANGER) for person in (20, 21, 22) for _ in range(4)]))
    assert audit.reasons.tolist() == [Reason.NONE] * FACES + [Reason.MANY_NAMES] * 12


def test_without_a_model_the_blanks_show_where_the_junk_lies(tmp_path):
    data = make_set([*CASES[Reason.NO_FACE], (0, BLANK)])
    pictures = data.images.read(np.arange(len(data)))
    paths = [f"{label:02}/{i:03}.jpg" for i, label in enumerate(data.labels)]
    for path, encoded in zip(paths, pictures, strict=True):
        write(tmp_path / "data" / path, encoded)
    rows = Stripes().forward(to_inputs(torch.from_numpy(np.stack([decode(encoded) for encoded in pictures]))))
    np.savez(tmp_path / "model.npz", paths=paths, embeddings=rows.numpy())

    summary = facenoise.audit(tmp_path / "data", model=tmp_path / "model.npz", out=tmp_path / "audit")
    assert (summary["junk"], summary["clean"], summary["same_as_another"]) == ({"no face": 45, "blank": 1}, FACES, 0)
    facenoise.pack(tmp_path / "data", tmp_path / "cleaned", audit=tmp_path / "audit")
    with (tmp_path / "cleaned/changes.csv").open(encoding="utf-8", newline="") as file:
        assert sorted(row["reason"] for row in csv.DictReader(file)) == ["blank"] + ["no face"] * 45


def test_a_zero_or_constant_embedding_is_reported():
    rng = np.random.default_rng(0)
    labels = np.arange(200) // 10
    vectors = rng.normal(size=(20, 64))[labels] + 0.6 * rng.normal(size=(200, 64))
    vectors[0] = 0
    vectors[10:17] = 3
    audit = facenoise.audit_embeddings(vectors, labels)
    assert np.flatnonzero(audit.verdict != "clean").tolist() == [0, *range(10, 17)]
    assert audit.summary()["junk"] == {"zero or constant embedding": 8}
