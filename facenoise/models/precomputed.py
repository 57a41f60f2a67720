"""Embeddings that were computed elsewhere."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from facenoise.data.dataset import distinct
from facenoise.data.formats.text import as_path, is_image_path
from facenoise.data.images import TEXT
from facenoise.errors import UserError, require

_Parts = tuple[str, ...]


class PrecomputedEmbeddings:
    """An .npz of `paths` and `embeddings`. A listed image matches the path that ends the same way."""

    def __init__(self, path: Path) -> None:
        try:
            with np.load(path) as stored:
                paths, self.embeddings = stored["paths"].astype(str), np.asarray(stored["embeddings"], np.float32)
        except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"{path} must hold the arrays `paths` (text, not objects) and `embeddings` ({error}). Save it again."
            ) from None
        require(
            self.embeddings.ndim == 2 and paths.shape == self.embeddings.shape[:1],
            f"{path} has paths of shape {paths.shape} and embeddings of {self.embeddings.shape}: give each a row.",
        )
        self.path, self.paths = path, paths

    def rows_of(self, names: np.ndarray) -> np.ndarray:
        """For a whole data set, with no object for each image. Either side's paths may start higher up."""
        ours = np.strings.replace(self.paths.astype(TEXT), "\\", "/")
        first, offers = "/" + str(names[0]), []
        for ending in ("/".join(parts) for parts in _endings(tuple(first.split("/"))) if parts[0]):
            found = ours[(ours == ending) | np.strings.endswith(ours, "/" + ending)][:4]
            offers += [(first[1 : -len(ending)], path[: -len(ending)]) for path in found]
        rows = np.full(len(names), -1)
        for old, new in offers[:8]:
            moved = np.strings.replace(ours, new, old, 1) if new else old + ours
            keys, codes = distinct(np.concatenate([moved, names]))
            table = np.full(len(keys), -1)
            table[codes[: len(ours)]] = np.arange(len(ours))
            rows = max(rows, table[codes[len(ours) :]], key=lambda found: (found >= 0).sum())
            if rows.min() >= 0:
                return self.embeddings if np.array_equal(rows, np.arange(len(ours))) else self.embeddings[rows]
        raise UserError(
            f"{self.path} has no embedding for {(rows < 0).sum():,} of {len(names):,} images, such as "
            f"{names[rows.argmin()]}. Its paths look like {ours[0] if len(ours) else 'nothing'}."
        )

    def rows_of_listed(self, paths: list[str], name: str) -> np.ndarray:
        """(len(paths), d) for the images of the pair set `name`, whose paths may lack their suffix."""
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
                f"{self.path} has {len(rows)} embeddings for {path}, and {name} needs exactly one.",
            )
            return rows[0]

        return self.embeddings[[find(path) for path in paths]]


def _parts(path: str) -> _Parts:
    """Without the suffix, which some protocols leave out."""
    return tuple(as_path(path.rpartition(".")[0] if is_image_path(path) else path).split("/"))


def _endings(parts: _Parts) -> list[_Parts]:
    return [parts[start:] for start in range(len(parts))]
