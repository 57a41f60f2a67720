"""The reasons for an image's verdict."""

from enum import IntEnum


class Reason(IntEnum):
    """The reason for a verdict. Audits store these numbers, so they cannot change. samples.csv shows their `text`."""

    NONE = 0
    TOO_FEW = 1
    OTHER = 2
    PERHAPS_OTHER = 3
    UNLIKE = 4
    NO_AGREEMENT = 5
    MANY_NAMES = 6
    NO_FACE = 7
    BLANK = 8
    NO_EMBEDDING = 9
    UNREADABLE = 10
    NO_LANDMARKS = 11
    SECOND_PERSON = 12
    TOO_SMALL = 13
    TOO_LARGE = 14
    BAD_LANDMARKS = 15
    RECURRING_STRANGER = 16
    UNLABELLED_MATCH = 17
    UNLABELLED_NEW = 18

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Reason.NONE: "",
    Reason.TOO_FEW: "too few images to judge",
    Reason.OTHER: "matches another identity",
    Reason.PERHAPS_OTHER: "may be the nearest other identity",
    Reason.UNLIKE: "unlike the rest of its identity",
    Reason.NO_AGREEMENT: "no two faces of its identity agree",
    Reason.MANY_NAMES: "one picture under many names",
    Reason.NO_FACE: "no face",
    Reason.BLANK: "blank",
    Reason.NO_EMBEDDING: "zero or constant embedding",
    Reason.UNREADABLE: "unreadable",
    Reason.NO_LANDMARKS: "not in the landmark file",
    Reason.SECOND_PERSON: "second person of a contested folder",
    Reason.TOO_SMALL: "too small",
    Reason.TOO_LARGE: "too large",
    Reason.BAD_LANDMARKS: "impossible landmarks",
    Reason.RECURRING_STRANGER: "a stranger who recurs in the set",
    Reason.UNLABELLED_MATCH: "has no label, and matches a listed identity",
    Reason.UNLABELLED_NEW: "has no label, and shows a new person",
}
# An image with one of these reasons is of no use under any label.
JUNK = (
    Reason.MANY_NAMES,
    Reason.NO_FACE,
    Reason.BLANK,
    Reason.NO_EMBEDDING,
    Reason.UNREADABLE,
    Reason.NO_LANDMARKS,
    Reason.TOO_SMALL,
    Reason.TOO_LARGE,
    Reason.BAD_LANDMARKS,
)
