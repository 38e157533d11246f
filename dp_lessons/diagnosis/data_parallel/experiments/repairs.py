"""Experiments on one run: small changes around the real scatter, replicate and gather.

With a repair on, a run gets past one fault and shows the next. Switching it off again, and seeing
the run fail or change, is the proof that the fault is real.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from dp_lessons.diagnosis.compare import opened
from dp_lessons.introspect.places import field_slots, join, layers
from dp_lessons.introspect.source_lines import Site, current_site
from dp_lessons.introspect.torch_internals import parameters_exposed, registries
from dp_lessons.introspect.values import (
    argument_leaves,
    length,
    map_entries,
    positional_names,
    with_items,
)
from dp_lessons.tracing.data_parallel.device_watch import on_device
from dp_lessons.tracing.data_parallel.observer import overriding
from dp_lessons.tracing.data_parallel.outputs import aligned, problem

LISTINGS = tuple(
    prefix + name for name in ("parameters", "buffers", "modules") for prefix in ("", "named_")
)

# How to hand out one argument: split along this axis, whole, or a share of its samples.
Share = int | Literal["whole", "samples"]
# The kind of finding that a repair is for, and the line or else the path at which it applies.
RepairKey = tuple[str, Site | str]
ALL: RepairKey = ("", "")


@dataclass(frozen=True)
class SplitPlan:
    """Arguments to hand out differently from scatter, for a batch of `batch` samples."""

    batch: int = 0
    shares: dict[str, Share] = field(default_factory=dict)
    axis: int | None = None  # where the first tensor has its samples


@dataclass(frozen=True)
class Repairs:
    """The conditions of a run. A repair that is not named in `off` applies wherever it can."""

    off: RepairKey | None = None
    plan: SplitPlan = field(default_factory=SplitPlan)
    evaluating: frozenset[str] = frozenset()  # layers put in eval mode
    training: bool = False  # every layer put in training mode
    warm_up: bool = False  # after one call on one device
    double: bool = False
    stepped: bool = False  # with other weights, as after an optimizer's step


@dataclass
class _Pieces:
    """An argument that is already shared out. Scatter passes it through unopened."""

    values: list[Any]


class Repairer:
    """Applies the repairs to one wrapper, and lists in `used` those that had anything to do."""

    def __init__(self, wrapper: nn.DataParallel, repairs: Repairs) -> None:
        self.wrapper, self.module, self.repairs = wrapper, wrapper.module, repairs
        self.used: dict[RepairKey, str] = {}
        self._undo = ExitStack()
        self.joined: dict[str, Any] = {}  # what gather made of each output alone, if it raised
        self.refused: dict[str, Exception] = {}  # what gather raised, by the output that caused it

    def use(self, kind: str, path: str, site: Site | None = None) -> bool:
        if self.repairs.off in (ALL, (kind, site or path)):
            return False
        self.used.setdefault((kind, site or path), path)
        return True

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._undo as stack:
            for name in ("scatter", "replicate", "gather"):
                stack.enter_context(overriding(self.wrapper, name, getattr(self, f"_{name}")))
            overridden = [
                name
                for name in LISTINGS
                if getattr(type(self.module), name) is not getattr(nn.Module, name)
            ]
            if overridden and self.use("overridden-parameters", overridden[0]):
                for name in overridden:
                    stock = partial(getattr(nn.Module, name), self.module)
                    stack.enter_context(overriding(self.module, name, partial(_instead, stock)))
            yield

    def _scatter(self, scatter: Callable[..., Any], args: Any, kwargs: Any, ids: Any) -> Any:
        names = positional_names(self.module, len(args))
        args = tuple(self._share_out(arg, name, ids) for name, arg in zip(names, args, strict=True))
        kwargs = {name: self._share_out(arg, name, ids) for name, arg in kwargs.items()}
        inputs, keywords = scatter(args, kwargs, ids)
        kept = len(inputs)
        if self.repairs.plan.shares:
            kept = min(kept, len(chunk_sizes(self.repairs.plan.batch, len(ids))))
        shards = list(zip(inputs, keywords, strict=False))[:kept]
        held = [argument_leaves(self.module, *shard) for shard in shards]
        for index, leaves in enumerate(held):
            lacking = [path for path in held[0] if path not in leaves]
            if lacking and self.use("short-batch", lacking[0]):
                kept = index
                break
        return (
            tuple(_pick(shard, index) for index, shard in enumerate(inputs[:kept])),
            tuple(_pick(shard, index) for index, shard in enumerate(keywords[:kept])),
        )

    def _share_out(self, value: Any, path: str, ids: list[int]) -> Any:
        share = self.repairs.plan.shares.get(path)
        is_scalar = isinstance(value, torch.Tensor) and length(value, self.wrapper.dim) is None
        if share is None and is_scalar and self.use("scalar-argument", path):
            share = "whole"
        if share is not None:
            pieces = _cut(value, share, self.repairs.plan.batch, len(ids))
            devices = [torch.device("cuda", index) for index in ids]
            return _Pieces([on_device(d, p) for d, p in zip(devices, pieces, strict=False)])
        return map_entries(lambda label, item: self._share_out(item, path + label, ids), value)

    def _replicate(self, replicate: Callable[..., Any], module: nn.Module, ids: Any) -> Any:
        replicas = replicate(module, ids)
        originals = layers(module)
        for replica, index in zip(replicas, ids, strict=False):
            for path, layer in layers(replica).items():
                if path in originals and not isinstance(layer, torch.jit.ScriptModule):
                    self._carry_attributes(path, originals[path], layer, index)
                    for name in LISTINGS:
                        if isinstance(vars(layer).get(name), partial):  # made by `applied`
                            del vars(layer)[name]
                    if "parameters" not in vars(layer):
                        for name in ("parameters", "named_parameters", "state_dict"):
                            vars(layer)[name] = partial(self._listing, path, layer, name)
                            # Else this cycle keeps the replica's weights until the next collection.
                            self._undo.callback(vars(layer).pop, name, None)
        return replicas

    def _carry_attributes(self, path: str, original: nn.Module, replica: Any, index: int) -> None:
        tables = registries(original)
        for name, tensor in (*tables["parameter"].items(), *tables["buffer"].items()):
            own = getattr(replica, name, None)
            if tensor is not None and own is not None and own is not tensor:
                for attribute, value in vars(tensor).items():
                    if self.use("parameter-attribute", attribute):
                        setattr(own, attribute, on_device(torch.device("cuda", index), value))

    def _gather(self, gather: Callable[..., Any], outputs: list[Any], device: Any) -> Any:
        """The real gather. If that raises, find out on what, and gather the rest as a flat dict."""
        dim = self.wrapper.dim
        try:
            return gather(outputs, device)
        except Exception as error:
            if type(self.wrapper).gather is not nn.DataParallel.gather:
                raise
            for path, parts in aligned(outputs):
                try:
                    self.joined[path] = gather(parts, device)
                except Exception as own:
                    self.refused[path] = own
            self.refused = self.refused or {"output": error}
        flat = [dict(opened(on_device(torch.device("cuda", 0), output))) for output in outputs]
        good = [
            path
            for path in flat[0]
            if all(length(leaves.get(path), dim) is not None for leaves in flat)
            and problem([leaves[path] for leaves in flat], dim) is None
        ]
        return gather([{path: leaves[path] for path in good} for leaves in flat], device)

    def _listing(self, path: str, layer: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A replica's `parameters` or the like, which lists its weights after all."""
        method = partial(getattr(type(layer), name), layer, *args, **kwargs)
        parts = list(layers(layer).values())
        shown = "state_dict()" if name == "state_dict" else "parameters()"
        if not self.use("empty-parameters", join(path, shown), current_site()):
            parts = []
        with ExitStack() as stack:
            for part in parts:
                stack.enter_context(parameters_exposed(part))
            listed = method()  # at once: a generator would meet this repair again on another line
            return iter(list(listed)) if isinstance(listed, Iterator) else listed


def _instead(stock: Callable[..., Any], _overridden: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs)


def chunk_sizes(rows: int, gpus: int) -> list[int]:
    """The sizes of the shards that torch makes of a batch."""
    return [len(chunk) for chunk in torch.empty(rows, 0, device="cpu").chunk(gpus)]


def _cut(value: Any, share: Share, batch: int, gpus: int) -> list[Any]:
    if share == "whole":
        return [value] * gpus
    sizes = chunk_sizes(batch, gpus)
    if isinstance(share, int):
        return list(value.split([size * value.size(share) // batch for size in sizes], share))
    stops = [sum(sizes[: index + 1]) for index in range(len(sizes))]
    return [_samples(value, stop - n, stop, batch) for n, stop in zip(sizes, stops, strict=True)]


def _samples(value: Any, start: int, stop: int, batch: int) -> Any:
    if isinstance(value, int):
        return stop - start if value == batch else value
    if sample_count(value) == batch:
        return value[start:stop]
    if isinstance(value, dict):
        return with_items(value, [_samples(item, start, stop, batch) for item in value.values()])
    if batch not in field_lengths(value):
        return value
    part = copy.copy(value)
    for slot in field_slots(part):
        if slot.put and (isinstance(slot.value, dict) or sample_count(slot.value) == batch):
            slot.put(_samples(slot.value, start, stop, batch))
    return part


def field_lengths(value: Any) -> list[int]:
    """The lengths of what an object holds in its attributes, or in a dict among them."""
    fields = [slot.value for slot in field_slots(value)]
    fields += [item for held in fields if isinstance(held, dict) for item in held.values()]
    return list(filter(None, map(sample_count, fields)))


def sample_count(value: Any) -> int | None:
    """The length of a tensor, array, list or tuple."""
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    return len(value) if is_sequence or bool(getattr(value, "ndim", None)) else None


def _pick(value: Any, index: int) -> Any:
    if isinstance(value, _Pieces):
        return value.values[index]
    return map_entries(lambda _, item: _pick(item, index), value)
