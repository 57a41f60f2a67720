"""Reads each benchmark's protocol files. Every reader raises `UserError` for a truncated or malformed file."""

from itertools import zip_longest
from pathlib import Path

import numpy as np

from facenoise.data.formats import text
from facenoise.errors import UserError, require
from facenoise.evaluation.pair_set import FOLDS, PairSet, from_paths
from facenoise.progress import log

_LABEL_HEADINGS = ("label", "same", "issame", "is_same", "same_person", "match")
_ONE_LABEL = "a label. If there are other columns, name it 'label' in a header"

_Pair = tuple[str, str]
_Label = tuple[int, str]  # A label's line number, and its text in lower case.


def read_lfw(path: Path) -> PairSet:
    """Read LFW's pairs.txt: a line of `folds count`, then lines of `name i j` (one person) or `name i other j` (two).

    RFW's lists are the same, without the first line.
    """
    pairs: list[_Pair] = []
    same = []
    promised = None
    for number, line in text.read_lines(path):
        words = text.split_words(line)  # A name may be a number too.
        match [text.whole_number(word) for word in words]:
            case [_, int(first), int(second)]:
                pairs.append((_lfw_image(words[0], first), _lfw_image(words[0], second)))
                same.append(True)
            case [_, int(first), _, int(second)]:
                pairs.append((_lfw_image(words[0], first), _lfw_image(words[2], second)))
                same.append(False)
            case _ if pairs:
                raise text.line_error(path, number, "expected `name i j` or `name i other j`, as in LFW's pairs.txt")
            case [int(of_each_kind)]:
                promised = 2 * of_each_kind
            case [int(folds), int(of_each_kind)]:
                promised = 2 * folds * of_each_kind
    require(pairs, f"{path} is no pair list: no line names an image, or reads `name i j` as in LFW's pairs.txt.")
    require(
        promised in (None, len(pairs)),
        f"{path} has {len(pairs)} pairs, but its first line promises {promised}. Get a whole copy.",
    )
    group = path.resolve().parent
    if group.parent.name == "txts":  # RFW has txts/GROUP/GROUP_pairs.txt beside data/GROUP/.
        return from_paths(group.name, path, pairs, same, folder=group.parents[1] / "data" / group.name)
    return from_paths("lfw" if path.stem == "pairs" else path.stem, path, pairs, same)


def _lfw_image(name: str, index: int) -> str:
    return f"{name}/{name}_{index:04d}"


def read_image_list(path: Path) -> PairSet:
    """Read a list with two images and a label on each line, or with one of each, as CALFW and CPLFW have.

    With no labels at all, as in SLLFW, a pair shows one person if its images are in one folder.
    """
    images, labels = _read_images_and_labels(path)
    pairs = list(zip(images[::2], images[1::2], strict=False))
    if not labels:
        require(len(images) % 2 == 0, f"{path} has no labels, and an odd number of images, so it lists no pairs.")
        same = [first.rpartition("/")[0] == second.rpartition("/")[0] for first, second in pairs]
        log.info(
            "%s has no labels, so the %s pairs within one folder are taken for one person.", path, f"{sum(same):,}"
        )
        return from_paths(path.stem, path, pairs, same)
    if len(images) == len(labels):  # Each line has one image. CALFW labels a same-person pair with its fold.
        same = [_is_same(path, number, label, highest=FOLDS) for number, label in _one_label_a_pair(path, labels)]
        return from_paths(path.stem.lower().removeprefix("pairs_"), path, pairs, same)
    same = [_is_same(path, number, label, highest=1) for number, label in labels]
    return from_paths(path.stem.removesuffix("_ann"), path, pairs, same)


def _read_images_and_labels(path: Path) -> tuple[list[str], list[_Label]]:
    """Return every image in order, and each line's label. Each line must have as many of both as the first line."""
    header, rows = text.read_table(path)
    images: list[str] = []
    labels: list[_Label] = []
    per_line = labels_a_line = 0
    for number, fields in rows:
        found = [text.as_path(field) for field in fields if text.is_image_path(field)]
        candidates = _label_fields(header, fields)
        if not images:
            per_line = len(found)
            labels_a_line = min(len(candidates), 1)
        if len(found) != per_line or per_line > 2 or len(candidates) != labels_a_line:
            expected = "an image" if per_line == 1 else "two images"
            raise text.line_error(
                path, number, f"expected {expected} and {_ONE_LABEL if labels_a_line else 'no label'}"
            )
        images += found
        labels += [(number, label.lower()) for label in candidates]
    return images, labels


def _label_fields(header: list[str], fields: list[str]) -> list[str]:
    """Return the fields under a label's heading or, failing that, all that are neither images nor the row's number."""
    if len(fields) > len(header):
        return [field for field in fields if not text.is_image_path(field)]
    cells = [
        (heading, field)
        for heading, field in zip_longest(header, fields, fillvalue="")
        if not text.is_image_path(field)
    ]
    headed = [field for heading, field in cells if heading in _LABEL_HEADINGS]
    return headed or [field for heading, field in cells if heading not in text.ROW_NUMBERS]


def _one_label_a_pair(path: Path, labels: list[_Label]) -> list[_Label]:
    require(len(labels) % 2 == 0, f"{path} has two lines for each pair, but its last pair lacks one.")
    for (_, first), (number, second) in zip(labels[::2], labels[1::2], strict=True):
        if first != second:
            raise text.line_error(path, number, "the two lines of a pair must have the same label")
    return labels[::2]


def _is_same(path: Path, number: int, label: str, highest: int) -> bool:
    if label in text.TRUTHS:
        return text.TRUTHS[label]
    value = text.whole_number(label)
    if value is None or value > highest:
        raise text.line_error(path, number, f"the label is '{label}', not 1 (same person) or 0")
    return value > 0


def read_cfp(protocol: Path, kind: str) -> PairSet:
    """Read CFP-FP or CFP-FF with its official folds. `protocol` is the Protocol folder, and `kind` is "FP" or "FF"."""
    first_images = _cfp_images(protocol / f"Pair_list_{kind[0]}.txt")
    second_images = _cfp_images(protocol / f"Pair_list_{kind[1]}.txt")
    splits = protocol / "Split" / kind
    pairs: list[_Pair] = []
    same = []
    folds = []
    lengths = set()
    for fold in range(FOLDS):
        for label in ("same", "diff"):
            listed = _cfp_pairs(splits / f"{fold + 1:02d}" / f"{label}.txt", first_images, second_images)
            pairs += listed
            same += [label == "same"] * len(listed)
            folds += [fold] * len(listed)
            lengths.add(len(listed))
    require(
        pairs and len(lengths) == 1,
        f"The lists in {splits} differ in length: one is cut or damaged. Get a whole copy.",
    )
    return from_paths(f"cfp_{kind.lower()}", protocol / "Split", pairs, same, folds)


def _cfp_images(path: Path) -> dict[int | None, str]:
    """Return each image's path, keyed by the number that the splits use for it."""
    require(path.is_file(), f"{path} is missing. Get a whole copy of CFP's Protocol folder.")
    images: dict[int | None, str] = {}
    _, rows = text.read_table(path)
    for number, fields in rows:
        index = text.whole_number(fields[0])
        if len(fields) != 2 or index is None:
            raise text.line_error(path, number, "expected a number and an image")
        images[index] = text.as_path(fields[1])
    return images


def _cfp_pairs(path: Path, first_images: dict[int | None, str], second_images: dict[int | None, str]) -> list[_Pair]:
    require(path.is_file(), f"{path} is missing. Get a whole copy of CFP's Protocol folder.")
    pairs: list[_Pair] = []
    for number, line in text.read_lines(path):
        indices = [text.whole_number(word) for word in text.split_words(line)]
        is_header = not pairs and None in indices
        if len(indices) == 2 and indices[0] in first_images and indices[1] in second_images:
            pairs.append((first_images[indices[0]], second_images[indices[1]]))
        elif not is_header:
            raise text.line_error(path, number, "expected two numbers from CFP's Pair_list files")
    return pairs


def read_agedb(path: Path) -> PairSet:
    """Read AgeDB's MATLAB file. Its ten `splits` each have `pairs` (2 × n, each with a `name`) and `annot` (±1)."""
    from scipy.io import loadmat  # It is slow to import.

    pairs: list[_Pair] = []
    same: list[bool] = []
    folds: list[int] = []
    try:
        splits = loadmat(path, variable_names=["splits"])["splits"].ravel()
        for fold, cell in enumerate(splits):
            split = cell.ravel()[0]
            firsts, seconds = split["pairs"]
            for first, second, label in zip(firsts, seconds, split["annot"].ravel(), strict=True):
                pairs.append((_agedb_name(first), _agedb_name(second)))
                same.append(label > 0)
                folds.append(fold)
    except Exception as error:  # SciPy raises many kinds of error for a damaged file.
        raise UserError(f"{path} is not an AgeDB protocol ({error!r}). Get another copy.") from None
    years = path.stem.removesuffix("_years").rpartition("_")[2]
    return from_paths(f"agedb_{years}" if years.isdigit() else path.stem, path, pairs, same, folds)


def _agedb_name(entry: np.ndarray) -> str:
    name = entry["name"]
    while isinstance(name, np.ndarray):  # MATLAB wraps every value in a matrix.
        name = name.ravel()[0]
    return str(name)
