"""Each collective, and whether what a gather returned without a gradient reaches a loss."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from dp_lessons.gpus.collectives.calls import POINT_TO_POINT, Collective
from dp_lessons.gpus.collectives.exchanges import Exchange
from dp_lessons.gpus.collectives.faults import describe
from dp_lessons.gpus.collectives.job import job
from dp_lessons.gpus.tags import tensors_in
from dp_lessons.introspect.torch_internals import (
    in_autograd_function,
    in_backward,
    inner_tensors,
    modes_off,
)
from .base import Line, RankWatch

_NO_GRADIENT = ("detach", "get data", "zeros_like", "ones_like", "empty_like", "full_like")
_JOINS = ("cat", "concat", "stack")
_ONLY_FIRST_COUNTS = ("to", "type_as", "view_as", "expand_as")


def _storages(values: Any) -> list[Any]:
    return [t.untyped_storage() for value in tensors_in(values) for t in inner_tensors(value)]


class Collectives:
    def __init__(self, watch: RankWatch) -> None:
        self.watch = watch
        # For the memory of what was computed from a gather: its line, and whether from own rows.
        self._cut: weakref.WeakKeyDictionary[Any, dict[Line, bool]] = weakref.WeakKeyDictionary()
        # A gather under no_grad counts until the next backward: later, it is a memory bank.
        self._untracked: set[Line] = set()
        self._reported: set[tuple[Line, bool]] = set()
        job.listeners.append(self._on_call)

    def _on_call(self, call: Collective, exchange: Exchange | None) -> None:
        watch, line = self.watch, next(reversed(call.stack), None)
        watch.write(
            "collective",
            line,
            kind=call.kind,
            function=call.function,
            purpose=call.purpose,
            text=describe(call),
            members=call.members,
            key=[call.channel, watch.calls[call.channel]],
            gpu=call.device,
            numbers=call.numbers,
        )
        watch.calls[call.channel] += 1
        watch.members[call.channel] = call.members
        if exchange is None:
            return
        if call.kind not in POINT_TO_POINT and len(call.members) == dist.get_world_size():
            watch.shared_calls += 1
        sent, noted = tensors_in(exchange.sends), watch.since_step
        if call.purpose.startswith("DDP's backward"):
            noted["averaged_in"] = watch.backwards + 1
        if call.purpose and "differentiable" not in call.purpose:
            return
        has_history = any(t.grad_fn is not None for t in sent)
        tracked = has_history and torch.is_grad_enabled()
        in_function = in_autograd_function()
        is_cut = tracked or (has_history and not in_function and not in_backward())
        if is_cut and call.kind in ("all_gather", "gather") and call.function and line:
            self._note_gather(call, exchange, line)
            self._untracked.update(() if tracked else [line])
        is_activation = tracked and any(tensor.numel() > 1 for tensor in sent)
        if is_activation or in_function or call.kind in (*POINT_TO_POINT, "all_to_all"):
            noted["exchanges"] = True
        elif call.reduction:  # before backward, it can only be of the last step's results
            when = "reduced_after_backward" if in_backward() or "backward" in noted else "reduced"
            noted[when] = noted.get(when, 0) + sum(t.numel() for t in exchange.sends[0])

    def _note_gather(self, call: Collective, exchange: Exchange, line: Line) -> None:
        for member, targets in zip(call.members, exchange.targets, strict=True):
            for storage in _storages(targets):
                is_own = member == call.rank or self._cut.get(storage, {}).get(line, False)
                self._cut[storage] = {line: is_own}
        self.watch.every_call = self._follow

    def _forget_untracked(self) -> None:
        for storage, lines in list(self._cut.items()):
            if self._untracked.issuperset(lines):
                del self._cut[storage]
        self._untracked.clear()

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if not self._cut:
            self.watch.every_call = None
        if not (torch.is_grad_enabled() or name in _JOINS) or name in _NO_GRADIENT:
            return
        with modes_off():
            given = args[:1] if name in _ONLY_FIRST_COUNTS else (*args, *kwargs.values())
            sources: dict[Line, bool] = {}
            for storage in _storages(given):
                for line, is_own in self._cut.get(storage, {}).items():
                    if torch.is_grad_enabled() or line in self._untracked:
                        sources[line] = sources.get(line, False) or is_own
            if name == "backward" and self._untracked:
                self._forget_untracked()
            if not sources:
                return
            if name == "backward":
                for source in set(sources.items()) - self._reported:
                    self._reported.add(source)
                    self.watch.write("cut", source[0], own_rows=source[1])
            elif name in ("__setitem__", "copy_") and args[0].requires_grad:
                for storage in _storages(args[:1]):  # this rank's rows have been put back
                    self._cut[storage] = dict.fromkeys(sources, False)
            else:
                for storage in _storages(
                    [t for t in tensors_in([result]) if t.is_floating_point()]
                ):
                    self._cut[storage] = sources
