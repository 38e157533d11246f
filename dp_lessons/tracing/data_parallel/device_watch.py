"""Watch one thread's operations for tensors on the wrong device, and learn where they came from."""

from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dp_lessons.introspect.places import Place, links
from dp_lessons.introspect.source_lines import Site, current_site, model_frames
from dp_lessons.introspect.values import map_tensors, tensors_in

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__"}


@dataclass
class StrayOrigin:
    """The first of a chain of tensors that were away from the replica's device."""

    tensor: torch.Tensor
    site: Site | None = None  # where forward made it, if it did
    arguments: tuple[Any, ...] = ()  # of the operation that made it
    moved: bool = False  # made from a tensor that was on the right device


@dataclass
class Clash:
    """An operation that refused a tensor because of its device."""

    replica: int
    home: torch.device
    origin: StrayOrigin
    site: Site | None
    error: Exception
    place: Place | None  # where the module or its arguments hold the origin
    link: Place | None  # the attribute that led from the replica back to the original
    wants_cpu: bool = False


def op_name(func: Any) -> str:
    return str(getattr(func, "__name__", func))


def is_in_place(func: Any) -> bool:
    name = op_name(func)
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


class DeviceWatch(TorchFunctionMode):
    """Records a `Clash` for each misplaced operand of a failed operation, which still fails."""

    def __init__(self, replica: int, home: torch.device, places: Callable[[], list[Place]]) -> None:
        super().__init__()
        self.replica, self.home, self.places = replica, home, places
        self.clashes: list[Clash] = []
        self._away: dict[int, tuple[torch.Tensor, StrayOrigin]] = {}
        self._blamed: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            result = self.failed(error, func, args, kwargs)
        for tensor in tensors_in(result):
            if id(tensor) not in self._away and tensor.device != self.home:
                self._away[id(tensor)] = tensor, self._origin_of_result(tensor, args, kwargs)
        return result

    def failed(self, error: Exception, func: Any, args: Any, kwargs: Any) -> Any:
        """Handle a failed operation; a subclass may return a result for it."""
        if any(word in str(error) for word in ("device", "should be the same")):
            self.blame(error, self.misplaced(args, kwargs))
        raise error

    def misplaced(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        away = [tensor for tensor in tensors_in((args, kwargs)) if tensor.device != self.home]
        # CUDA takes a 0-dim CPU tensor as a number, so those are suspects only when alone.
        return [tensor for tensor in away if tensor.dim() or not tensor.is_cpu] or away

    def blame(self, error: Exception, tensors: list[torch.Tensor], wants_cpu: bool = False) -> None:
        origins = [o for o in map(self._origin, tensors) if id(o.tensor) not in self._blamed]
        if not origins:
            return
        places, site = self.places(), current_site()
        running = {frame.f_code for frame in model_frames()}
        for origin in origins:
            self._blamed.add(id(origin.tensor))
            place = next((p for p in places if p.value is origin.tensor), None)
            link = _link_to(place, places, running, site) if place and place.registered else None
            self.clashes.append(
                Clash(self.replica, self.home, origin, site, error, place, link, wants_cpu)
            )

    def _origin(self, tensor: torch.Tensor) -> StrayOrigin:
        return self._away[id(tensor)][1] if id(tensor) in self._away else StrayOrigin(tensor)

    def _origin_of_result(self, result: torch.Tensor, args: Any, kwargs: Any) -> StrayOrigin:
        operands = list(tensors_in((args, kwargs)))
        beside = [self._origin(tensor) for tensor in operands if tensor.device == result.device]
        if beside:
            return next((origin for origin in beside if origin.site is None), beside[0])
        moved = any(tensor.device == self.home for tensor in operands)
        return StrayOrigin(result, current_site(), (*args, *kwargs.values()), moved)


def on_device(device: torch.device, value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(device), value)


def _link_to(
    target: Place, places: list[Place], running: set[CodeType], site: Site | None
) -> Place | None:
    """Of the ways back to the original that reach `target`, the one most likely taken."""
    owners = {id(place.value) for place in target.route()}

    def likelihood(link: Place) -> tuple[bool, bool, int]:
        functions = [getattr(p.value, "func", p.value) for p in link.route() if not p.registered]
        called = any(getattr(function, "__code__", None) in running for function in functions)
        named = site is not None and link.attribute.path.rpartition(".")[2] in site.code
        return called, named, -len(link.route())

    ways = [link for link in links(places) if id(link.value) in owners]
    return max(ways, key=likelihood).attribute if ways else None
