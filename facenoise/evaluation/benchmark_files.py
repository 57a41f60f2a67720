"""Recognises the benchmarks that a file or folder holds, and opens them as pair sets."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from facenoise.data.formats import text
from facenoise.data.formats.shard_sets import find_shards
from facenoise.errors import UserError, require
from facenoise.evaluation import protocols
from facenoise.evaluation.bins import read_bin
from facenoise.evaluation.ijb import ijb_pair_lists, is_ijb_pair_list, read_ijb
from facenoise.evaluation.pair_set import PairSet
from facenoise.files import StrPath

_PROTOCOL_FILES = ("*.bin", "pairs.txt", "pairs_c[ap]lfw.txt", "pairs_label.txt", "*_ann.txt", "*protocol_30_years.mat")
_RFW_LISTS = ("txts/*/[!.]*_pairs.txt", "test/txts/*/[!.]*_pairs.txt")


def open_pair_sets(paths: Iterable[StrPath]) -> list[PairSet]:
    """Return every pair set in `paths`, with distinct names.

    Args:
        paths: The .bin files, pair lists, AgeDB's .mat file, folders of such files, or CFP's, RFW's or IJB's folder.

    Raises:
        UserError: If a path holds no benchmark, or a damaged one.
    """
    return distinctly_named(pair_set for path in paths for pair_set in _open(Path(path)))


def open_for_bin(source: Path, destination: Path) -> PairSet:
    """Return the pair set in `source` or, if it holds several, the pair set that `destination` is named after.

    Raises:
        UserError: If there is no such pair set.
    """
    pair_sets = open_pair_sets([source])
    for pair_set in pair_sets:
        require(not pair_set.templates, f"{source} compares templates, which a .bin file cannot hold. Use it as it is.")
        if len(pair_sets) == 1 or pair_set.name == destination.stem:
            return pair_set
    names = " or ".join(f"{pair_set.name}.bin" for pair_set in pair_sets)
    raise UserError(f"{source} holds several benchmarks. Choose one by naming the destination {names}.")


def distinctly_named(pair_sets: Iterable[PairSet]) -> list[PairSet]:
    """Return the same pair sets with distinct names: a second "lfw" becomes "lfw_2", and so on."""
    named: dict[str, PairSet] = {}
    for pair_set in pair_sets:
        name = pair_set.name
        copy = 1
        while name in named:
            copy += 1
            name = f"{pair_set.name}_{copy}"
        named[name] = replace(pair_set, name=name)
    return list(named.values())


def _open(path: Path) -> list[PairSet]:
    require(path.exists(), f"The benchmark {path} does not exist. Give a .bin file, a pair list or its folder.")
    if path.is_file():
        return [_open_file(path)]
    if path.name in ("FP", "FF"):
        return [protocols.read_cfp(path.resolve().parents[1], path.name)]  # The path is Protocol/Split/FP or FF.
    if protocol := cfp_protocol(path):
        return [protocols.read_cfp(protocol, kind) for kind in ("FP", "FF")]
    files = ijb_pair_lists(path) or protocol_files(path)
    require(
        files,
        f"{path} holds no benchmark: neither CFP's Protocol folder nor any of {', '.join(_PROTOCOL_FILES)}. "
        "Give the pair list itself.",
    )
    return [_open_file(file) for file in files]


def cfp_protocol(folder: Path) -> Path | None:
    """Return CFP's Protocol folder, if `folder` is that folder or holds it."""
    return next((protocol for protocol in (folder, folder / "Protocol") if (protocol / "Split").is_dir()), None)


def protocol_files(folder: Path) -> list[Path]:
    """Return the files in `folder` that have a benchmark's name, or else RFW's lists below it."""
    files = [file for file in sorted(folder.glob("[!.]*")) if _is_protocol(file)]
    return files or sorted(file for pattern in _RFW_LISTS for file in folder.glob(pattern))


def _is_protocol(file: Path) -> bool:
    name = Path(file.name.lower())
    return any(name.match(pattern) for pattern in _PROTOCOL_FILES)


def _open_file(path: Path) -> PairSet:
    require(not find_shards(path), f"{path} is a data set, not a benchmark of pairs.")
    if path.suffix.lower() == ".bin":
        return read_bin(path)
    if is_ijb_pair_list(path):
        return read_ijb(path)
    if path.suffix.lower() == ".mat":
        return protocols.read_agedb(path)
    if any(text.names_image(line) for _, line in islice(text.read_lines(path), text.TOP_LINES)):
        return protocols.read_image_list(path)
    return protocols.read_lfw(path)
