"""The last word: one DataParallel call with no repair or probe, against one device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dp_lessons.diagnosis.compare import close, gradient_gaps, structure_gaps
from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import quote, shown
from ..experiments.repairs import Repairs
from ..experiments.running import untouched
from ..experiments.runs import Run
from ..experiments.series import Experiments

# These account only for a difference at their own path. Other faults may change anything.
_LOCAL = (
    *("lost-write", "partial-update", "created-in-forward", "shared-write", "unused-parameter"),
    *("scalar-output", "repeated-output", "ungatherable-output", "cpu-output", "ragged-output"),
    *("output-batch-axis", "module-not-on-first-device"),
)
_OF_NUMBERS = ("batch-statistics", "random-output")  # notes that account for any numbers


@dataclass(frozen=True)
class _Difference:
    path: str
    text: str
    in_numbers: bool = False


def unaccounted(experiments: Experiments, gpus: int, found: list[Finding]) -> Iterator[Finding]:
    """The first difference, if any, that none of the findings accounts for."""
    if any(each.severity != "note" and each.kind not in _LOCAL for each in found):
        return
    paths = [each.path for each in found if each.kind != "gradient-between-outputs"]
    paths = [path for path in (*paths, *experiments.harmless) if path]
    loose = any(each.kind in _OF_NUMBERS for each in found)
    crash_expected = any(each.severity == "error" for each in found)

    def left(double: bool) -> list[_Difference] | None:
        shapes = experiments.reference(Repairs()).shapes
        several = untouched(experiments.subject, gpus, double, {} if loose else shapes)
        if several.error:
            raised = _Difference("", f"it raises {quote(several.error)}")
            return [] if crash_expected else [raised]
        one = untouched(experiments.subject, 0, double, {} if loose else _shared(several, shapes))
        if one.error:
            return None
        is_stock = type(experiments.subject.wrapper).gather is nn.DataParallel.gather
        steady = one.shapes
        if one.random and several.shapes != steady:  # shapes too may be drawn at random
            steady = _shared(untouched(experiments.subject, 0, double, {}, seed=1), steady)
        differences = [
            *(_outputs(several, one, steady) if is_stock else ()),
            *_state(several, one),
        ]
        if not any(each.in_numbers for each in differences):  # else gradients differ too
            differences += _gradients(several, one)
        return [
            difference
            for difference in differences
            if not (difference.in_numbers and (loose or one.random))
            and not any(_within(difference.path, p) or _within(p, difference.path) for p in paths)
        ]

    differences = left(double=False)
    if differences and all(difference.in_numbers for difference in differences):
        wide = left(double=True)  # to see whether it is rounding
        differences = differences if wide is None else wide
    if differences is None:
        differences = [_Difference("", "it cannot be compared, since one device raises")]
    for first in differences[:1]:
        yield finding("unexplained", first.path, f"In a plain call on {gpus} GPUs, {first.text}.")


def _within(path: str, outer: str) -> bool:
    return bool(outer) and (path + ".").startswith((f"{outer}.", f"{outer}["))


def _shared(run: Run, shapes: dict[str, torch.Size]) -> dict[str, torch.Size]:
    return dict(run.shapes.items() & shapes.items())


def _outputs(several: Run, one: Run, shapes: dict[str, torch.Size]) -> Iterator[_Difference]:
    yield from (_Difference(*gap) for gap in structure_gaps(several.nodes, one.nodes))
    for path, shape in shapes.items():
        actual, expected = several.outputs.get(path), one.outputs[path]
        if not isinstance(actual, torch.Tensor):
            continue
        if actual.shape != shape:
            sizes = f"shape {tuple(actual.shape)} where one device gives {tuple(shape)}"
            yield _Difference(path, f"`{path}` has {sizes}")
        elif not close(actual, expected):
            yield _Difference(path, _contrast(f"`{path}`", actual, expected), in_numbers=True)


def _state(several: Run, one: Run) -> Iterator[_Difference]:
    for path, change in (several.changes | one.changes).items():
        actual, expected = (
            run.changes[path].after if path in run.changes else change.before
            for run in (several, one)
        )
        if not close(actual, expected):
            in_numbers = path in several.changes and path in one.changes
            yield _Difference(path, _contrast(f"`{path}`", actual, expected), in_numbers)


def _gradients(several: Run, one: Run) -> Iterator[_Difference]:
    if several.backward_error and not one.backward_error:
        yield _Difference("backward", f"backward raises {quote(several.backward_error)}")
    elif several.gradients and one.gradients:
        for path, size in gradient_gaps(several.gradients, one.gradients).items():
            text = f"the gradient of `{path}` differs from one device's by {size:.0%}"
            yield _Difference(f"{path}.grad", text, in_numbers=True)


def _contrast(subject: str, actual: Any, expected: Any) -> str:
    return f"{subject} is {shown(actual)} where one device gives {shown(expected)}"
