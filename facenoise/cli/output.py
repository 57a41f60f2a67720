"""Prints the results of the subcommands on standard output."""

import json
import os
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import filesize

_NARROWEST_DETAIL = 40  # The least number of characters in a line of the doctor's details, on any terminal.
_SINGULARS = {"classes": "class", "identities": "identity", "images": "image", "pairs": "pair"}


def is_silent_rank() -> bool:
    """Return whether this process must print no results. Under torchrun, only rank 0 prints them."""
    return "MASTER_ADDR" in os.environ and os.environ.get("RANK", "0") != "0"


def as_json(result: Any) -> None:
    print(json.dumps(result, indent=1))


def _counted(count: int, plural: str) -> str:
    """Return a count with its noun, such as "1 identity" or "2,000 identities"."""
    return f"{count:,} {_SINGULARS.get(plural, plural) if count == 1 else plural}"


def written(destination: Path, counts: dict[str, int]) -> None:
    """Print where a command wrote its result, and each count that is not 0."""
    parts = [
        _counted(count, name.replace("held_out", "held-out").replace("_", " "))
        for name, count in counts.items()
        if count
    ]
    print(f"Wrote {destination}: {', '.join(parts)}.")
    if counts.get("rejected"):
        print(f"{destination / 'rejects.csv'} gives the reason for each rejected photo.")


def _table(rows: list[list[str]]) -> None:
    """Print `rows` in columns. The first column is aligned left, and the others are aligned right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def speeds(rows: list[dict[str, Any]]) -> None:
    """Print the results of the speed test, without the columns that are empty."""
    columns = {
        "name": ("", "{}"),
        "backbone": ("backbone", "{}"),
        "batch_size": ("batch", "{}"),
        "images_per_second": ("images/s", "{:,.1f}"),
        "baseline_images_per_second": ("plain images/s", "{:,.1f}"),
        "speedup": ("speedup", "{:.2f}×"),
        "peak_memory_mb": ("peak MB", "{:,.0f}"),
        "baseline_peak_memory_mb": ("plain MB", "{:,.0f}"),
        "compile_seconds": ("compile s", "{:.0f}"),
        "time_against_arcface": ("time/ArcFace", "{:.2f}×"),
        "graph": ("CUDA graph", "{}"),
    }
    used = {key: column for key, column in columns.items() if any(row.get(key) for row in rows)}
    cells = [[form.format(row[key]) if key in row else "" for key, (_, form) in used.items()] for row in rows]
    _table([[title for title, _ in used.values()], *cells])
    print(f'This was measured on {rows[0]["device"]} with synthetic data. "Plain" is a plain PyTorch training step.')


def findings(rows: list[dict[str, str]]) -> None:
    """Print each of the doctor's checks with its detail wrapped, and then which checks failed."""
    name_width = max(len(row["name"]) for row in rows)
    for row in rows:
        label = f"{row['status']:8} {row['name']:{name_width}}  "
        width = max(shutil.get_terminal_size((120, 0)).columns, len(label) + _NARROWEST_DETAIL)
        lines = textwrap.wrap(row["detail"], width - len(label), break_long_words=False, break_on_hyphens=False)
        print(label + f"\n{' ' * len(label)}".join(lines))
    failed = [row["name"] for row in rows if row["status"] == "failed"]
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")


def verification(results: list[dict[str, Any]]) -> None:
    """Print each benchmark's accuracy, its TAR at each FAR, and the error rates of any groups."""
    columns = {
        "benchmark": "{name}",
        "pairs": "{pairs}",
        "accuracy": "{accuracy:.3f} ± {std:.3f}",
        "95% interval": "{accuracy_interval[0]:.2f} to {accuracy_interval[1]:.2f}",
        "balanced": "{balanced_accuracy:.2f}",
        "threshold": "{threshold:.3f}",
        "AUC": "{auc:.5f}",
    }
    _table([list(columns), *([cell.format(**result) for cell in columns.values()] for result in results)])
    print()
    _table(
        [
            ["benchmark", "FAR", "TAR", "95% interval", "threshold"],
            *(row for each in results for row in _at_each_far(each)),
        ]
    )
    if any(result["unsupported_fars"] for result in results):
        print("* The benchmark has too few different-person pairs to measure this rate.")
    for result in results:
        if result["groups"]:
            print(f"\n{result['name']} by group, at the threshold {result['threshold']:.3f}:")
            rows = [[group, *map(_error_rate, rates.values())] for group, rates in result["groups"].items()]
            _table([["group", "false rejects, %", "false accepts, %"], *rows])
        if result["sha256"]:
            print(f"{result['name']}: sha256 {result['sha256']}")


def _at_each_far(result: dict[str, Any]) -> Iterator[list[str]]:
    for far, tar in result["tar_at_far"].items():
        mark = "*" if far in result["unsupported_fars"] else ""
        interval = "{:.2f} to {:.2f}".format(*result["tar_interval"][far])
        yield [result["name"], far, f"{tar:.2f}{mark}", interval, f"{result['threshold_at_far'][far]:.3f}"]


def _error_rate(rate: dict[str, Any]) -> str:
    if not rate["pairs"]:
        return "no pairs"
    return "{percent:.2f} ({interval[0]:.2f} to {interval[1]:.2f}) of {pairs:,}".format(**rate)


def inspection(result: dict[str, Any]) -> None:
    """Print a data set's counts and faults."""
    sizes = result["class_sizes"]
    print(_counted(result["images"], "images"), "of", _counted(result["classes"], "classes"))
    print(f"Images per class: {sizes['min']:,} to {sizes['max']:,}, median {sizes['median']:g}")
    print(f"Classes with one image: {result['single_image_classes']:,}")
    hint = " (--all decodes the rest)" if result["decoded"] < result["images"] else ""
    print(f"Images decoded: {result['decoded']:,}{hint}")
    print("\n".join(f"Fault: {fault}" for fault in result["faults"]) or "No faults found")


def cache(result: dict[str, Any]) -> None:
    """Print the size of the cache, in total and for each kind of entry."""
    size = filesize.decimal
    if result["freed"]:
        print(f"Freed {size(result['freed'])}.")
    print(f"{result['folder']} holds {size(result['bytes'])}. FACENOISE_CACHE_LIMIT is {size(result['limit'])}.")
    rows = [
        [kind, f"{row['entries']:,}", f"{row['in_use']:,}", size(row["bytes"])] for kind, row in result["kinds"].items()
    ]
    _table([["", "entries", "in use", "size"], *rows])
    if result["downloads"]:
        print(f"Downloaded models and data take another {size(result['downloads'])}, and are never deleted.")


def audit(summary: dict[str, Any], folder: Path) -> None:
    """Print an audit's findings, whether they can be trusted, and what to do next."""
    print(_counted(summary["images"], "images"), "of", _counted(summary["classes"], "identities"))
    if summary["unlabelled"]:
        print(
            "Images with no label: {unlabelled:,}. Of these, {unlabelled_matched:,} join a listed identity, and "
            "{unlabelled_clustered:,} go to new identities. The rest are junk or in doubt.".format(**summary)
        )
    print(f"Wrong labels: {summary['noise_rate']:.1%}")
    _counts(
        summary,
        closed="  Faces of another person in the set (closed-set)",
        open="  Images of nobody in the set (open-set)",
    )
    if summary["junk"]:
        print(
            "    Junk, with or without a label:",
            ", ".join(f"{reason} {count:,}" for reason, count in summary["junk"].items()),
        )
    _counts(
        summary,
        several_faces="Photos with several faces",
        new_identities="New identities",
        with_second_person="Identities that hold a second person",
        same_as_another="Identities that are the same person as another",
        too_few_to_judge="Identities with too few images to judge",
        duplicates="Near-duplicate images",
        borderline="Borderline images to look at",
        near_misses="Look-alike identities to look at",
    )
    if summary["contested"]:
        print(
            "Contested folders: {contested:,}. Each holds several people who could be its owner, so each of them is "
            "kept as a separate identity. Look at these folders first.".format(**summary)
        )
    if summary["reliable"]:
        print(
            "This audit can be trusted: the model separates these people well. "
            f"It scores {summary['overlap']:.1%} of the right labels like wrong labels."
        )
    else:
        print("These verdicts are unreliable.", summary["unreliable_because"])
    print("Report:", folder / "report.html")
    print("To check or change the verdicts, run: facenoise review", folder)


def _counts(summary: dict[str, Any], **titles: str) -> None:
    """Print a line for each of the `titles`, with the count that `summary` has under the same key."""
    for key, title in titles.items():
        print(f"{title}: {summary[key]:,}")


def overlap(summary: dict[str, Any], folder: Path) -> None:
    """Print how many people and pictures two sets share."""
    for side in ("a", "b"):
        shared = len({row[side] for row in summary["people"]})
        identities = _counted(summary[side]["classes"], "identities")
        print(f"{summary[side]['path']}: {shared:,} of {identities} {'is' if shared == 1 else 'are'} in the other set")
    near_misses = len(summary["near_misses"])
    print(f"Uncertain matches to look at: {near_misses:,} (`pack` leaves them out, and never merges them)")
    _counts(summary, strays="Mislabelled images of the other set's people", duplicates="Pictures in both sets")
    if not summary["reliable"]:
        print("These matches are unreliable.", summary["unreliable_because"])
    print("Report:", folder / "report.html")


def plan(result: dict[str, Any]) -> None:
    """Print the result of a dry run: every setting, the data and the stages."""
    from facenoise.recipe.settings import flatten  # This loads PyTorch, which would slow down --help.

    for name, value in flatten(result["recipe"]).items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    data = result["data"]
    sizes = f"{_counted(data['images'], 'images')} of {_counted(data['classes'], 'classes')}"
    print(f"\nData: {sizes}, and {data['validation_images']:,} held out for validation")
    print(f"Benchmarks: {', '.join(data['benchmarks']) or 'none'}")
    print("Stages, in epochs:", ", ".join(f"{stage['stage']} {stage['epochs']}" for stage in result["stages"]))


def run(metrics: dict[str, Any]) -> None:
    """Print a finished run's accuracy, its noise rates, whether it worked, and the paths of its outputs."""
    if metrics["verification"]:
        verification(metrics["verification"])
    else:
        for name, accuracy in metrics["accuracy"].items():
            print(f"Test accuracy on {name}: {accuracy:.2f}%")
    for title, key in (("Estimated", "estimated_noise"), ("Injected", "injected_noise")):
        if rates := metrics[key]:
            parts = f"{rates['closed_rate']:.1%} closed-set, {rates['open_rate']:.1%} open-set"
            print(f"{title} noise: {rates['noise_rate']:.1%} ({parts})")
            if "unreliable_because" in rates:  # Only the audit's figures have this key.
                print(
                    "  A mislabelled face that the model cannot identify counts as open-set, which inflates that share."
                )
            if not rates.get("settled", True):
                weak = "The model cannot yet tell hard faces from wrong labels."
                print("  This estimate is unreliable.", rates.get("unreliable_because") or weak)
    if outcome := metrics["outcome"]:
        print("", *outcome["scores"], f"Did it work? {outcome['summary']}", outcome["advice"], "", sep="\n")
    for title, name in (("Report:", "report.html"), ("Audit: ", "audit/report.html"), ("Model: ", "model.onnx")):
        if (path := Path(metrics["folder"], name)).exists():
            print(title, path)
