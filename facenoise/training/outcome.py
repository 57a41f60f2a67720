"""Says in plain words whether a finished run gave a better model. The console and the report both show this."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Result = dict[str, Any]  # A result is a `Verification.as_dict()`.
_FARS = ("0.001", "0.01", "0.1")  # A benchmark is judged at the first of these rates that it can measure well.
_USUAL_FAR = "0.01"
# A model that accepts fewer same-person pairs than this, in percent, at the usual FAR on every benchmark is far from
# usable. Pretrained models accept over 90% on ordinary photos, and about 80% if half of the faces are covered.
_USABLE_TAR = 70


def describe_outcome(
    before: Sequence[Result], after: Sequence[Result], *, start: str | None, fault: str | None
) -> dict[str, Any]:
    """Compare the benchmarks' results before and after training.

    Args:
        before: The first backbone's result on each benchmark. It is empty if that backbone cannot be rebuilt.
        after: The finished backbone's results.
        start: The model that the run started from, or None if it started from random weights.
        fault: The run's warning about collapse or about learning nothing, if it has one.

    Returns:
        `verdict` is "faulty", "untested", "tested", "better", "mixed", "worse" or "no better". "tested" means that
        there is no result from before training. `scores` has a sentence for each benchmark, and `summary` and `advice`
        are sentences for the user. `use_it` is whether the new model should be used.
    """
    earlier = {result["name"]: result for result in before}
    changes = {change for result in after if before for change in _clear_changes(earlier[result["name"]], result)}
    if fault:
        verdict, summary = "faulty", f"No. {fault}"
    elif not after:
        verdict, summary = "untested", "Training showed no fault, but only a benchmark can tell."
    elif not before:
        verdict, summary = "tested", "Training finished, and showed no fault."
    elif changes == {1}:
        verdict, summary = "better", "Yes. The model tells people apart better than it did before training."
    elif changes == {-1}:
        verdict, summary = "worse", "No. The model got worse."
    elif changes:
        verdict, summary = "mixed", "Partly. Some scores rose, and others fell."
    else:
        verdict, summary = "no better", "No. The model is not clearly better than it was before training."

    best_tar = max((result["tar_at_far"][_USUAL_FAR] for result in after), default=100)
    is_weak = best_tar < _USABLE_TAR and verdict != "faulty"
    if is_weak:
        summary = summary.replace("Yes.", "Partly.", 1) + (
            f" It is far from usable: at a threshold that accepts 1% of the different-person pairs, it accepts only "
            f"{best_tar:.0f}% of the same-person pairs. A pretrained model accepts over 90% on ordinary photos."
        )
    return {
        "verdict": verdict,
        "summary": summary,
        "scores": [_scores(earlier.get(result["name"]), result) for result in after],
        "advice": _advice(verdict, start, is_weak=is_weak),
        "use_it": verdict in ("better", "tested") and not is_weak,
    }


def _advice(verdict: str, start: str | None, *, is_weak: bool) -> str:
    if start and verdict in ("worse", "no better", "faulty"):
        return f"Keep the starting model, {start}. Try more people, a stronger model.teacher, or a lower schedule.lr."
    if verdict == "faulty":
        return "Do not use this model."
    if is_weak or verdict in ("worse", "no better"):
        which = "a stronger" if start else "a pretrained"
        return f"Fine-tune {which} model instead, with `facenoise train finetune --set model.init=MODEL`."
    if verdict == "mixed":
        return "Use the new model only for photos like those of the benchmarks on which it gained."
    if verdict == "untested":
        return "Test the model before you use it: add --eval PATH, or pack the data with --hold-out."
    return "Use the new model."


def _far_of(result: Result) -> str:
    return next((far for far in _FARS if far not in result["unsupported_fars"]), _FARS[-1])


def _clear_changes(before: Result, after: Result) -> set[int]:
    """Return the signs of the changes in accuracy and TAR that exceed half the width of their 95% intervals."""
    far = _far_of(after)
    gains = [after["accuracy"] - before["accuracy"], after["tar_at_far"][far] - before["tar_at_far"][far]]
    margins = [
        max(np.ptp(result["accuracy_interval"]) for result in (before, after)) / 2,
        max(np.ptp(result["tar_interval"][far]) for result in (before, after)) / 2,
    ]
    return {int(np.sign(gain)) for gain, margin in zip(gains, margins, strict=True) if abs(gain) > margin}


def _scores(before: Result | None, after: Result) -> str:
    far = _far_of(after)

    def figures(result: Result) -> str:
        return f"balanced accuracy {result['balanced_accuracy']:.2f}%, TAR {result['tar_at_far'][far]:.2f}%"

    start = f"{figures(before)} before training; " if before else ""
    return f"{after['name']}, at FAR {far}: {start}{figures(after)} after training."
