"""Explain how the module's state after a parallel call differs from that after a plain one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from dp_lessons.diagnosis.compare import close
from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import shown
from dp_lessons.introspect.places import Place
from dp_lessons.introspect.snapshots import Change, is_keyed_by_device, shared_changes
from dp_lessons.introspect.source_lines import Site, definition
from dp_lessons.introspect.values import UNSET, identical
from dp_lessons.render.wording import clip
from ..experiments.runs import ParallelRun, Run
from ..experiments.series import Experiments


class StateComparison:
    """`values_agree` says whether the outputs did; if not, values in the state prove nothing."""

    def __init__(
        self, experiments: Experiments, reference: Run, run: ParallelRun, values_agree: bool
    ) -> None:
        self.experiments, self.values_agree = experiments, values_agree
        self.reference, self.run = reference, run

    def findings(self) -> Iterator[Finding]:
        reference, run = self.reference, self.run
        shared = shared_changes(run.changes)
        alone = shared_changes(reference.changes)
        for path, change in reference.changes.items():
            write = run.call.writes.get(path)
            if write and path not in run.changes and write.values[0] is not UNSET:
                if self._is_scratch(path):
                    self.experiments.harmless.add(path)
                else:
                    yield self._lost(path, change)
            elif change.place.registered and isinstance(change.after, torch.Tensor):
                yield from self._in_place(path, change)
            elif run.call.writes.get(path) or not _is_covered(change, shared):
                yield self._lost(path, change)
        for path, changes in shared.items():
            found = list(self._shared(path, changes, alone.get(path, [])))
            self.experiments.harmless.update([] if found else [path])
            yield from found
        yield from self._arguments()

    def _arguments(self) -> Iterator[Finding]:
        """Writes to a list, dict or object that the caller passed in."""
        ours, theirs = (
            shared_changes(
                {
                    path: change
                    for path, change in run.argument_changes.items()
                    if not (change.in_place and isinstance(change.after, torch.Tensor))
                }
            )
            for run in (self.run, self.reference)
        )
        returned = {id(value) for value in self.reference.outputs.values()}
        for path, changes in theirs.items():
            if path in ours:
                yield from self._shared(path, ours[path], changes)
            elif returned.isdisjoint(id(change.place.value) for change in changes):
                evidence = (
                    f"forward changes its argument `{path}`. Scatter gives each replica a new "
                    "container, so the caller no longer sees the change."
                )
                yield finding("lost-write", path, evidence, severity="note")

    @cached_property
    def _second_calls(self) -> tuple[Run, ParallelRun]:
        repairs = self.run.repairer.repairs
        alone = self.experiments.alone(repairs, calls=2)
        return alone, self.experiments.parallel(self.run.gpus, repairs, calls=2)

    @cached_property
    def _first_shard(self) -> Run:
        return self.experiments.on_shard(self.run, 0)

    def _is_scratch(self, path: str) -> bool:
        """Whether forward recomputes this on every call, and from nothing in the data.

        Weight norm does that with its weight. Losing such a value changes nothing.
        """
        change = self.reference.changes[path]
        if identical(change.before, change.after):
            return True
        if change.place.registered:
            return False
        if isinstance(change.after, torch.device | torch.Size | torch.dtype):
            return True
        written = self.run.call.writes[path].values
        is_size = type(change.after) is int and written == self.run.rows
        if not is_size and not all(close(value, change.after) for value in written):
            return False
        alone, parallel = self._second_calls
        again = parallel.call.writes.get(path)
        if path not in alone.assigned_at or again is None:
            return False
        second = alone.changes.get(path, change).after
        if is_size:
            return bool(second == change.after)
        return all(close(value, second) for value in again.values)

    def _lost(self, path: str, change: Change) -> Finding:
        site = self.reference.assigned_at.get(path) or _site_of(change.place)
        if isinstance(change.after, nn.Module) or (
            change.place.kind == "parameter" and not isinstance(change.before, torch.Tensor)
        ):
            evidence = (
                f"forward creates `{path}` on each replica and on every call. The original never "
                "gets it, so it is never trained."
            )
            return finding("created-in-forward", path, evidence, site)
        evidence = (
            f"One call on one device takes `{path}` from {shown(change.before)} to "
            f"{shown(change.after)}. On {self.run.gpus} GPUs it stays {shown(change.before)}."
        )
        if self._is_constant(path, change):
            evidence += (
                " Each replica works the same value out again, and two calls' results agree."
            )
            fix = "Nothing needs to change. To save the work, fill it in `__init__`."
            return finding("lost-write", path, evidence, site, "note", fix)
        return finding("lost-write", path, evidence, site)

    def _is_constant(self, path: str, change: Change) -> bool:
        """Whether this is a cache, filled once from nothing that is data, random or trained."""
        write, first = self.run.call.writes.get(path), self.reference
        if write is None or not all(close(value, change.after) for value in write.values):
            return False
        # A flag may guard other work, which would then be done again on every call.
        weights = any(other.place.kind == "parameter" for other in first.changes.values())
        if isinstance(change.after, bool) or weights or first.random:
            return False
        if self.experiments.subject.module.training:
            stepped = self.experiments.alone(replace(self.run.repairer.repairs, stepped=True))
            if not close(stepped.changes.get(path, change).after, change.after):
                return False
        alone, parallel = self._second_calls
        draws = alone.probes[0].fixed_random.draws == 2 * first.probes[0].fixed_random.draws
        once = path not in alone.changes and path not in alone.assigned_at
        return once and draws and not parallel.distance

    def _in_place(self, path: str, change: Change) -> Iterator[Finding]:
        ours = self.run.changes.get(path)
        after = ours.after if ours else change.before
        owner = path.rpartition(".")[0]
        if owner in self.reference.probes[0].normalised and path not in self.reference.assigned_at:
            return  # covered by the note on batch statistics
        if _is_noise(after, change.after):
            self.experiments.harmless.add(path)
            return
        if close(after, change.after):
            return
        evidence = (
            f"One call takes `{path}` from {shown(change.before)} to {shown(change.after)} on one "
            f"device, but to {shown(after)} on {self.run.gpus} GPUs"
        )
        site = self.reference.assigned_at.get(path) or _site_of(change.place)
        first = self._first_shard.changes.get(path)
        if close(after, first.after if first else change.before):
            kind = (
                "partial-update" if self._drops_rows(path, change, after) else "first-shard-state"
            )
            yield finding(kind, path, f"{evidence}: only replica 0's update is kept.", site)
        elif self.values_agree:
            yield finding("unexplained", path, f"{evidence}.", site)

    def _drops_rows(self, path: str, change: Change, after: torch.Tensor) -> bool:
        """Whether the update is a total or a store of rows, where an estimate would be fine."""
        write = self.run.call.writes.get(path)
        if change.place.kind != "buffer" or write is None or after.shape != change.before.shape:
            return False
        before = change.before.double()
        if not before.isfinite().all():
            return False  # a running minimum or maximum
        steps = [v.to(before.device).double() - before for v in write.values if v is not UNSET]
        expected = change.after.double() - before
        adds_up = torch.allclose(torch.stack(steps).sum(0), expected, rtol=1e-3, atol=1e-9)
        cells = sum(int(step.count_nonzero()) for step in steps)
        return len(steps) > 1 and (adds_up or int(expected.count_nonzero()) >= cells)

    def _shared(self, path: str, ours: list[Change], theirs: list[Change]) -> Iterator[Finding]:
        expected = {change.place.path: change for change in theirs}
        site = _site_of(ours[-1].place)
        is_dict = isinstance(ours[0].place.value, dict) and ours[0].in_place
        entries = [change for change in ours if change.before is UNSET] if is_dict else []
        replicas = len(self.run.call.replicas)
        one_each = (
            replicas > 1 and len(entries) == len(ours) - 1 == replicas * (len(theirs) - 1) > 0
        )
        if one_each or is_keyed_by_device(path, ours):
            evidence = f"Each of {replicas} replicas writes to `{path}` under keys of its own."
            yield finding("per-replica-entries", path, evidence, site)
            return
        for change in ours:
            other = expected.get(change.place.path)
            if is_dict and (change is ours[0] or other is None) and len(ours) == len(theirs):
                continue  # a cache with other keys; its entries are compared one by one
            wanted = other.after if other else change.before
            if not close(change.after, wanted) and (
                self.values_agree or _sized(change.after, wanted)
            ):
                evidence = (
                    f"After one call, `{clip(change.place.path, 60)}` is {shown(wanted)} on one "
                    f"device, but {shown(change.after)} on {self.run.gpus} GPUs: each of "
                    f"{replicas} replicas wrote to the same object."
                )
                yield finding("shared-write", path, evidence, site)
                return


def _is_noise(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether both are zero but for rounding, like the mean of data that was just centred."""
    return all(not value.numel() or float(value.abs().max()) < 1e-6 for value in (actual, expected))


def _sized(actual: Any, expected: Any) -> bool:
    """Whether two values differ by more than the numbers in a tensor."""
    both = isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)
    return not both or actual.shape != expected.shape


def _is_covered(change: Change, shared: dict[str, list[Change]]) -> bool:
    return any(place.path in shared for place in change.place.route())


def _site_of(place: Place) -> Site | None:
    """The hook or function through which a place is reached, or else its layer's forward."""
    for step in reversed(place.route()[:-1]):
        target = step.value.forward if isinstance(step.value, nn.Module) else step.value
        if callable(target) and (site := definition(target)):
            return site
    return None
