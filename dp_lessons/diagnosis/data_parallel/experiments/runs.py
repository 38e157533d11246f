"""The call under diagnosis, and what is kept of one run of it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from dp_lessons.diagnosis.compare import Match, close
from dp_lessons.introspect.snapshots import Change
from dp_lessons.introspect.source_lines import Site
from dp_lessons.introspect.values import length, tensors_in
from dp_lessons.tracing.data_parallel.observer import Call
from .probe import Probe
from .repairs import Repairer
from .stand_ins import StandInCall

CRASHED = 1_000_000  # the distance of a run that raised


class Misfit(NamedTuple):
    """How badly a run fits the single-device one. Less is better."""

    distance: int
    full_size: int  # arrays that came back at full size from every replica


@dataclass(frozen=True)
class Subject:
    """The call under diagnosis."""

    wrapper: nn.DataParallel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dim: int
    users_wrapper: bool = True
    only_parts: bool = False  # the user calls the module itself, which holds wrapped parts

    @property
    def module(self) -> nn.Module:
        return self.wrapper.module

    @property
    def batch(self) -> int | None:
        """The number of rows of the first tensor that has any."""
        sizes = (length(tensor, self.dim) for tensor in tensors_in((self.args, self.kwargs)))
        return next(filter(None, sizes), None)


@dataclass
class Run:
    """What both sorts of run keep."""

    stand_ins: StandInCall
    error: Exception | None = None
    backward_error: Exception | None = None
    outputs: dict[str, Any] = field(default_factory=dict)
    nodes: dict[str, Any] = field(default_factory=dict)  # the outputs, and their containers
    return_site: Site | None = None  # only in a logged run
    gradients: dict[str, torch.Tensor | None] | None = None
    changes: dict[str, Change] = field(default_factory=dict)
    argument_changes: dict[str, Change] = field(default_factory=dict)
    assigned_at: dict[str, Site | None] = field(default_factory=dict)
    probes: dict[int, Probe] = field(default_factory=dict)
    random: bool = False  # whether it drew numbers that could not be held still

    @property
    def shapes(self) -> dict[str, torch.Size]:
        return {path: x.shape for path, x in self.outputs.items() if isinstance(x, torch.Tensor)}


@dataclass(kw_only=True)
class ParallelRun(Run):
    gpus: int
    call: Call
    repairer: Repairer
    parts: dict[str, list[Any]] = field(default_factory=dict)  # each replica's, by path
    matches: dict[str, Match] = field(default_factory=dict)
    resized: set[str] = field(default_factory=set)  # containers with other items than one device's
    rows: list[int] = field(default_factory=list)  # of each replica

    @property
    def distance(self) -> int:
        """How far the result is from the single-device one; 0 if every output is explained."""
        return CRASHED if self.error else sum(found.distance for found in self.matches.values())

    @property
    def fits(self) -> bool:
        return self.misfit == Misfit(distance=0, full_size=0)

    @property
    def misfit(self) -> Misfit:
        arrays = (
            m for m in self.matches.values() if m.rebuilt is not None and m.rebuilt.numel() > 1
        )
        return Misfit(self.distance, sum(m.how in ("repeated", "sum", "mean") for m in arrays))

    def behaves_like(self, other: "ParallelRun") -> bool:
        if self.error or other.error:
            return _crash(self) == _crash(other)
        return close(self.parts, other.parts) and close(_state(self), _state(other))


def _state(run: ParallelRun) -> dict[str, Any]:
    return {path: change.after for path, change in run.changes.items()}


def _crash(run: ParallelRun) -> object:
    errors: dict[Any, Any] = run.call.errors or {None: run.error}
    return {index: (type(error), str(error)) for index, error in errors.items()}
