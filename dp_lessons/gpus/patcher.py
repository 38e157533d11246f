"""Attribute replacements that can be undone exactly."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Replaces attributes of modules and classes, and remembers what was there."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._originals)

    def add(self, owner: Any, **attributes: Any) -> None:
        """Set attributes that some builds of torch lack."""
        for name, value in attributes.items():
            self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)

    def replace(self, owner: Any, **attributes: Any) -> None:
        """Set attributes that must exist, so that a name which torch has moved is noticed."""
        for name in attributes:
            getattr(owner, name)
        self.add(owner, **attributes)

    def on_undo(self, action: Callable[[], None]) -> None:
        self._originals.append((action, "", None))

    def undo(self) -> None:
        """Put everything back. If interrupted, it can be called again and carries on."""
        while self._originals:
            owner, name, original = self._originals[-1]
            if not name:
                owner()
            elif original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
            self._originals.pop()
