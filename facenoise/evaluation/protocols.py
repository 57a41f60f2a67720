"""Each benchmark's own protocol files."""

from collections import Counter
from pathlib import Path

import numpy as np

from facenoise.data.formats import text
from facenoise.errors import UserError, require
from facenoise.evaluation.pair_set import PairSet, from_paths

_LABEL_HEADINGS = ("label", "same", "issame", "is_same", "same_person", "match")


def read_lfw(path: Path) -> PairSet:
    """A line of `folds count`, then lines of `name i j` (one person) or `name i other j` (two)."""
    pairs: list[tuple[str, str]] = []
    same, declared = [], None
    for number, line in text.read_lines(path):
        words = text.split_words(line)
        numbers = [text.whole_number(word) for word in words]
        shape = "".join("s" if value is None else "n" for value in numbers)
        if shape in ("snn", "snsn"):
            other = words[0 if shape == "snn" else 2]
            pairs.append((f"{words[0]}/{words[0]}_{numbers[1]:04d}", f"{other}/{other}_{numbers[-1]:04d}"))
            same.append(shape == "snn")
        elif pairs:
            raise text.line_error(path, number, "expected `name i j` or `name i other j`, as in LFW's pairs.txt")
        elif shape in ("n", "nn"):
            declared = 2 * int(np.prod([value or 0 for value in numbers]))
    require(pairs, f"{path} is no pair list: no line names an image, or reads `name i j` as in LFW's pairs.txt.")
    require(
        declared in (None, len(pairs)),
        f"{path} has {len(pairs)} pairs, but its first line promises {declared}. Get a whole copy.",
    )
    return from_paths("lfw" if path.stem == "pairs" else path.stem, path, pairs, same)


def read_image_list(path: Path) -> PairSet:
    """Two images and a label on each line; or, as CALFW and CPLFW have it, one image and the label twice."""
    header, rows = text.read_table(path)
    images: list[str] = []
    labels: list[tuple[int, str]] = []
    per_line = 0
    for number, fields in rows:
        found = [text.as_path(field) for field in fields if text.is_image_path(field)]
        others = [field.lower() for field in fields if not text.is_image_path(field)]
        if len(header) == len(fields):
            others = [f.lower() for h, f in zip(header, fields, strict=True) if h in _LABEL_HEADINGS] or others
        per_line = per_line or len(found)
        if len(found) != per_line or per_line > 2 or len(others) != 1:
            raise text.line_error(path, number, f"expected {'an image' if per_line == 1 else 'two images'} and a label")
        images += found
        labels.append((number, others[0]))
    if per_line == 1:
        require(len(labels) % 2 == 0, f"{path} has two lines for each pair, but its last pair lacks one.")
        for (_, first), (number, second) in zip(labels[::2], labels[1::2], strict=True):
            if first != second:
                raise text.line_error(path, number, "the two lines of a pair must have the same label")
        labels = labels[::2]
    # CALFW labels a same-person pair with its fold.
    same = [_is_same(path, number, label, 10 if per_line == 1 else 1) for number, label in labels]
    name = path.stem.lower().removeprefix("pairs_") if per_line == 1 else path.stem.removesuffix("_ann")
    return from_paths(name, path, list(zip(images[::2], images[1::2], strict=True)), same)


def _is_same(path: Path, number: int, label: str, highest: int) -> bool:
    if label in text.TRUTHS:
        return text.TRUTHS[label]
    value = text.whole_number(label)
    if value is None or value > highest:
        raise text.line_error(path, number, f"the label is '{label}', not 1 (same person) or 0")
    return value > 0


def read_cfp(protocol: Path, kind: str) -> PairSet:
    """`protocol` is CFP's Protocol folder, and `kind` FP or FF."""
    first, second = (_cfp_images(protocol / f"Pair_list_{letter}.txt") for letter in kind)
    pairs: list[tuple[str, str]] = []
    same, folds = [], []
    for fold in range(10):
        for label in ("same", "diff"):
            path = protocol / "Split" / kind / f"{fold + 1:02d}" / f"{label}.txt"
            require(path.is_file(), f"{path} is missing. Get a whole copy of CFP's Protocol folder.")
            before = len(pairs)
            for number, line in text.read_lines(path):
                indices = [text.whole_number(word) for word in text.split_words(line)]
                if len(indices) == 2 and indices[0] in first and indices[1] in second:
                    pairs.append((first[indices[0]], second[indices[1]]))
                elif len(pairs) > before or None not in indices:  # Text above the pairs is a header.
                    raise text.line_error(path, number, "expected two numbers from CFP's Pair_list files")
            same += [label == "same"] * (len(pairs) - before)
            folds += [fold] * (len(pairs) - before)
    sizes = Counter(zip(folds, same, strict=True))
    require(
        len(sizes) == 20 and len(set(sizes.values())) == 1,
        f"The lists in {protocol / 'Split' / kind} differ in length: one is cut or damaged. Get a whole copy.",
    )
    return from_paths(f"cfp_{kind.lower()}", protocol / "Split", pairs, same, folds)


def _cfp_images(path: Path) -> dict[int | None, str]:
    require(path.is_file(), f"{path} is missing. Get a whole copy of CFP's Protocol folder.")
    images: dict[int | None, str] = {}
    for number, fields in text.read_table(path)[1]:
        if len(fields) != 2 or (index := text.whole_number(fields[0])) is None:
            raise text.line_error(path, number, "expected a number and an image")
        images[index] = text.as_path(fields[1])
    return images


def read_agedb(path: Path) -> PairSet:
    """A MATLAB file whose `splits` are ten structs: `pairs` (2 × n, each with a `name`) and `annot` (±1)."""
    from scipy.io import loadmat  # Slow to import.

    pairs: list[tuple[str, str]] = []
    same: list[bool] = []
    folds: list[int] = []
    try:
        for fold, cell in enumerate(loadmat(path, variable_names=["splits"])["splits"].ravel()):
            split = cell.ravel()[0]
            first, second = ([_agedb_name(entry) for entry in row] for row in split["pairs"])
            for a, b, label in zip(first, second, split["annot"].ravel(), strict=True):
                pairs.append((a, b))
                same.append(label > 0)
                folds.append(fold)
    except Exception as error:  # SciPy has no one error for a damaged file.
        raise UserError(f"{path} is not an AgeDB protocol ({error!r}). Get another copy.") from None
    years = path.stem.removesuffix("_years").rpartition("_")[2]
    return from_paths(f"agedb_{years}" if years.isdigit() else path.stem, path, pairs, same, folds)


def _agedb_name(entry: np.ndarray) -> str:
    name = entry["name"]
    while isinstance(name, np.ndarray):  # MATLAB wraps every value in a matrix.
        name = name.ravel()[0]
    return str(name)
