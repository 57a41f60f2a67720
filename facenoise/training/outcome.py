"""Says in plain words whether a finished run gave a better model. The console and the report both show this."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from facenoise.evaluation.comparing import difference, usual_far
from facenoise.evaluation.metrics import Verification
from facenoise.evaluation.pair_set import PairSet

_USUAL_FAR = "0.01"
# A model that accepts fewer same-person pairs than this, in percent, at the usual FAR on every benchmark is far from
# usable. Pretrained models accept over 90% on ordinary photos, and about 80% if half of the faces are covered.
_USABLE_TAR = 70
_USE_IT = "Use the new model."


def describe_outcome(
    pair_sets: Sequence[PairSet],
    before: Sequence[Verification],
    after: Sequence[Verification],
    *,
    start: str | None,
    fault: str | None,
) -> dict[str, Any]:
    """Compare the benchmarks' results before and after training.

    Args:
        pair_sets: The benchmarks.
        before: The first backbone's result on each benchmark. It is empty if that backbone cannot be rebuilt.
        after: The finished backbone's results.
        start: The model that the run started from, or None if it started from random weights.
        fault: The run's warning about collapse or about learning nothing, if it has one.

    Returns:
        `verdict` is "faulty", "untested", "tested", "better", "mixed", "worse" or "no better". "tested" means that
        there is no result from before training. `scores` has a sentence for each benchmark, and `summary` and `advice`
        are sentences for the user. `use_it` is whether the new model should be used.
    """
    changes: set[int] = set()
    for pair_set, first, second in zip(pair_sets, before, after, strict=False):
        assert first.cosines is not None and second.cosines is not None
        changes |= difference(pair_set, first.cosines, second.cosines).clear_signs()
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

    best_tar = max((result.tar_at_far[_USUAL_FAR] for result in after), default=100)
    is_weak = best_tar < _USABLE_TAR and verdict != "faulty"
    if is_weak:
        summary = summary.replace("Yes.", "Partly.", 1) + (
            f" It is far from usable: at a threshold that accepts 1% of the different-person pairs, it accepts only "
            f"{best_tar:.0f}% of the same-person pairs. A pretrained model accepts over 90% on ordinary photos."
        )
    advice = _advice(verdict, start, is_weak=is_weak)
    return {
        "verdict": verdict,
        "summary": summary,
        "scores": [_scores(*results) for results in zip_longest(pair_sets, before, after)],
        "advice": advice,
        "use_it": advice == _USE_IT,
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
    if start and verdict == "tested":
        return f"Compare it with {start}, which could not be opened, in `facenoise verify`."
    return _USE_IT


def _scores(pair_set: PairSet, before: Verification | None, after: Verification) -> str:
    far = str(usual_far(pair_set))
    accuracy = f"{after.balanced_accuracy:.2f}%"
    tar = f"{after.tar_at_far[far]:.2f}%"
    if before:
        accuracy = f"{before.balanced_accuracy:.2f}% before training and {accuracy} after"
        tar = f"{before.tar_at_far[far]:.2f}% before and {tar} after"
    return f"On {after.name}, the balanced accuracy is {accuracy}. The TAR at FAR {far} is {tar}."
