"""Files of embeddings: writing one, and finding a data set's or a pair set's images in one."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from facenoise.data.dataset import positions_in
from facenoise.data.formats.row_files import ChosenRows, open_npz_array, write_npz_array
from facenoise.data.formats.text import as_path, is_image_path
from facenoise.data.images import TEXT, Images
from facenoise.errors import UserError, require
from facenoise.files import staged
from facenoise.progress import log
from facenoise.weights.model_files import require_model_content
from facenoise.weights.provenance import NPZ_KEY, TrainedOn

_Parts = tuple[str, ...]  # A path, split at its slashes.

# Each guess at how two sets of paths correspond costs a sort of all of them, so only the likeliest are tried.
_GUESSES_PER_ENDING = 4
_GUESSES = 8
_CHUNK = 1 << 14  # Rows that are held at once.


def write_embeddings(
    path: Path, images: Images, rows: ChosenRows, without_face: np.ndarray, trained_on: TrainedOn | None
) -> None:
    """Writes what `PrecomputedEmbeddings` reads, without holding all of it.

    Args:
        path: The .npz file.
        images: The N images.
        rows: (N, d) their embeddings.
        without_face: (n, d) the same model's embeddings of pictures that hold no face.
        trained_on: The model's training set, if it is known.
    """
    count = len(images)
    parts = [slice(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK)]

    def names() -> Iterator[np.ndarray]:
        return (images.names(np.arange(part.start, part.stop)) for part in parts)

    def unit(embeddings: np.ndarray) -> np.ndarray:
        embeddings = embeddings.astype(np.float32)
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True).clip(min=1e-12)

    longest_name = max(np.strings.str_len(part).max() for part in names())
    small_arrays = {"checksums": images.contents.checksums, "without_face": without_face}
    if trained_on:
        small_arrays[NPZ_KEY] = np.array(trained_on.as_json())
    with staged(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        write_npz_array(archive, "paths", np.dtype(f"<U{longest_name}"), (count,), names())
        write_npz_array(archive, "embeddings", np.dtype("<f4"), rows.shape, (unit(rows[part]) for part in parts))
        for name, array in small_arrays.items():
            write_npz_array(archive, name, array.dtype, array.shape, [array])


class PrecomputedEmbeddings:
    """An .npz of `paths` (M,) and `embeddings` (M, d). An image matches the path that ends the same way.

    Attributes:
        checksums: (M,) of the images, if `facenoise embed` wrote the file. An image then matches by its bytes.
        without_face: (n, d) embeddings of pictures that hold no face, likewise.

    Raises:
        UserError: If the file lacks either array, or their shapes do not agree.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        require_model_content(path)
        try:
            self._paths = open_npz_array(path, "paths")
            self.embeddings = open_npz_array(path, "embeddings")
            with np.load(path) as stored:
                self.checksums = stored.get("checksums")
                self.without_face = stored.get("without_face")
        except (EOFError, zipfile.BadZipFile):
            raise UserError(f"{path} is no whole .npz archive. Copy it again, or save it with numpy.savez.") from None
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(
                f"{path} must hold the arrays `paths` (text, not objects) and `embeddings` ({error}). Save it again."
            ) from None
        shape = self.embeddings.shape
        require(
            len(shape) == 2 and self._paths.shape == shape[:1],
            f"{path} has paths of shape {self._paths.shape} and embeddings of {shape}: give each a row.",
        )
        require(self.embeddings.dtype.kind in "fiub", f"{path} has embeddings that are not numbers. Save it again.")
        require(
            (self.checksums is None or self.checksums.shape == shape[:1])
            and (self.without_face is None or self.without_face.shape[1:] == shape[1:]),
            f"{path} was changed after `facenoise embed` wrote it. Save only its `paths` and `embeddings`.",
        )

    def paths(self) -> np.ndarray:
        """(M,) text."""
        starts = range(0, max(self._paths.shape[0], 1), _CHUNK)
        return np.concatenate([self._paths[start : start + _CHUNK].astype(str).astype(TEXT) for start in starts])

    def rows_of(self, images: Images, *, by_path: bool = False) -> ChosenRows:
        """Return (N, d) rows for a whole data set, with no Python object for each image.

        Args:
            images: The N images.
            by_path: Ignore the file's checksums.

        Raises:
            UserError: If an image has no embedding, or was replaced after the file was written.
        """
        if self.checksums is not None and not by_path:
            checksums, sizes = images.contents
            positions = positions_in(self.checksums, checksums)
            is_changed = (positions < 0) & (sizes > 0)  # A file that cannot be read gets a row of zeros.
            if not is_changed.any():
                return ChosenRows(self.embeddings, positions)
            example = images.name(int(is_changed.argmax()))
            problem = f"{self.path} was made from other bytes than {is_changed.sum():,} images have, such as {example}."
            # If every file differs, this is a converted copy of the set, and its paths name the same pictures. If only
            # some differ, they may be new pictures under old names. A record's key says nothing about its picture.
            is_converted_copy = is_image_path(example) and not (positions[sizes > 0] >= 0).any()
            require(is_converted_copy, f"{problem} Run `facenoise embed` on this data again.")
            log.warning("%s Images are matched by path.", problem)
        return ChosenRows(self.embeddings, self._positions_by_path(images.names(np.arange(len(images)))))

    def _positions_by_path(self, names: np.ndarray) -> np.ndarray:
        """The stored paths and the names may start from different folders, as long as all differ in the same way."""
        stored = self.paths()
        if np.array_equal(stored, names):
            return np.arange(len(names))
        stored = np.strings.replace(stored, "\\", "/")
        best = np.full(len(names), -1)
        for name_prefix, stored_prefix in _guess_prefixes(str(names[0]), stored):
            renamed = (
                np.strings.replace(stored, stored_prefix, name_prefix, 1) if stored_prefix else name_prefix + stored
            )
            rows = positions_in(renamed, names)
            if rows.min() >= 0:
                return rows
            if (rows >= 0).sum() > (best >= 0).sum():
                best = rows
        raise UserError(
            f"{self.path} has no embedding for {(best < 0).sum():,} of {len(names):,} images, such as "
            f"{names[best.argmin()]}. Its paths look like {stored[0] if len(stored) else 'nothing'}."
        )

    def rows_of_listed(self, paths: list[str], name: str) -> np.ndarray:
        """(len(paths), d) for the images of the pair set `name`, whose paths may lack their suffix.

        Raises:
            UserError: If an image matches no stored path, or several.
        """
        by_whole_path: dict[_Parts, int] = {}
        by_ending: defaultdict[_Parts, list[int]] = defaultdict(list)
        for row, parts in enumerate(map(_parts, self.paths())):
            by_whole_path[parts] = row
            for ending in _endings(parts):
                by_ending[ending].append(row)

        def matches(parts: _Parts) -> list[int]:
            if parts in by_whole_path:
                return [by_whole_path[parts]]
            if parts in by_ending:  # The stored path is the longer: absolute, say.
                return by_ending[parts]
            for ending in _endings(parts):  # The listed path is the longer, as ../Data/Images/… is.
                if ending in by_whole_path:
                    return [by_whole_path[ending]]
            return []

        rows = []
        for path in paths:
            found = matches(_parts(path))
            require(
                len(found) == 1,
                f"{self.path} has {len(found)} embeddings for {path}, and {name} needs exactly one.",
            )
            rows += found
        embeddings = self.embeddings[np.array(rows)].astype(np.float32)
        is_zero = ~embeddings.any(1)
        require(not is_zero.any(), f"{self.path} has only zeros for {paths[is_zero.argmax()]}, and {name} needs it.")
        return embeddings


def _guess_prefixes(name: str, stored: np.ndarray) -> list[tuple[str, str]]:
    """(start of `name`, start of a stored path) wherever the rest of the two is equal. The longest rest is first."""
    guesses = []
    for parts in _endings(tuple(name.split("/"))):
        if not parts[0]:  # The name is absolute.
            continue
        ending = "/".join(parts)
        alike = stored[(stored == ending) | np.strings.endswith(stored, "/" + ending)]
        guesses += [(name.removesuffix(ending), path.removesuffix(ending)) for path in alike[:_GUESSES_PER_ENDING]]
    return guesses[:_GUESSES]


def _parts(path: str) -> _Parts:
    """Without the suffix, which some protocols leave out."""
    if is_image_path(path):
        path = path.rpartition(".")[0]
    return tuple(as_path(path).split("/"))


def _endings(parts: _Parts) -> list[_Parts]:
    """a/b/c, then b/c, then c."""
    return [parts[start:] for start in range(len(parts))]
