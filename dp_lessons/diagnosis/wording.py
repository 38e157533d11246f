"""Phrases for the evidence of a finding."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from dp_lessons.tracing.records import Site
from dp_lessons.tracing.sites import is_users, site
from dp_lessons.tracing.values import clip, describe


def quote(error: BaseException) -> str:
    """An exception on one line."""
    message = clip(str(error).strip().partition("\n")[0].rstrip(".!"), 220).replace("`", "'")
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], torch.Tensor):
        message = ""
    return f'{type(error).__name__} ("{message}")' if message else type(error).__name__


def shown(value: Any) -> str:
    """A short tensor's numbers; a longer one's shape; anything else by value or type."""
    about = describe(value)
    if about.shape and len(about.shape) > 1 and max(about.shape) != value.numel():
        return f"a {about.shape} tensor {about.text}"
    return f"a {about.text}" if isinstance(value, list | tuple | dict | set) else about.text


def listing(items: Iterable[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def shapes(values: Iterable[Any]) -> str:
    return listing(describe(value).shape or shown(value) for value in values)


def definition(function: Any) -> Site | None:
    """Where the user defined a function or method."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    return site(code.co_filename, code.co_firstlineno)
