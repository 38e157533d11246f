"""The faults that one call shows by itself, with no single-device run to compare with."""

from collections.abc import Iterator, Sequence

import torch

from dp_lessons.introspect.places import Place, walk
from dp_lessons.introspect.snapshots import is_keyed_by_device, shared_changes
from dp_lessons.introspect.values import argument_leaves, has_numbers, identical
from dp_lessons.render.wording import count
from .call_records import Argument, Fault, Write
from .device_watch import Clash
from .observer import Call
from .outputs import aligned, problem

_GATHER = {
    "structure": "The replicas returned different structures for {path}, so they cannot be joined.",
    "not a tensor": "Gather joins tensors, tuples, lists and dicts, but {path} is {type}.",
    "cpu": "Gather takes only GPU tensors, but {path} is on the CPU.",
    "shapes": "The replicas' shapes for {path} differ on an axis that gather does not join.",
    "scalars": "Each replica returned a scalar for {path}, so you get one number a GPU.",
}


def find_marks(
    call: Call, arguments: Sequence[Argument], writes: Sequence[Write], clashes: Sequence[Clash]
) -> Iterator[Fault]:
    """The marks, the one that stopped the call first."""
    yield from _device_marks(clashes)
    yield from _replicate_marks(call)
    yield from _scatter_marks(call, arguments)
    if call.replicas:
        if not call.errors:
            yield from _gather_marks(call)
        yield from _write_marks(call, writes)


def unlisted(call: Call) -> Place | None:
    """The registered member that replicate looked for in vain, if that is why it raised."""
    if call.stage == "replicate" and isinstance(call.error, KeyError) and call.error.args:
        return next((p for p in call.before.places if p.value is call.error.args[0]), None)
    return None


def misplaced(wrapped: torch.nn.DataParallel) -> Place | None:
    """The first parameter or buffer that is not on the wrapper's first device."""
    for place in walk(wrapped.module):
        is_member = place.registered and isinstance(place.value, torch.Tensor)
        if is_member and str(place.value.device) != f"cuda:{wrapped.device_ids[0]}":
            return place
    return None


def missing_attribute(call: Call, index: int) -> str | None:
    """The path of the tensor attribute that a replica asked for and only the original has."""
    error = call.errors[index]
    if isinstance(error, AttributeError) and isinstance(error.obj, torch.Tensor):
        for path, value in call.held[index].items():
            if value is error.obj and f"{path}.{error.name}" in call.before.by_path:
                return f"{path}.{error.name}"
    return None


def _device_marks(clashes: Sequence[Clash]) -> Iterator[Fault]:
    by_path: dict[str, list[Clash]] = {}
    for clash in clashes:
        if place := clash.link or clash.place:
            by_path.setdefault(place.path, []).append(clash)
    for path, (first, *others) in by_path.items():
        replicas = tuple(clash.replica for clash in (first, *others))
        device = first.origin.tensor.device
        if first.link:
            text = f"{path} leads back to the original module, whose weights are on {device}."
            yield Fault("replicate", path, text, replicas)
        elif first.place and first.place.route()[0].kind == "argument":
            holder = first.place.opaque_holder
            text = f"Scatter does not look inside {holder.path}, so {path} stayed on {device}."
            yield Fault("scatter", holder.path, text, replicas)
        else:
            text = f"{path} is not registered with the module, so it stayed on {device}."
            yield Fault("replicate", path, text, replicas)


def _replicate_marks(call: Call) -> Iterator[Fault]:
    if place := unlisted(call):
        method = {"parameter": "parameters()", "buffer": "buffers()"}.get(place.kind, "modules()")
        text = f"{method} leaves out {place.path}, so replicate has no copy of it to hand out."
        yield Fault("replicate", place.path, text)
    elif call.error and call.stage == "replicate" and (place := misplaced(call.wrapped)):
        first = call.wrapped.device_ids[0]
        text = f"{place.path} is on {place.value.device}; DataParallel needs it on cuda:{first}."
        yield Fault("replicate", place.path, text)
    missing = {index: missing_attribute(call, index) for index in sorted(call.errors)}
    for path in dict.fromkeys(filter(None, missing.values())):
        owner, _, name = path.rpartition(".")
        text = f"A replica's {owner} is a new plain tensor, without the original's .{name}."
        yield Fault("replicate", path, text, tuple(i for i in missing if missing[i] == path))


def _scatter_marks(call: Call, arguments: Sequence[Argument]) -> Iterator[Fault]:
    split = [argument for argument in arguments if argument.fate == "split"]
    for argument in arguments:
        path = argument.path
        idle = tuple(index for index, piece in enumerate(argument.received) if piece is None)
        if call.stage == "scatter" and argument.value.shape == ():
            yield Fault("scatter", path, f"{path} has no dimensions, so scatter cannot cut it.")
        elif idle and argument.fate == "split":
            text = f"{path} ran out of rows, but other arguments still start a replica without it."
            yield Fault("scatter", path, text, idle)
        elif argument.dropped_rows:
            shortest = min(split, key=lambda other: (other.value.shape or ())[call.dim])
            text = (
                f"{count(argument.dropped_rows, 'row')} of {path} went nowhere, because "
                f"{shortest.path} could be cut into only {count(len(call.shards), 'piece')}."
            )
            yield Fault("scatter", path, text, (len(call.shards),))
    if len(call.shards) < 2 or not split:
        return
    shards = [argument_leaves(call.module, *shard) for shard in call.shards]
    sizes = {a.path: (a.value.shape or ())[call.dim] for a in split}
    batch = sizes[split[0].path]
    for path, size in sizes.items():
        repeated = all(identical(shards[0].get(path), shard.get(path)) for shard in shards)
        if batch and size % batch and not repeated:
            text = (
                f"{path} was cut up like the batch, though it has {count(size, 'row')} and "
                f"{split[0].path} has {batch}. No replica has all of it."
            )
            yield Fault("scatter", path, text)


def _write_marks(call: Call, writes: Sequence[Write]) -> Iterator[Fault]:
    shared = shared_changes(call.changes)
    for write in writes:
        if write.how == "shared":
            if len(call.replicas) > 1 and not is_keyed_by_device(write.path, shared[write.path]):
                text = (
                    f"{write.path} is one object, and all replicas write to it in no fixed order."
                )
                yield Fault("apply", write.path, text)
        elif not write.survived and not _is_derived_weight(call, write.path):
            verb = "assigned" if write.how == "assigned" else "changed"
            text = f"forward {verb} {write.path} on the replicas, and the replicas are thrown away."
            yield Fault("apply", write.path, text)


def _is_derived_weight(call: Call, path: str) -> bool:
    """Whether each replica recomputed the same weight from its parameters, as weight norm does."""
    first, *others = call.writes[path].values
    owner, _, name = path.rpartition(".")
    live = getattr(call.replicas[0].get_submodule(owner), name, None)
    computed = isinstance(live, torch.Tensor) and live.grad_fn is not None
    return computed and bool(others) and all(identical(first, other) for other in others)


def _gather_marks(call: Call) -> Iterator[Fault]:
    if not call.results:
        return
    for path, parts in aligned(call.results):
        found = problem(parts, call.dim)
        if found == "not a tensor" and not (call.error or isinstance(parts[0], str)):
            continue  # gather rebuilt it
        if found and (call.error or type(call.wrapped).gather is torch.nn.DataParallel.gather):
            kind = f"of type {type(parts[0]).__name__}" if found == "not a tensor" else ""
            yield Fault("gather", path, _GATHER[found].format(path=path, type=kind))
        elif spoilt := tuple(index for index, part in enumerate(parts) if _has_nan(part)):
            text = f"{path} contains NaN on {len(spoilt)} of {count(len(parts), 'replica')}."
            yield Fault("gather", path, text, spoilt)


def _has_nan(part: object) -> bool:
    return isinstance(part, torch.Tensor) and has_numbers(part) and bool(part.isnan().any())
