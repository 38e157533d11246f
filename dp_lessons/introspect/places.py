"""Everything that a module's forward can reach, by path.

That is more than its attributes: containers, helper objects, hooks, what functions close over,
and the globals and class attributes that the user's own code names.
"""

import dis
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from dp_lessons.introspect.source_lines import is_installed, is_tool, is_users
from dp_lessons.introspect.torch_internals import hook_tables, plain_attributes, registries
from dp_lessons.introspect.values import PLAIN, UNSET, entries, named_arguments

LARGEST_CONTAINER = 2000  # a vocabulary or a data set is not searched item by item
_IMMUTABLE_TYPE = 1 << 8  # the flag of classes written in C
_STDLIB_RECORDS = {"types", "argparse", "collections"}  # unlike locks, files and loggers


class Slot(NamedTuple):
    """One thing that an object holds. A label without a leading "." or "[" is a whole path."""

    label: str
    value: Any
    put: Callable[[Any], None] | None = None
    kind: str = "attribute"


@dataclass(eq=False)
class Place:
    """A value, and the way to it."""

    path: str
    value: Any
    parent: "Place | None" = None
    kind: str = "layer"
    put: Callable[[Any], None] | None = None
    registered: bool = True  # reached through registered layers, parameters and buffers alone

    def route(self) -> list["Place"]:
        """The places from the root down to this one."""
        return [*(self.parent.route() if self.parent else []), self]

    @property
    def attribute(self) -> "Place":
        """The plain attribute or hook through which a registered layer reaches this place."""
        return next((place for place in self.route() if not place.registered), self)

    @property
    def opaque_holder(self) -> "Place":
        """The first place on the route that scatter does not open."""
        return next(p for p in self.route() if not isinstance(p.value, tuple | list | dict))


def walk(root: Any, path: str = "", known: frozenset[int] = frozenset()) -> list[Place]:
    """Every place under `root`, registered ones first, not looking into the objects in `known`."""
    start = Place(path, root, registered=isinstance(root, nn.Module))
    found, seen = [], set(known)
    registered, others = deque([start]), deque[Place]()
    while registered or others:
        place = (registered or others).popleft()
        found.append(place)
        if isinstance(place.value, PLAIN) or id(place.value) in seen:
            continue
        seen.add(id(place.value))
        for label, value, put, kind in slots(place.value):
            inside = (place.path + label).lstrip(".") if label[0] in ".[" else label
            known_to_torch = place.registered and kind in ("layer", "parameter", "buffer")
            child = Place(inside, value, place, kind, put, known_to_torch)
            (registered if known_to_torch else others).append(child)
    return found


def reachable(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Place]:
    """The module's places, then the arguments'. An argument's own place has kind "argument"."""
    places = walk(module)
    known = frozenset(id(place.value) for place in places if place.registered)
    for name, value in named_arguments(module, args, kwargs).items():
        found = walk(value, name, known)
        found[0].kind = "argument"
        for place in found:
            place.registered = False
        places += found
    return places


def slots(holder: Any) -> Iterator[Slot]:
    """What one object holds directly."""
    if isinstance(holder, nn.Module):
        yield from own_slots(holder)
        for name, table in hook_tables(holder).items():
            yield from (Slot(f".<{name}>", hook, kind="hook") for hook in table.values())
        for base in type(holder).__mro__:
            if _is_users_class(base):
                yield Slot(base.__name__, base, kind="class")
    elif isinstance(holder, type):
        if _is_users_class(holder):
            for name, value in vars(holder).items():
                if name == "__call__" or not name.startswith("__"):
                    yield Slot(f".{name}", value, partial(setattr, holder, name))
    elif isinstance(holder, FunctionType):
        yield from _function_slots(holder)
    elif isinstance(holder, MethodType):
        yield Slot(".__self__", holder.__self__)
        yield Slot(".__func__", holder.__func__)
    elif isinstance(holder, partial):
        yield from (Slot(f".{n}", getattr(holder, n)) for n in ("func", "args", "keywords"))
    elif isinstance(holder, weakref.ref):
        yield Slot(".<target>", holder())
    elif isinstance(holder, property):
        yield Slot(".fget", holder.fget)
    else:
        yield from _item_slots(holder)
        yield from field_slots(holder)


def own_slots(module: nn.Module) -> Iterator[Slot]:
    """A module's parameters, buffers, layers and plain attributes."""
    for kind, table in registries(module).items():
        for name, value in table.items():
            yield Slot(f".{name}", value, partial(operator.setitem, table, name), kind)
    if not isinstance(module, torch.jit.ScriptModule):
        for name, value in plain_attributes(module).items():
            yield Slot(f".{name}", value, partial(operator.setitem, vars(module), name))


def is_record(value: Any) -> bool:
    """Whether an object's attributes are its state, and so safe to read and to put back."""
    if isinstance(value, ModuleType | type):
        return False
    return type(value).__module__ in _STDLIB_RECORDS or not _is_stdlib_class(type(value))


def field_slots(holder: Any) -> Iterator[Slot]:
    """The attributes of a dataclass, a tensor or any other plain object."""
    if not is_record(holder):
        return
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        yield Slot(f".{name}", value, partial(operator.setitem, vars(holder), name))
    for base in type(holder).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, MemberDescriptorType) and hasattr(holder, name):
                    yield Slot(f".{name}", getattr(holder, name), partial(member.__set__, holder))


def _item_slots(holder: Any) -> Iterator[Slot]:
    if not isinstance(holder, tuple | list | dict | deque) or len(holder) > LARGEST_CONTAINER:
        return
    if isinstance(holder, tuple):
        yield from (Slot(label, item) for label, item in entries(holder))
    else:
        for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            yield Slot(f"[{key!r}]", item, partial(operator.setitem, holder, key))


def _function_slots(function: FunctionType) -> Iterator[Slot]:
    code = function.__code__
    if is_tool(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
        yield Slot(name, value, partial(setattr, cell, "cell_contents"), "variable")
    if not _is_own_file(code.co_filename):
        return
    if function.__defaults__:
        put = partial(setattr, function, "__defaults__")
        yield Slot(".__defaults__", function.__defaults__, put)
    for name in _globals_named(code):
        value = function.__globals__.get(name, UNSET)
        if value is not UNSET and not isinstance(value, ModuleType):
            put_global = partial(operator.setitem, function.__globals__, name)
            yield Slot(name, value, put_global, "variable")


@cache
def _globals_named(code: CodeType) -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _globals_named(constant)
    return tuple(dict.fromkeys(names))


def _is_own_file(file: str) -> bool:
    return is_users(file) and not is_installed(file)


def _file_of(cls: type) -> str | None:
    return getattr(sys.modules.get(cls.__module__), "__file__", None)


def _is_stdlib_class(cls: type) -> bool:
    """The name alone does not tell: `exec` puts classes in "builtins", and users write code.py."""
    if str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names:
        return False
    if file := _file_of(cls):
        return not is_users(file)
    is_listed = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return is_listed or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def _is_users_class(cls: type) -> bool:
    file = _file_of(cls)
    return _is_own_file(file) if file else not _is_stdlib_class(cls)


def layers(module: nn.Module) -> dict[str, nn.Module]:
    """The registered layers by path, whatever `named_modules` has been overridden to say."""
    found, seen = {}, set()
    pending = deque([("", module)])
    while pending:
        path, layer = pending.popleft()
        if layer is not None and id(layer) not in seen:
            seen.add(id(layer))
            found[path] = layer
            pending += [(join(path, n), child) for n, child in registries(layer)["layer"].items()]
    return found


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def links(places: list[Place]) -> list[Place]:
    """The places outside the registries that hold a registered layer or tensor of the original."""
    own = {id(p.value) for p in places if p.registered and p.value is not None}
    return [place for place in places if not place.registered and id(place.value) in own]
