"""`trace`: turn one observed call into plain data."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from dp_lessons.introspect.places import Place, links
from dp_lessons.introspect.snapshots import shared_changes
from dp_lessons.introspect.source_lines import error_site
from dp_lessons.introspect.values import UNSET, Value, argument_leaves, describe, length, tensors_in
from dp_lessons.render.wording import clip
from .call_records import Argument, Holding, Member, Output, Raised, Write
from .call_trace import Trace
from .device_watch import DeviceWatch
from .faults import find_marks
from .observer import Call
from .outputs import aligned


def trace(wrapped: nn.DataParallel, /, *args: Any, **kwargs: Any) -> Trace:
    """Call `wrapped(*args, **kwargs)` once and record what each GPU got, wrote and returned.

    The call is a real one, with all its effects. If it raises, the trace goes up to that point
    and keeps the exception in `.error`; otherwise the result is in `.output`.
    """
    if not isinstance(wrapped, nn.DataParallel):
        raise TypeError(
            f"trace needs an nn.DataParallel, not {type(wrapped).__name__}: "
            "write trace(nn.DataParallel(model), inputs)"
        )
    call = Call(wrapped, args, kwargs)
    watches: dict[int, DeviceWatch] = {}

    def watch(index: int) -> AbstractContextManager[Any]:
        home = torch.device("cuda", torch.cuda.current_device())
        return watches.setdefault(index, DeviceWatch(index, home, call.places))

    # Some of torch's fast paths step aside for a function mode, so use one only where it helps.
    around = watch if _has_loose_ends(call) else lambda index: nullcontext()
    members = tuple(_loose_members(call))  # before forward can change them
    call.run(around)
    clashes = [clash for index in sorted(watches) for clash in watches[index].clashes]
    clashes = [clash for clash in clashes if clash.error in call.errors.values()]
    arguments, writes = tuple(_arguments(call)), tuple(_writes(call))
    return Trace(
        module=type(call.module).__name__,
        devices=tuple(f"cuda:{index}" for index in wrapped.device_ids),
        dim=call.dim,
        replicas=len(call.replicas),
        arguments=arguments,
        members=(*_registered_members(call), *(_held(call, *member) for member in members)),
        writes=writes,
        outputs=tuple(_outputs(call)),
        failures=tuple(failures(call)),
        marks=tuple(find_marks(call, arguments, writes, clashes)),
        output=call.output,
        error=call.error,
    )


def _has_loose_ends(call: Call) -> bool:
    """Whether forward can reach a tensor or layer that DataParallel will not put on its GPU."""
    scattered = {id(tensor) for tensor in tensors_in((call.args, call.kwargs))}
    return any(
        isinstance(place.value, torch.Tensor | nn.Module)
        and not place.registered
        and id(place.value) not in scattered
        for place in call.places()
    )


def _describe(value: Any) -> Value | None:
    return None if value is UNSET else describe(value)


def _arguments(call: Call) -> Iterator[Argument]:
    shards = [argument_leaves(call.module, *shard) for shard in call.shards]
    for path, value in argument_leaves(call.module, call.args, call.kwargs).items():
        pieces = [shard.get(path, UNSET) for shard in shards]
        received = tuple(map(_describe, pieces))
        rows = length(value, call.dim)
        if not any(received):
            yield Argument(path, describe(value), "dropped", received)
        elif rows is None:
            yield Argument(path, describe(value), "shared", received)
        else:
            delivered = sum(length(piece, call.dim) or 0 for piece in pieces)
            yield Argument(path, describe(value), "split", received, max(rows - delivered, 0))


def _registered_members(call: Call) -> Iterator[Member]:
    for place in call.before.places:
        if place.registered and isinstance(place.value, torch.Tensor):
            held: list[Holding | None] = []
            for replica in call.held:
                own = replica.get(place.path)
                if not isinstance(own, torch.Tensor):
                    held.append(None)
                else:
                    shared = own.device == place.value.device
                    held.append(Holding("shared" if shared else "copied", str(own.device)))
            kind: Any = place.kind
            yield Member(place.path, kind, describe(call.before.before(place.path)), tuple(held))


def _loose_members(call: Call) -> Iterator[tuple[Place, str, Value]]:
    """What replicate knows nothing about: plain tensors, links, and attributes of tensors."""
    linked = links(call.before.places)
    for place in dict.fromkeys(link.attribute for link in linked):
        yield place, "link", describe(place.value)
    for place in call.before.places:
        if place.registered or place.parent is None or place in linked:
            continue
        if place.parent.registered and isinstance(place.parent.value, torch.Tensor):
            if not place.path.rpartition(".")[2].startswith("_"):
                yield place, "tensor attribute", describe(place.value)
        elif isinstance(place.value, torch.Tensor):
            yield place, "attribute", describe(place.value)


def _held(call: Call, place: Place, kind: Any, value: Value) -> Member:
    held: list[Holding | None] = []
    for index, replica in enumerate(call.held):
        device = value.device or f"cuda:{call.wrapped.device_ids[0]}"
        at_home = device == f"cuda:{call.wrapped.device_ids[index]}"
        owner, _, name = place.path.rpartition(".")
        if kind == "tensor attribute" and not hasattr(replica.get(owner), name):
            held.append(None)
        else:
            held.append(Holding("shared" if at_home else "left behind", device))
    return Member(place.path, kind, value, tuple(held))


def _writes(call: Call) -> Iterator[Write]:
    if not call.replicas:  # the module itself ran
        for path, change in call.changes.items():
            how: Any = "in place" if change.in_place else "assigned"
            after = describe(change.after)
            yield Write(path, how, describe(change.before), (after,), after, True)
        return
    for path, write in call.writes.items():
        before = call.before.before(path)
        survived = path in call.changes
        after = describe(call.changes[path].after if survived else before)
        written = tuple(map(_describe, write.values))
        yield Write(path, write.how, describe(before), written, after, survived)
    for path, changes in shared_changes(call.changes).items():
        if path not in call.writes:
            entry = changes[-1] if len(changes) <= 2 else changes[0]  # the one new entry
            after = describe(entry.after)
            nobody = (None,) * len(call.replicas)
            yield Write(path, "shared", describe(call.before.before(path)), nobody, after, True)


def _outputs(call: Call) -> Iterator[Output]:
    gathered = {} if call.error else {path: leaf for path, (leaf,) in aligned([call.output])}
    if not call.replicas:
        yield from (Output(path, (), describe(leaf)) for path, leaf in gathered.items())
    elif call.returned:
        order = sorted(call.returned)
        for path, parts in aligned([call.returned[index] for index in order]):
            by_replica = dict(zip(order, map(describe, parts), strict=True))
            returned = tuple(by_replica.get(index) for index in range(len(call.replicas)))
            yield Output(path, returned, _describe(gathered.get(path, UNSET)))


def failures(call: Call) -> Iterator[Raised]:
    errors: dict[Any, Exception] = dict(sorted(call.errors.items()))
    if not errors and call.error:
        errors = {None: call.error}
    for replica, error in errors.items():
        message = clip(str(error).strip().partition("\n")[0], 300)
        if isinstance(error, KeyError) and error.args and isinstance(error.args[0], torch.Tensor):
            message = f"{type(error.args[0]).__name__} of shape {tuple(error.args[0].shape)}"
        yield Raised(call.stage, replica, type(error).__name__, message, error_site(error))
