"""What an actual DataParallel call changes, found with none of `diagnose`'s code."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import dp_lessons

Build = Callable[[], tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]


def differences(build: Build) -> set[str]:
    """Of "raises", "structure", "shapes", "values", "gradients", "zero gradients" and "state".

    Numbers are compared only if two calls on one device, with different seeds, agree.
    """
    with dp_lessons.simulated_gpus(2):
        one, again = _call(build, seed=1), _call(build, seed=2)
        try:
            several = _call(build, seed=1, wrap=True)
        except Exception:
            return {"raises"}
    found = set()
    for name, ours, theirs, repeat in zip(
        ("values", "gradients", "state"), several, one, again, strict=True
    ):
        steady = all(_same(theirs[path], repeat.get(path)) for path in theirs)
        for path, expected in theirs.items():
            actual = ours.get(path)
            if name == "gradients" and expected is None and actual is not None:
                found.add("zero gradients")
            elif name == "values" and type(actual) is not type(expected):
                found.add("structure")
            elif name == "values" and getattr(actual, "shape", 0) != getattr(expected, "shape", 0):
                found.add("shapes")
            elif (steady or not torch.is_tensor(expected)) and not _same(actual, expected):
                found.add(name)
    return found


def _call(build: Build, seed: int, wrap: bool = False) -> tuple[dict[str, Any], ...]:
    torch.manual_seed(0)
    module, args, kwargs = build()
    module, (args, kwargs) = module.cuda(), _moved((args, kwargs))
    torch.manual_seed(seed)
    outputs = dict(_leaves((nn.DataParallel(module) if wrap else module)(*args, **kwargs)))
    tracked = [value for value in outputs.values() if getattr(value, "requires_grad", False)]
    if tracked:
        sum(value.sin().sum() for value in tracked).backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    state = dict(module.state_dict())
    for path, layer in module.named_modules():
        plain = {k: v for k, v in vars(layer).items() if isinstance(v, int | float | list)}
        state |= {f"{path}.{k}": len(v) if isinstance(v, list) else v for k, v in plain.items()}
    return outputs, gradients, state


def _moved(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_moved, value))
    if isinstance(value, dict):
        return {key: _moved(item) for key, item in value.items()}
    return value.cuda() if torch.is_tensor(value) else copy.copy(value)


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}", depth)
    elif not torch.is_tensor(value) and hasattr(value, "__dict__") and depth < 2:
        yield from _leaves(vars(value), path, depth + 1)
    else:
        yield path, value


def _same(actual: Any, expected: Any) -> bool:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return type(actual) is type(expected) and (
            not isinstance(actual, int | float | str) or actual == expected
        )
    if actual.shape != expected.shape:
        return False
    gap = (actual.double() - expected.double()).nan_to_num().norm()
    return bool(gap <= 2e-3 * expected.double().nan_to_num().norm() + 1e-4)
