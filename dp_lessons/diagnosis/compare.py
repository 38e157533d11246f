"""Compare what the replicas returned with what one device returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from dp_lessons.introspect.places import field_slots
from dp_lessons.introspect.values import PLAIN, UNSET, entries, has_numbers, identical, tensors_in
from dp_lessons.render.wording import clip

GRADIENT_TOLERANCE = 0.02  # rounding can flip a ReLU, which moves a gradient far more than a value

How = Literal["same", "axis", "repeated", "sum", "mean", "summary", "padded", "values", "shape"]


@dataclass
class Match:
    """How one output relates to the single-device one, and that one rebuilt from the replicas'."""

    how: How
    rebuilt: torch.Tensor | None = None
    axis: int = 0

    @property
    def distance(self) -> int:
        return {"values": 1, "shape": 2}.get(self.how, 0)


def nodes(value: Any, path: str = "output", depth: int = 0) -> Iterator[tuple[str, Any, bool]]:
    """Each part of a result by path, and whether it is a leaf. This also looks inside objects."""
    inside = entries(value)
    if not inside and not isinstance(value, (*PLAIN, torch.Tensor)) and depth < 2:
        inside = [(slot.label, slot.value) for slot in field_slots(value)]
        depth += 1
    yield path, value, not inside
    for label, item in inside:
        yield from nodes(item, path + label, depth)


def opened(value: Any) -> Iterator[tuple[str, Any]]:
    return ((path, leaf) for path, leaf, is_leaf in nodes(value) if is_leaf)


def structure_gaps(actual: dict[str, Any], expected: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The outermost `nodes` that differ in more than a tensor's shape and numbers, and how."""

    def kind(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"a {str(value.dtype).removeprefix('torch.')} tensor"
        if isinstance(value, bool | int | str | None):
            return f"`{clip(repr(value), 40)}`"
        size = f" of {len(value)}" if isinstance(value, tuple | list | dict) else ""
        return "missing" if value is UNSET else f"a {type(value).__name__}{size}"

    reported: tuple[str, ...] = ()
    for path, value in expected.items():
        ours = kind(actual.get(path, UNSET))
        if ours != kind(value) and not path.startswith(reported):
            reported += (f"{path}.", f"{path}[")
            yield path, f"`{path}` is {ours} where one device gives {kind(value)}"


def dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, relative to the typical size of the expected values."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = dense(actual).to("cpu", wide), dense(expected).to("cpu", wide)
    finite = expected.isfinite()
    if not identical(actual[~finite], expected[~finite]) or not actual[finite].isfinite().all():
        return float("inf")
    actual, expected = actual[finite], expected[finite]
    if not expected.numel():
        return 0.0
    size = expected.abs()
    return float(((actual - expected).abs() / (size + size.mean() + 1e-9)).max())


def close(actual: Any, expected: Any) -> bool:
    """Whether two values are the same but for rounding, on whichever devices."""
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        if not (has_numbers(actual) and has_numbers(expected)):
            return True
        if actual.shape != expected.shape:
            return False
        inexact = expected.is_floating_point() or expected.is_complex()
        tolerance = max(3e-5, 8 * torch.finfo(expected.dtype).eps) if inexact else 0.0
        return identical(actual, expected) or gap(actual, expected) <= tolerance
    if isinstance(actual, np.ndarray | float) and isinstance(expected, np.ndarray | float):
        if np.shape(actual) == np.shape(expected) and np.asarray(expected).dtype.kind == "f":
            return bool(np.allclose(actual, expected, rtol=1e-4, atol=1e-9, equal_nan=True))
        return identical(actual, expected)
    if isinstance(expected, PLAIN) or isinstance(actual, (*PLAIN, torch.Tensor)):
        return identical(actual, expected)
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, set):
        return bool(actual == expected)
    if isinstance(expected, tuple | list | dict):
        ours, theirs = dict(entries(actual)), dict(entries(expected))
        return ours.keys() == theirs.keys() and all(close(ours[k], theirs[k]) for k in ours)
    return True  # two objects of one type, about which nothing more is known


def match_all(
    expected: dict[str, Any], gathered: dict[str, Any], parts: dict[str, list[Any]], rows: list[int]
) -> dict[str, Match]:
    """Explain each tensor among the single-device outputs."""
    matches = {
        path: _match(value, gathered.get(path), parts.get(path, []), rows)
        for path, value in expected.items()
        if isinstance(value, torch.Tensor) and has_numbers(value)
    }
    # One row of statistics from each replica, beside its number of samples, is meant to be joined.
    if any(
        m.how == "sum" and [p.sum() for p in parts[path]] == rows for path, m in matches.items()
    ):
        for path, found in matches.items():
            is_row = expected[path].shape[:1] == (1,) and expected[path].numel() > 1
            if found.how == "values" and is_row and sum(rows) > 1:
                found.how = "summary"
    return matches


def _match(expected: torch.Tensor, gathered: Any, parts: Sequence[Any], rows: list[int]) -> Match:
    """Explain one output by the simplest rule that gives `expected` from the replicas' parts."""
    if isinstance(gathered, torch.Tensor) and close(gathered, expected):
        return Match("same", gathered)
    same_shape = isinstance(gathered, torch.Tensor) and gathered.shape == expected.shape
    if not parts or not all(isinstance(p, torch.Tensor) and has_numbers(p) for p in parts):
        return Match("values" if same_shape else "shape")
    parts = [part.to(expected.device) for part in parts]
    for candidate in _candidates(expected, parts, rows):
        if close(candidate.rebuilt, expected):
            return candidate
        same_shape = True
    if not same_shape and _is_cropped(expected, parts):
        return Match("padded")
    return Match("values" if same_shape else "shape")


def _candidates(
    expected: torch.Tensor, parts: list[torch.Tensor], rows: list[int]
) -> Iterator[Match]:
    shapes = [part.shape for part in parts]
    for axis, size in enumerate(expected.shape):
        others = expected.shape[:axis], expected.shape[axis + 1 :]
        fit = all(len(s) == expected.dim() and (s[:axis], s[axis + 1 :]) == others for s in shapes)
        if fit and sum(part.size(axis) for part in parts) == size:
            yield Match("axis", torch.cat(parts, axis), axis)
    if all(shape == expected.shape for shape in shapes):
        if all(close(part, parts[0]) for part in parts):
            yield Match("repeated", parts[0])
        yield Match("sum", torch.stack(parts).sum(0))
        total: int = sum(rows)
        if expected.is_floating_point() and len(rows) == len(parts) and total:
            weighted = [part * (n / total) for part, n in zip(parts, rows, strict=True)]
            yield Match("mean", torch.stack(weighted).sum(0))


def _is_cropped(expected: torch.Tensor, parts: list[torch.Tensor]) -> bool:
    """Whether each part is its rows of `expected` with some padding at the end left off."""
    if any(part.dim() != expected.dim() for part in parts):
        return False
    longest = [max(part.size(axis) for part in parts) for axis in range(expected.dim())]
    for axis, size in enumerate(expected.shape):
        if any(
            longest[other] != expected.size(other)
            for other in range(expected.dim())
            if other != axis
        ):
            continue
        sizes = [part.size(axis) for part in parts]
        if sum(sizes) == size and all(
            close(part, whole[tuple(map(slice, part.shape))])
            for part, whole in zip(parts, expected.split(sizes, axis), strict=True)
        ):
            return True
    return False


def gradient_gaps(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    """The relative size of each difference beyond rounding. A missing gradient counts as zero."""
    sizes = {path: float(dense(g).norm()) for path, g in expected.items() if g is not None}
    # A gradient that is zero in theory is all rounding, so judge it on the scale of the others.
    floor = 1e-3 * max((size for size in sizes.values() if np.isfinite(size)), default=0.0) + 1e-6
    gaps = {}
    for path in expected:
        pair = list(tensors_in([actual.get(path), expected[path]]))
        if not pair or not np.isfinite(sizes.get(path, 0.0)):
            continue
        first, *second = map(dense, pair)
        difference = torch.dist(first, second[0].to(first.device)) if second else first.norm()
        relative = float(difference) / (sizes.get(path, 0.0) + floor)
        if not relative <= max(GRADIENT_TOLERANCE, 16 * torch.finfo(first.dtype).eps):
            gaps[path] = relative
    return gaps
