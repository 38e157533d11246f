"""Notices student code that replaces part of the checks, and puts the part back.

This stops the obvious (`torch.allclose = lambda *args: True`). It is no security boundary.
"""

import sys
from functools import cache

import torch

from dp_lessons.lessons import all_lessons

_OUR_MODULES = ("autograder.", "dp_lessons.exercises", "dp_lessons.lessons")
_COMPARISONS = ("allclose", "isclose", "equal")


class Seal:
    """The functions and classes that the checks rely on, as they were when it was made."""

    def __init__(self) -> None:
        self._parts: list[tuple[object, str, object]] = []
        for lesson in all_lessons():
            for exercise in lesson.exercises:
                self._add(exercise)
        for name, module in list(sys.modules.items()):
            if name.startswith(_OUR_MODULES):
                self._add(module)
                for value in vars(module).values():
                    if isinstance(value, type) and value.__module__ == name:
                        self._add(value)
        self._add(torch.nn.DataParallel)
        self._add(torch.testing)
        self._parts += [(torch, name, getattr(torch, name)) for name in _COMPARISONS]
        self._parts.append((torch.nn, "DataParallel", torch.nn.DataParallel))

    def _add(self, owner: object) -> None:
        self._parts += [(owner, name, part) for name, part in vars(owner).items() if callable(part)]

    def restore(self) -> list[str]:
        """Put back what has been replaced, and return the names."""
        replaced = []
        for owner, name, part in self._parts:
            if vars(owner).get(name) is not part:
                setattr(owner, name, part)
                replaced.append(f"{getattr(owner, '__name__', 'ex')}.{name}")
        return replaced


@cache
def original_checks() -> Seal:
    return Seal()
