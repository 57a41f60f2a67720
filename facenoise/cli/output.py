"""Results as text on standard output."""

import json
from pathlib import Path
from typing import Any


def as_json(result: Any) -> None:
    print(json.dumps(result, indent=1))


def written(destination: Path, counts: dict[str, int]) -> None:
    print(f"Wrote {destination}: {', '.join(f'{count:,} {name}' for name, count in counts.items() if count)}.")
    if counts.get("rejected"):
        print(f"{destination / 'rejects.csv'} lists the rejects, with reasons.")


def verification(results: list[dict[str, Any]]) -> None:
    columns = {"benchmark": "{name}", "pairs": "{pairs}", "accuracy": "{accuracy:.3f} ± {std:.3f}"}
    columns |= {"balanced": "{balanced_accuracy:.2f}", "threshold": "{threshold:.3f}", "AUC": "{auc:.5f}"}
    rows = [[*columns, *(f"TAR@{far}" for far in results[0]["tar_at_far"])]]
    for result in results:
        tars = (f"{tar:.2f}" for tar in result["tar_at_far"].values())
        rows.append([*(cell.format(**result) for cell in columns.values()), *tars])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    for result in results:
        if result["sha256"]:
            print(f"{result['name']}: sha256 {result['sha256']}")


def inspection(result: dict[str, Any]) -> None:
    sizes = result["class_sizes"]
    print(f"{result['images']:,} images of {result['classes']:,} classes")
    print(f"Images a class: {sizes['min']:,} to {sizes['max']:,}, median {sizes['median']:g}")
    print(f"Classes with one image: {result['single_image_classes']:,}")
    print(
        f"Images decoded: {result['decoded']:,}" + " (--all decodes the rest)" * (result["decoded"] < result["images"])
    )
    print("\n".join(f"Fault: {fault}" for fault in result["faults"]) or "No faults found")


def plan(result: dict[str, Any]) -> None:
    from facenoise.recipe.settings import flatten  # Brings in torch.

    for name, value in flatten(result["recipe"]).items():
        print(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    data = result["data"]
    print(
        f"\nData: {data['images']:,} images of {data['classes']:,} classes, and {data['validation_images']:,} held out"
    )
    print(f"Benchmarks: {', '.join(data['benchmarks']) or 'none'}")
    print("Stages, in epochs:", ", ".join(f"{stage['stage']} {stage['epochs']}" for stage in result["stages"]))


def run(metrics: dict[str, Any]) -> None:
    if metrics["verification"]:
        verification(metrics["verification"])
    for title, key in (("Estimated", "estimated_noise"), ("Injected", "injected_noise")):
        if rates := metrics[key]:
            parts = f"{rates['closed_rate']:.1%} closed-set, {rates['open_rate']:.1%} open-set"
            print(f"{title} noise: {rates['noise_rate']:.1%} ({parts})")
            if not rates.get("settled", True):
                print("  That is likely too high: the model cannot yet tell hard faces from wrong labels.")
    print(f"Report: {Path(metrics['folder'], 'report.html')}\nModel:  {Path(metrics['folder'], 'model.onnx')}")
