"""Writes a file of embeddings, and looks up the images of a data set or a pair set in such a file."""

import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from facenoise.data.dataset import Dataset, positions_in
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
_CHUNK = 1 << 14  # The number of rows that are held in memory at once.


def is_precomputed(model: Path) -> bool:
    """Return whether `model` names a file of embeddings."""
    return model.suffix.lower() == ".npz"


def write_embeddings(
    path: Path, data: Dataset, batches: Iterable[np.ndarray], without_face: np.ndarray, trained_on: TrainedOn | None
) -> None:
    """Write an .npz file that `PrecomputedEmbeddings` can read, holding only a part of each large array at a time.

    Args:
        path: The new file.
        data: The N images and their labels.
        batches: The (N, d) unit embeddings, as consecutive batches of rows.
        without_face: (n, d) the same model's embeddings of pictures that show no face.
        trained_on: The model's training set, if it is known.
    """
    images = data.images
    parts = np.split(np.arange(len(data)), range(_CHUNK, len(data), _CHUNK))
    text_columns: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "paths": images.names,
        "files": lambda ids: np.array(images.source_names(ids), TEXT),
        "labels": lambda ids: data.classes[data.labels[ids]],
    }
    with staged(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        write_npz_array(archive, "embeddings", np.dtype("<f4"), (len(data), without_face.shape[1]), batches)
        for name, column in text_columns.items():
            # Text of a fixed width can be loaded without pickle.
            longest = max(np.strings.str_len(column(ids)).max(initial=1) for ids in parts)
            write_npz_array(archive, name, np.dtype(f"<U{longest}"), (len(data),), map(column, parts))
        small_arrays = {"checksums": images.contents.checksums, "without_face": without_face}
        if trained_on:
            small_arrays[NPZ_KEY] = np.array(trained_on.as_json())
        for name, array in small_arrays.items():
            write_npz_array(archive, name, array.dtype, array.shape, [array])


class PrecomputedEmbeddings:
    """An .npz file with (M,) `paths` and (M, d) `embeddings`. An image matches the path that has the same ending.

    Attributes:
        checksums: (M,) the checksum of each image, if `facenoise embed` wrote the file. Images then match by content.
        without_face: (n, d) embeddings of pictures that show no face, if `facenoise embed` wrote the file.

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
            raise UserError(
                f"{path} is not a complete .npz archive. Copy it again, or save it with numpy.savez."
            ) from None
        except (KeyError, ValueError, TypeError) as error:
            raise UserError(
                f"{path} must hold the arrays `paths` (text, not objects) and `embeddings` ({error}). Save it again."
            ) from None
        shape = self.embeddings.shape
        require(
            len(shape) == 2 and self._paths.shape == shape[:1],
            f"{path} has paths of shape {self._paths.shape} and embeddings of {shape}. Save one row for each path.",
        )
        require(self.embeddings.dtype.kind in "fiub", f"{path} has embeddings that are not numbers. Save it again.")
        require(
            (self.checksums is None or self.checksums.shape == shape[:1])
            and (self.without_face is None or self.without_face.shape[1:] == shape[1:]),
            f"{path} was changed after `facenoise embed` wrote it. Save only its `paths` and `embeddings`.",
        )

    def paths(self) -> np.ndarray:
        """Return the (M,) stored paths."""
        starts = range(0, max(self._paths.shape[0], 1), _CHUNK)
        return np.concatenate([self._paths[start : start + _CHUNK].astype(str).astype(TEXT) for start in starts])

    def rows_of(self, images: Images) -> ChosenRows:
        """Return the (N, d) rows of the N `images`, with no Python object for each image.

        Raises:
            UserError: If an image has no embedding, or was replaced after the file was written.
        """
        if self.checksums is not None:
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
        return self.rows_by_path(images)

    def rows_by_path(self, images: Images) -> ChosenRows:
        """Return the (N, d) rows of the N `images`, by their names alone. No image is read.

        The stored paths may have another prefix, if it is the same for all.
        """
        names = images.names(np.arange(len(images)))
        stored = self.paths()
        if np.array_equal(stored, names):
            return ChosenRows(self.embeddings, np.arange(len(names)))
        stored = np.strings.replace(stored, "\\", "/")
        best = np.full(len(names), -1)
        for name_prefix, stored_prefix in _guess_prefixes(str(names[0]), stored):
            renamed = (
                np.strings.replace(stored, stored_prefix, name_prefix, 1) if stored_prefix else name_prefix + stored
            )
            rows = positions_in(renamed, names)
            if rows.min() >= 0:
                return ChosenRows(self.embeddings, rows)
            if (rows >= 0).sum() > (best >= 0).sum():
                best = rows
        raise UserError(
            f"{self.path} has no embedding for {(best < 0).sum():,} of {len(names):,} images, such as "
            f"{names[best.argmin()]}. Its paths look like {stored[0] if len(stored) else 'nothing'}."
        )

    def rows_of_listed(self, paths: list[str], name: str) -> np.ndarray:
        """Return the (len(paths), d) rows of the images in the pair set `name`. The `paths` may lack their suffix.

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
            if parts in by_ending:  # The stored path is longer, for example because it is absolute.
                return by_ending[parts]
            for ending in _endings(parts):  # The listed path is longer, like CFP's ../Data/Images/….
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
    """Return (prefix of `name`, prefix of a stored path) for the paths that end like `name`, longest ending first."""
    guesses = []
    for parts in _endings(tuple(name.split("/"))):
        if not parts[0]:  # The name is absolute.
            continue
        ending = "/".join(parts)
        alike = stored[(stored == ending) | np.strings.endswith(stored, "/" + ending)]
        guesses += [(name.removesuffix(ending), path.removesuffix(ending)) for path in alike[:_GUESSES_PER_ENDING]]
    return guesses[:_GUESSES]


def _parts(path: str) -> _Parts:
    """Split `path` at its slashes, and drop its suffix, which some protocols leave out."""
    if is_image_path(path):
        path = path.rpartition(".")[0]
    return tuple(as_path(path).split("/"))


def _endings(parts: _Parts) -> list[_Parts]:
    """Return every ending of a path, longest first: a/b/c, then b/c, then c."""
    return [parts[start:] for start in range(len(parts))]
