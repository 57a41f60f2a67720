"""Recognises the benchmarks that a file or folder holds."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from facenoise.data.formats import text
from facenoise.errors import require
from facenoise.evaluation import protocols
from facenoise.evaluation.bins import read_bin
from facenoise.evaluation.pair_set import PairSet
from facenoise.files import StrPath

_PROTOCOL_FILES = ("*.bin", "pairs.txt", "pairs_c[ap]lfw.txt", "pairs_label.txt", "*_ann.txt", "*protocol_30_years.mat")


def open_benchmarks(paths: Iterable[StrPath]) -> list[PairSet]:
    return distinctly_named(found for path in paths for found in _open(Path(path)))


def open_for_bin(source: Path, destination: Path) -> PairSet:
    """The benchmark in `source` or, if it holds several, the one that `destination` is named after."""
    found = open_benchmarks([source])
    chosen = found if len(found) == 1 else [one for one in found if one.name == destination.stem]
    names = " or ".join(f"{one.name}.bin" for one in found)
    require(chosen, f"{source} holds several benchmarks. Choose one by naming the destination {names}.")
    return chosen[0]


def distinctly_named(benchmarks: Iterable[PairSet]) -> list[PairSet]:
    named: dict[str, PairSet] = {}
    for benchmark in benchmarks:
        name, copy = benchmark.name, 1
        while name in named:
            name = f"{benchmark.name}_{(copy := copy + 1)}"
        named[name] = replace(benchmark, name=name)
    return list(named.values())


def _open(path: Path) -> list[PairSet]:
    require(path.exists(), f"The benchmark {path} does not exist. Give a .bin file, a pair list or its folder.")
    if path.is_file():
        return [_open_file(path)]
    if path.name in ("FP", "FF"):
        return [protocols.read_cfp(path.resolve().parents[1], path.name)]
    for protocol in (path, path / "Protocol"):
        if (protocol / "Split").is_dir():
            return [protocols.read_cfp(protocol, kind) for kind in ("FP", "FF")]
    files = [
        file
        for file in sorted(path.glob("[!.]*"))
        if any(Path(file.name.lower()).match(pattern) for pattern in _PROTOCOL_FILES)
    ]
    require(
        files,
        f"{path} holds no benchmark: neither CFP's Protocol folder nor any of {', '.join(_PROTOCOL_FILES)}. "
        "Give the pair list itself.",
    )
    return [_open_file(file) for file in files]


def _open_file(path: Path) -> PairSet:
    if path.suffix.lower() == ".bin":
        return read_bin(path)
    if path.suffix.lower() == ".mat":
        return protocols.read_agedb(path)
    if any(text.names_image(line) for _, line in islice(text.read_lines(path), 200)):
        return protocols.read_image_list(path)
    return protocols.read_lfw(path)
