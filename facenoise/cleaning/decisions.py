"""The decisions with which a user overrules an audit, whether they come from a review or from edits of the tables."""

from typing import NamedTuple

from facenoise.auditing.verdicts import NOBODY

IMAGE = "image"
IDENTITY = "identity"
SET = "set"
NAME = "name"
FACE = "face"
# For each kind of subject: its actions, and what each action needs besides the subject.
ACTIONS: dict[str, dict[str, str | None]] = {
    IMAGE: {
        "keep": None,  # The image stays under its given label, even if it is a near-duplicate.
        "drop": None,
        "move": IDENTITY,
        "copy": IMAGE,  # The image is dropped for as long as the other image stays under the same label.
        "distinct": None,  # The image is not a near-duplicate.
        "face": FACE,  # The face with this number stands for the photo.
    },
    IDENTITY: {
        "keep": None,
        "drop": None,  # The identities that are merged into it are dropped too.
        "merge": IDENTITY,  # Both identities, and all that are merged with either, take the other's name.
        "same_as": IDENTITY,  # Like the column of that name, this replaces the identity's earlier merge.
        "separate": IDENTITY,
        "create": NAME,  # The subject is the next free label.
        "rename": NAME,  # An identity that has this name already gets a suffix such as " (2)".
    },
    SET: {"drop_copies": None, "keep_copies": None},
}


class Decision(NamedTuple):
    """One decision. `ACTIONS` says whether it has an `other` or a `name`."""

    kind: str
    subject: int  # The image's id, the identity's label, or 0 for the set.
    action: str
    other: int = NOBODY
    name: str = ""

    @property
    def needs(self) -> str | None:
        """Return what the action needs besides its subject."""
        return ACTIONS[self.kind][self.action]


Step = list[Decision]  # The decisions that a user made at once, and that are undone together.
