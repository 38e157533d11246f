"""What a call changed, on the original module and on each replica."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from dp_lessons.introspect.places import Place, layers, own_slots, walk
from dp_lessons.introspect.values import UNSET, has_numbers, identical, tensors_in


@dataclass(eq=False)
class Change:
    """A value before and after a call. `place` is where it is now, or was if it has gone."""

    place: Place
    before: Any
    after: Any
    in_place: bool


@dataclass
class ReplicaWrite:
    """What each replica left under one of its own attributes; UNSET where it left it alone."""

    how: Literal["assigned", "in place"]
    values: list[Any]


def frozen(value: Any) -> Any:
    """A value that later changes in place do not reach."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if has_numbers(value) else value
    return value.copy() if type(value) in (np.ndarray, list, dict, set, deque) else value


class Snapshot:
    """The state that a module, or any other object, can reach: to compare with later."""

    def __init__(self, root: Any) -> None:
        self._root, self.places = root, walk(root)
        values = {id(place.value): place.value for place in self.places}
        self._copies = {key: frozen(value) for key, value in values.items()}
        self.by_path = _by_path(self.places)

    def before(self, path: str) -> Any:
        place = self.by_path.get(path)
        return UNSET if place is None else self._copies[id(place.value)]

    def changes(self) -> dict[str, Change]:
        """What differs now. Of a value that is new or was replaced, the parts are not listed."""
        now = _by_path(walk(self._root))
        found: dict[str, Change] = {}
        for path, place in now.items():
            if any(_replaced(found.get(above.path)) for above in place.route()[:-1]):
                continue
            before, old = self.before(path), self.by_path.get(path)
            kept = old is not None and old.value is place.value
            if kept:
                changed = _changed_in_place(before, place.value)
            else:
                changed = isinstance(before, torch.Tensor) or not identical(before, place.value)
            if changed:
                found[path] = Change(place, before, frozen(place.value), kept)
        for path, place in self.by_path.items():
            if path not in now and place.parent and isinstance(place.parent.value, nn.Module):
                found[path] = Change(place, self.before(path), UNSET, False)
        return found


def _by_path(places: list[Place]) -> dict[str, Place]:
    found: dict[str, Place] = {}
    for place in places:
        if place.kind not in ("hook", "class"):
            found.setdefault(place.path, place)
    return found


def _replaced(change: Change | None) -> bool:
    return change is not None and not change.in_place


def _changed_in_place(before: Any, now: Any) -> bool:
    if isinstance(now, torch.Tensor | np.ndarray):
        return not identical(before, now)
    return type(now) in (list, dict, set, deque) and len(before) != len(now)


def attributes(replica: nn.Module) -> dict[str, Any]:
    """Every layer's own attributes by path, registered or not."""
    return {
        (path + slot.label).lstrip("."): slot.value
        for path, layer in layers(replica).items()
        for slot in own_slots(layer)
    }


def replica_writes(
    original: Snapshot, before: list[dict[str, Any]], after: list[dict[str, Any]]
) -> dict[str, ReplicaWrite]:
    """Compare each replica's `attributes` from before and after its forward."""
    writes: dict[str, ReplicaWrite] = {}
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        for path, value in new.items():
            owner = path.rpartition(".")[0]
            if owner and old.get(owner) is not new.get(owner):
                continue  # part of a new layer, which is a write of its own
            how = _how_written(original, path, old.get(path, UNSET), value)
            if how:
                write = writes.setdefault(path, ReplicaWrite(how, [UNSET] * len(before)))
                write.values[index] = frozen(value)
    return writes


def _how_written(
    original: Snapshot, path: str, old: Any, new: Any
) -> Literal["assigned", "in place"] | None:
    if old is not new:
        return "assigned" if isinstance(new, torch.Tensor) or not identical(old, new) else None
    place = original.by_path.get(path)
    if place and place.registered and isinstance(new, torch.Tensor):
        return None if identical(original.before(path), new) else "in place"
    return None


def shared_changes(changes: dict[str, Change]) -> dict[str, list[Change]]:
    """Changes outside the registries, under the path of the container or object that holds them."""
    groups: dict[str, list[Change]] = {}
    for change in changes.values():
        if not change.place.registered:
            first, *rest = (place for place in change.place.route()[1:] if not place.registered)
            named = [first, *(place for place in rest if not place.path.endswith("]"))]
            groups.setdefault(named[-1].path, []).append(change)
    return groups


def is_keyed_by_device(path: str, changes: list[Change]) -> bool:
    """Whether each replica wrote under a key of its own in the shared container at `path`."""

    def has_own_key(change: Change) -> bool:
        keys = change.place.path.removeprefix(path)
        indices = {tensor.device.index for tensor in tensors_in(change.after)}
        return "cuda" in keys or any(re.search(rf"\b{index}\b", keys) for index in indices)

    entries = [change for change in changes if change.place.path != path]
    in_dict = all(isinstance(change.after, dict) for change in changes if change not in entries)
    return in_dict and len(entries) > 1 and all(map(has_own_key, entries))
