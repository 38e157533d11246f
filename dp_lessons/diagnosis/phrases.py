"""Phrases for the evidence of a finding."""

from collections.abc import Iterable
from typing import Any

import torch

from dp_lessons.introspect.values import describe
from dp_lessons.render.wording import clip, listing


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


def shapes(values: Iterable[Any]) -> str:
    return listing(describe(value).shape or shown(value) for value in values)
