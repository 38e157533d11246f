"""Line up the replicas' results part by part, and say which parts gather cannot join."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch

from dp_lessons.introspect.values import entries

Problem = Literal["structure", "not a tensor", "cpu", "shapes", "scalars"]


def is_branch(parts: Sequence[Any]) -> bool:
    """Whether every replica returned a container with the same labels."""
    labels = [{label for label, _ in entries(part)} for part in parts]
    return bool(labels[0]) and all(other == labels[0] for other in labels)


def aligned(parts: Sequence[Any], path: str = "output") -> Iterator[tuple[str, list[Any]]]:
    """Each leaf of the result by path, with every replica's value for it."""
    if not is_branch(parts):
        yield path, list(parts)
        return
    items = [dict(entries(part)) for part in parts]
    for label in items[0]:
        yield from aligned([item[label] for item in items], path + label)


def problem(parts: Sequence[Any], dim: int) -> Problem | None:
    """What stands in the way of joining one leaf, if anything."""
    if len({type(p) for p in parts}) > 1 and not all(isinstance(p, torch.Tensor) for p in parts):
        return "structure"
    if isinstance(parts[0], tuple | list | dict):
        return "structure" if any(parts) else None
    if parts[0] is None:
        return None
    if not isinstance(parts[0], torch.Tensor):
        return "not a tensor"
    if any(part.is_cpu for part in parts):
        return "cpu"
    if all(part.dim() == 0 for part in parts):
        return "scalars"
    if any(not -part.dim() <= dim < part.dim() for part in parts):
        return "shapes"
    others = {tuple(n for a, n in enumerate(p.shape) if a != dim % p.dim()) for p in parts}
    return "shapes" if len(others) > 1 else None
