"""Find the operation at which a replica stops computing its rows of the single-device result."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

import torch

from dp_lessons.diagnosis.compare import close, gap
from dp_lessons.introspect.values import has_numbers
from .probe import Operation
from .runs import ParallelRun, Run

Why = Literal["mixes", "shard", "foreign", "reduces"]
Rows = tuple[int, int, int]  # a replica's first row, its number of rows, and the whole batch's


@dataclass
class Divergence:
    """An operation that was given its share of the right tensors and made a wrong one.

    "mixes": it combines rows. "shard": it was given a number that depends on the shard.
    "foreign": it drew random numbers, or its data came from outside torch.
    "reduces": it is the final reduction to a scalar result.
    """

    step: Operation
    why: Why
    is_statistic: bool  # its result has no batch axis


def divergences(reference: Run, run: ParallelRun) -> list[Divergence]:
    """Follow each wrong output back through two logged runs. The most telling come first."""
    twins = dict(_keyed(reference.probes[0].steps))
    wrong = [run.parts.get(path) for path, found in run.matches.items() if found.distance]
    found: dict[object, Divergence] = {}
    for index, probe in run.probes.items():
        twin_of = {step: twins.get(key) for key, step in _keyed(probe.steps)}
        last = [probe.writer.get(id(parts[index])) for parts in wrong if parts]
        rows = sum(run.rows[:index]), run.rows[index], sum(run.rows)
        for divergence in _follow([step for step in last if step], twin_of, rows):
            step = divergence.step
            found.setdefault((step.layer, step.site, step.name), divergence)
    return sorted(found.values(), key=lambda divergence: get_args(Why).index(divergence.why))


def _follow(
    last: list[Operation], twin_of: dict[Operation, Operation | None], rows: Rows
) -> Iterator[Divergence]:
    @cache
    def is_wrong(step: Operation) -> bool:
        twin = twin_of[step]
        pairs = zip(step.values, twin.values, strict=False) if twin else None
        return pairs is None or not all(_agrees(ours, theirs, rows) for ours, theirs in pairs)

    pending, seen = [(step, True) for step in last if is_wrong(step)], set(last)
    while pending:
        step, only_scalars = pending.pop()
        only_scalars &= step.results[0].numel() == 1
        sources = [source for source in step.sources if source and is_wrong(source)]
        pending += [(source, only_scalars) for source in sources if source not in seen]
        seen.update(sources)
        twin = twin_of[step]
        if twin and len(twin.operands) == len(step.operands) and not sources:
            why = _why(step, twin, rows)
            is_statistic = step.results[0].shape == twin.results[0].shape
            yield Divergence(
                step, "reduces" if only_scalars and why == "mixes" else why, is_statistic
            )


def _keyed(steps: list[Operation]) -> Iterator[tuple[object, Operation]]:
    """Each step under a key that its twin in another run has too."""
    times: Counter[object] = Counter()
    for step in steps:
        key = step.layer, step.site, step.name
        times[key] += 1
        yield (key, times[key]), step


def _why(step: Operation, twin: Operation, rows: Rows) -> Why:
    # An operation in place has overwritten its operand, which says nothing about its input.
    unlogged = [
        (ours, theirs)
        for ours, theirs, source in zip(step.operands, twin.operands, step.sources, strict=True)
        if source is None and not any(ours is result for result in step.results)
    ]
    if (
        step.foreign
        or step.name.startswith("lift_fresh")
        or not all(_agrees(ours, theirs, rows) for ours, theirs in unlogged)
    ):
        return "foreign"
    if step.name.startswith("new_") or step.name.endswith("_like"):
        return "shard"  # its operand gives only a device or a shape
    sharded = any(a.shape != b.shape for a, b in zip(step.operands, twin.operands, strict=True))
    return "mixes" if sharded and step.numbers == twin.numbers else "shard"


def _agrees(part: torch.Tensor, whole: torch.Tensor, rows: Rows) -> bool:
    """Whether `part` is all of `whole`, or this replica's rows of it along some axis."""
    start, size, total = rows
    if not (has_numbers(part) and has_numbers(whole)):
        return True
    whole = whole.detach()
    candidates = [whole]
    for axis, extent in enumerate(whole.shape):
        if total and extent and extent % total == 0:
            # The batch may have been flattened with another axis, on either side of it.
            for shape, inner in (((total, -1), 0), ((-1, total), 1)):
                own = whole.unflatten(axis, shape).narrow(axis + inner, start, size)
                if own.numel() == part.numel():
                    candidates.append(own.flatten(axis, axis + 1))
    return any(
        candidate.shape == part.shape and (close(part, candidate) or gap(part, candidate) < 1e-4)
        for candidate in candidates
    )
