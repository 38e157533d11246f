"""Describe values, and take arguments and results apart the way scatter and gather do."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dp_lessons.render.wording import clip

PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.device, torch.dtype, np.generic)


@dataclass(frozen=True)
class Value:
    """A description of a value. Only tensors have a shape and a device."""

    text: str
    shape: tuple[int, ...] | None = None
    device: str | None = None

    @property
    def brief(self) -> str:
        """The shape of a tensor; the value of a scalar or of anything else."""
        return str(self.shape) if self.shape else self.text


class Unset:
    """Stands for an attribute or entry that does not exist."""


UNSET = Unset()


def has_numbers(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense and its elements can be read."""
    return not (
        nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.layout != torch.strided
    )


def describe(value: Any) -> Value:
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value) or value.is_nested:
            return Value("tensor of no fixed shape", None, str(value.device))
        return Value(_numbers(value), tuple(value.shape), str(value.device))
    if isinstance(value, float):
        return Value(f"{value:.6g}")
    if isinstance(value, (*PLAIN, torch.Size)):
        return Value(clip(repr(value), 40))
    if value is UNSET:
        return Value("unset")
    if inspect.ismethod(value):
        return Value("bound method")
    if isinstance(value, list | tuple | dict | set):
        return Value(f"{type(value).__name__} of {len(value)}")
    return Value("partial" if isinstance(value, partial) else type(value).__name__)


def _numbers(tensor: torch.Tensor) -> str:
    if not has_numbers(tensor):
        return "tensor"
    corner = tensor.detach()[(slice(3),) * tensor.dim()].flatten()[:3].tolist()
    if tensor.dim() == 0:
        return f"{corner[0]:.6g}"
    shown = [f"{n:.3g}" if isinstance(n, float | complex) else str(n) for n in corner]
    if tensor.numel() > len(shown):
        shown.append("…")
    return f"[{', '.join(shown)}]"


def entries(value: Any) -> list[tuple[str, Any]]:
    """The labelled items of a tuple, list or dict: all that scatter and gather look into."""
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    if isinstance(value, tuple | list):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    return []


def with_items(container: Any, items: list[Any]) -> Any:
    """A container like the given one, with other items."""
    if isinstance(container, dict):
        copy = container.copy()
        for key, item in zip(container, items, strict=True):
            copy[key] = item
        return copy
    if hasattr(container, "_fields"):
        return container._make(items)
    return type(container)(items)


def map_entries(change: Callable[[str, Any], Any], value: Any) -> Any:
    """`value` with `change(label, item)` for each item; the same object if that changes none."""
    old = entries(value)
    new = [change(label, item) for label, item in old]
    changed = any(after is not before for after, (_, before) in zip(new, old, strict=True))
    return with_items(value, new) if changed else value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if next(tensors_in(value), None) is None:
        return value
    return with_items(value, [map_tensors(change, item) for _, item in entries(value)])


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor by its path, and each largest part in which scatter finds no tensor."""
    if isinstance(value, torch.Tensor) or next(tensors_in(value), None) is None:
        yield path, value
    else:
        for label, item in entries(value):
            yield from leaves(item, path + label)


def positional_names(module: nn.Module, number: int) -> list[str]:
    """What forward calls its first `number` positional arguments."""
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # compiled code has no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return (names + [f"{rest}[{index}]" for index in range(number)])[:number]


def named_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(positional_names(module, len(args)), args, strict=True)) | kwargs


def argument_leaves(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    named = named_arguments(module, args, kwargs)
    return {path: leaf for name, value in named.items() for path, leaf in leaves(value, name)}


def length(value: Any, dim: int) -> int | None:
    """The size of a tensor along `dim`, if it is a tensor with such an axis."""
    if (
        isinstance(value, torch.Tensor)
        and not value.is_nested
        and -value.dim() <= dim < value.dim()
    ):
        return value.size(dim)
    return None


def identical(first: Any, second: Any) -> bool:
    """Whether two values are exactly equal, on whichever devices; NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if not (has_numbers(first) and has_numbers(second)):
            return has_numbers(first) == has_numbers(second)
        if first.shape != second.shape or first.dtype != second.dtype:
            return False
        first, second = first.detach(), second.detach().to(first.device)
        return torch.equal(first, second) or bool(
            ((first == second) | (first.isnan() & second.isnan())).all()
        )
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, PLAIN) and type(first) is type(second):
        return bool(first == second or (first != first and second != second))
    return False
