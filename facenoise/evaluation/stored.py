"""Embeddings that were computed elsewhere."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from facenoise.data.text import as_path, is_image_path
from facenoise.errors import UserError, require
from facenoise.evaluation.benchmark import Benchmark, ListedImages

_Parts = tuple[str, ...]


class StoredEmbeddings:
    """An .npz of `paths` and `embeddings`. A listed image matches the path that ends the same way."""

    def __init__(self, path: Path) -> None:
        try:
            with np.load(path) as stored:
                paths, self.embeddings = stored["paths"].astype(str), stored["embeddings"].astype(np.float32)
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"{path} must hold the arrays `paths` (text, not objects) and `embeddings` ({error}). Save it again."
            ) from None
        require(
            self.embeddings.ndim == 2 and paths.shape == self.embeddings.shape[:1],
            f"{path} has paths of shape {paths.shape} and embeddings of {self.embeddings.shape}: give each a row.",
        )
        self.path, self.paths = path, paths

    def embed(self, benchmark: Benchmark) -> np.ndarray:
        source = benchmark.source
        if not isinstance(source, ListedImages):
            raise UserError(f"{benchmark.name} has images without paths, so {self.path} cannot serve. Give a model.")
        # Ours may be the longer path (absolute, say) or the benchmark's (../Data/Images/…).
        whole: dict[_Parts, int] = {}
        endings: defaultdict[_Parts, list[int]] = defaultdict(list)
        for row, parts in enumerate(map(_parts, self.paths)):
            whole[parts] = row
            for ending in _endings(parts):
                endings[ending].append(row)

        def find(path: str) -> int:
            parts = _parts(path)
            rows = [whole[parts]] if parts in whole else endings.get(parts, [])
            rows = rows or [whole[ending] for ending in _endings(parts) if ending in whole][:1]
            require(
                len(rows) == 1,
                f"{self.path} has {len(rows)} embeddings for {path}, and {benchmark.name} needs exactly one.",
            )
            return rows[0]

        return self.embeddings[[find(path) for path in source.paths]]


def _parts(path: str) -> _Parts:
    """Without the suffix, which some protocols leave out."""
    return tuple(as_path(path.rpartition(".")[0] if is_image_path(path) else path).split("/"))


def _endings(parts: _Parts) -> list[_Parts]:
    return [parts[start:] for start in range(len(parts))]
