"""`facenoise pack` writes a data set as RecordIO, class folders or a list, or a benchmark as a .bin file."""

from pathlib import Path
from typing import Any

from facenoise.data.formats.opening import open_crops, open_photos
from facenoise.data.formats.writing import CROP_LAYOUTS, LAYOUTS, write_set
from facenoise.errors import require
from facenoise.evaluation.benchmark_files import open_for_bin
from facenoise.evaluation.bins import write_bin
from facenoise.evaluation.holding_out import MOST_PEOPLE, write_with_hold_out
from facenoise.files import StrPath, require_new
from facenoise.progress import log

_LIST_SUFFIXES = (".csv", ".txt", ".lst", ".tsv")


def pack(
    source: StrPath,
    destination: StrPath,
    *,
    audit: StrPath | None = None,
    drop_duplicates: bool = False,
    force: bool = False,
    layout: str = "records",
    overlap: StrPath | None = None,
    merge: StrPath | None = None,
    bom: bool = False,
    hold_out: int = 0,
) -> dict[str, Any]:
    """Write a copy of a data set, cleaned or merged if asked. If `destination` ends in .bin, write a benchmark.

    Images are copied without being encoded again. Bad images are left out, and skipped.txt lists them.

    Args:
        source: A data set of aligned 112×112 crops, a data set of raw photos that `audit` or `overlap` has processed,
            or a benchmark's pair list or folder.
        destination: A new folder or file, which appears only when it is complete.
        audit: The folder that `audit` wrote for this data set, edited or not. Images are dropped, relabelled and
            merged as its tables say, and changes.csv lists each change.
        drop_duplicates: Whether to also drop the near-duplicates that the audit lists, and near-duplicates between
            merged sets.
        force: Whether to apply an audit or an overlap that is marked as unreliable.
        layout: "records" for RecordIO crops, "crops" for class folders of crops, "folders" for class folders with
            copies of the source's images, or "list" for a CSV file of their paths.
        overlap: The folder that `overlap` wrote for this set and another set, edited or not. The people and pictures
            that the sets share are left out.
        merge: The other set of `overlap`. The two sets are then joined with one label for each person, and nobody is
            left out.
        bom: Whether to start the CSV files with a byte-order mark, which Excel needs to read accented letters.
        hold_out: The number of people to leave out of the records. They become the benchmark held_out.bin beside the
            records, where `train` finds it.

    Returns:
        For a data set, the numbers of `images`, `classes` and `skipped` images, and with an audit or an overlap also
        of images `dropped`, `relabelled` and `merged`. With `hold_out`, also of `held_out_people` and
        `held_out_pairs`. For a benchmark, the number of `pairs`.

    Raises:
        UserError: If `destination` exists, `source` cannot be opened or is not aligned, or the options conflict. It is
            also raised if the audit or overlap is unreliable, belongs to other data, has a bad edit, or used a source
            of landmarks that has since changed.
    """
    source = Path(source)
    destination = Path(destination)
    require(destination.suffix != ".rec", f"Give a folder, not {destination}: pack writes train.rec inside it.")
    require_new(destination)
    require(layout in LAYOUTS, f"--layout is one of {', '.join(LAYOUTS)}, not '{layout}'.")
    require(overlap or not merge, "--merge needs --overlap: the folder that `facenoise overlap` wrote for both sets.")
    require(audit or merge or not drop_duplicates, "--drop-duplicates needs --audit or --merge.")
    require(audit or overlap or not force, "--force needs --audit or --overlap: it applies an unreliable result.")
    require(
        0 <= hold_out <= MOST_PEOPLE and hold_out != 1, f"--hold-out is a number of people, from 2 to {MOST_PEOPLE}."
    )
    is_records = layout == "records" and destination.suffix != ".bin"
    require(is_records or not hold_out, "--hold-out writes a benchmark beside records, so it needs that layout.")
    if destination.suffix == ".bin":
        require(not audit, "--audit cleans a data set, not a benchmark. Give a folder as the destination.")
        require(not overlap and layout == "records", "--overlap and --layout are for a data set, not a .bin file.")
        pair_set = open_for_bin(source, destination)
        pair_set.check_images()
        write_bin(pair_set, destination)
        return {"pairs": len(pair_set.same)}
    if layout != "list" and destination.suffix.lower() in _LIST_SUFFIXES:
        log.warning("%s will be a folder. For a list, give --layout list.", destination)

    if not (audit or overlap):
        data = open_crops(source) if layout in CROP_LAYOUTS else open_photos(source)
        if hold_out:
            return write_with_hold_out(data, destination, hold_out, bom=bom)
        return write_set(data, destination, layout, bom=bom)
    from facenoise.cleaning.packing import Orders, pack_changed  # This loads PyTorch, which a plain copy does not need.

    audit_folder, overlap_folder, other_set = (Path(path) if path else None for path in (audit, overlap, merge))
    orders = Orders(
        audit_folder,
        overlap_folder,
        other_set,
        drop_duplicates=drop_duplicates,
        force=force,
        bom=bom,
        hold_out=hold_out,
    )
    return pack_changed(source, destination, layout, orders)
