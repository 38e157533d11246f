"""Lend out the user's own module for one run, and put everything back.

A copy would not do: `deepcopy` drops attributes of Parameters, leaves closures pointing at the
original, and fails on many modules. So the objects stay and only their tensors are swapped for
stand-ins. The user's tensors are never written to, moved or given gradients.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from dp_lessons.introspect.places import Place, Slot, is_record, reachable, slots, walk
from dp_lessons.introspect.torch_internals import hook_tables, registries
from dp_lessons.introspect.values import PLAIN, map_entries


@dataclass
class StandInCall:
    """The arguments for one run, and what is known about the stand-ins."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    trainable: dict[str, torch.Tensor]  # every stand-in that takes a gradient, by path
    from_cpu: set[int]  # ids of the arguments' stand-ins whose originals are on the CPU
    generators: list[Any]


def generator_state(generator: Any) -> Any:
    """The state of one of Python's, NumPy's or torch's random generators; else None."""
    if isinstance(generator, random.SystemRandom):
        return None
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState | torch.Generator):
        return generator.get_state()
    return None


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextmanager
def with_stand_ins(
    wrapper: nn.DataParallel, args: tuple[Any, ...], kwargs: dict[str, Any], double: bool = False
) -> Iterator[StandInCall]:
    """Put the wrapped module and the arguments on cuda:0, in float64 if `double`, for a while."""
    module = wrapper.module
    places = reachable(module, args, kwargs)
    known = frozenset(id(place.value) for place in places)
    holders = {id(p.value): p.value for p in [*places, *walk(wrapper, known=known)]}.values()
    generators = [g for g in (random, np.random, *holders) if generator_state(g) is not None]
    with ExitStack() as undo:
        for generator in generators:
            undo.callback(set_generator_state, generator, generator_state(generator))
        for holder in holders:
            for restore in _restorers(holder):
                undo.callback(restore)
        if double:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        stand_ins = _TensorCopies(places, double)
        for place in places:
            stand_ins.install(place)
        undo.enter_context(torch.cuda.device(0))
        module.cuda()
        yield StandInCall(
            stand_ins.swap(args),
            {name: stand_ins.swap(value) for name, value in kwargs.items()},
            stand_ins.trainable,
            stand_ins.from_cpu,
            generators,
        )


def _restore_slots(holder: Any, saved: dict[str, Slot]) -> None:
    """Put back a function's variables, a class's attributes or an object's `__slots__`."""
    for now in list(slots(holder)):
        before = saved.get(now.label)
        if before is None and isinstance(holder, type):
            delattr(holder, now.label[1:])
        elif before is None and isinstance(holder, FunctionType):
            holder.__globals__.pop(now.label, None)
        elif before and before.put and before.value is not now.value:
            before.put(before.value)


def _restorers(holder: Any) -> Iterator[Callable[[], None]]:
    if isinstance(holder, (*PLAIN, torch.Tensor)):
        return
    if isinstance(holder, np.ndarray):
        if holder.flags.writeable and not isinstance(holder, np.memmap):
            yield partial(np.copyto, holder, holder.copy())
        return
    if isinstance(holder, dict | list | set | deque):
        yield _contents(holder)
    has_state = isinstance(holder, nn.Module) or is_record(holder)
    if has_state and isinstance(getattr(holder, "__dict__", None), dict):
        yield _contents(vars(holder))
    if isinstance(holder, type | FunctionType) or hasattr(type(holder), "__slots__"):
        yield partial(_restore_slots, holder, {slot.label: slot for slot in slots(holder)})
    if isinstance(holder, nn.Module):
        yield partial(object.__setattr__, holder, "__class__", type(holder))  # lazy layers change
        for table in (*registries(holder).values(), *hook_tables(holder).values()):
            yield _contents(table)
        yield from (_contents(v) for v in vars(holder).values() if type(v) in (set, list))


def _contents(container: Any) -> Callable[[], None]:
    """A function that gives a container its present items back, touching it only if it must."""

    def listed() -> list[Any]:
        if hasattr(container, "items"):
            return [part for pair in container.items() for part in pair]
        return list(container)

    saved = listed()

    def restore() -> None:
        now = listed()
        if len(now) == len(saved) and all(a is b for a, b in zip(now, saved, strict=True)):
            return
        if hasattr(container, "clear"):  # the tables of a scripted module have fixed keys
            container.clear()
        if hasattr(container, "items"):
            for key, value in zip(saved[::2], saved[1::2], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container.update(saved)
        else:
            container.extend(saved)

    return restore


class _TensorCopies:
    """One new leaf tensor for each of the user's, so that tied tensors stay tied."""

    def __init__(self, places: list[Place], double: bool) -> None:
        self.from_cpu: set[int] = set()
        self._made: dict[int, torch.Tensor] = {}
        self.trainable: dict[str, torch.Tensor] = {}
        for place in places:
            tensor = place.value
            if isinstance(tensor, torch.Tensor) and id(tensor) not in self._made:
                moves = _belongs_on_gpu(place)
                made = _stand_in(tensor, moves or place.registered, double)
                if made.requires_grad:
                    self.trainable.setdefault(place.path, made)
                if moves and not tensor.is_leaf:  # forward may change it in place
                    made = made.clone()
                self._made[id(tensor)] = made
                if moves and tensor.is_cpu:
                    self.from_cpu.add(id(made))
        originals = {id(p.value): p.value for p in places if id(p.value) in self._made}
        for key, tensor in originals.items():
            vars(self._made[key]).update({n: self.swap(v) for n, v in vars(tensor).items()})

    def swap(self, value: Any) -> Any:
        """The value with stand-ins for its tensors. Mutable holders get theirs by `install`."""
        if isinstance(value, torch.Tensor):
            return self._made.get(id(value), value)
        if isinstance(value, tuple):
            return map_entries(lambda _, item: self.swap(item), value)
        if type(value) is partial and (args := self.swap(value.args)) is not value.args:
            keywords = {name: self.swap(item) for name, item in value.keywords.items()}
            return partial(value.func, *args, **keywords)
        return value

    def install(self, place: Place) -> None:
        on_tensor = place.parent is not None and isinstance(place.parent.value, torch.Tensor)
        if place.put and not on_tensor and (new := self.swap(place.value)) is not place.value:
            place.put(new)


def _belongs_on_gpu(place: Place) -> bool:
    """Whether a user with one GPU would move this tensor, beyond what `module.cuda()` moves."""
    *above, _ = route = place.route()
    if above and isinstance(above[-1].value, PackedSequence):
        return place.value is not above[-1].value.batch_sizes
    on_weight = any(step.registered and isinstance(step.value, torch.Tensor) for step in above)
    return on_weight or route[0].kind == "argument"


def _stand_in(tensor: torch.Tensor, to_gpu: bool, double: bool) -> torch.Tensor:
    dtype = torch.float64 if double and tensor.dtype == torch.float32 else tensor.dtype
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        return lazy(tensor.requires_grad, device=tensor.device, dtype=dtype)
    made = tensor.detach().to("cuda:0" if to_gpu else tensor.device, dtype, copy=True)
    if type(made) is not type(tensor):
        made = made.as_subclass(type(tensor))
    return made.requires_grad_(tensor.requires_grad)
