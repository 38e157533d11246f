"""Notices when student code has replaced a part of the grader or of the checks."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch

from dp_lessons.exercises import Exercise
from dp_lessons.lessons import all_lessons

_PACKAGES = ("autograder", "dp_lessons.exercises", "dp_lessons.lessons")
_COMPARISONS = ("allclose", "isclose", "equal")


class Integrity:
    """Make one before any student code runs."""

    def __init__(self) -> None:
        self._watched = [each for name, each in sys.modules.items() if name.startswith(_PACKAGES)]
        self._exercises = [item for lesson in all_lessons() for item in lesson.exercises]
        self._original = dict(self._parts())

    def replaced(self) -> list[str]:
        """The names of the parts that have been replaced, added or removed since."""
        original, current = self._original, dict(self._parts())
        names = original.keys() | current.keys()
        return sorted(name for name in names if original.get(name) is not current.get(name))

    def _parts(self) -> Iterator[tuple[str, object]]:
        for name in _COMPARISONS:
            yield f"torch.{name}", getattr(torch, name, None)
        for module in self._watched:
            yield from _members(module.__name__, module)
        for item in self._exercises:
            yield from _declaration(item)


def _members(owner_name: str, owner: ModuleType | type) -> Iterator[tuple[str, object]]:
    for name, value in list(vars(owner).items()):
        full_name = f"{owner_name}.{name}"
        is_constant = name.isupper()
        if callable(value) or is_constant or isinstance(value, property):
            yield full_name, value
        if isinstance(value, FunctionType):
            yield f"{full_name}'s code", value.__code__
        elif isinstance(value, dict) and is_constant:
            for key, entry in value.items():
                yield f"{full_name}[{key!r}]", entry
        elif isinstance(value, type) and value.__module__ == owner_name:
            yield from _members(full_name, value)
        elif isinstance(value, ModuleType) and not value.__name__.startswith(f"{owner_name}."):
            yield full_name, value  # a package gains its own submodules as they are imported


def _declaration(item: Exercise) -> Iterator[tuple[str, object]]:
    yield f"the class of {item.id}", type(item)
    for name, value in vars(item).items():
        if not name.startswith("_"):
            yield f"the {name} of {item.id}", value
    for part in (*item.parts, *item.pieces):
        yield f"the part {part.name!r} of {item.id}", part.test
