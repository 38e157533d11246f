"""Find the operation at which a replica stops computing its rows of the single-device result."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from dp_lessons.diagnosis.compare import close, gap
from dp_lessons.diagnosis.probe import Step
from dp_lessons.diagnosis.runs import ParallelRun, Run
from dp_lessons.tracing.values import has_numbers


@dataclass
class Divergence:
    """An operation that was given its share of the right tensors and made a wrong one.

    "mixes": it combines rows. "shard": it was given a number that depends on the shard.
    "foreign": it drew random numbers, or one of its tensors came from outside torch.
    """

    step: Step
    why: Literal["mixes", "shard", "foreign"]


def divergences(reference: Run, run: ParallelRun) -> list[Divergence]:
    """Follow each wrong output back through two logged runs."""
    twins = dict(_keyed(reference.probes[0].steps))
    found: dict[object, Divergence] = {}
    for index, probe in run.probes.items():
        twin_of = {step: twins.get(key) for key, step in _keyed(probe.steps)}
        rows = sum(run.rows[:index]), run.rows[index], sum(run.rows)
        wrong = [
            run.parts[p][index] for p, m in run.matches.items() if m.distance and p in run.parts
        ]
        pending = [probe.writer[id(part)] for part in wrong if id(part) in probe.writer]
        seen = set(pending)
        while pending:
            step = pending.pop()
            twin = twin_of[step]
            aligned = twin is not None and len(twin.operands) == len(step.operands)
            if twin and _all_agree(step.results, twin.results, rows):
                continue
            sources = [
                source
                for source in step.sources
                if source
                and not ((t := twin_of[source]) and _all_agree(source.results, t.results, rows))
            ]
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
            if twin and aligned and not sources:
                divergence = Divergence(step, _why(step, twin, rows))
                found.setdefault((step.layer, step.site, step.name), divergence)
    return sorted(found.values(), key=lambda divergence: divergence.why != "mixes")


def _keyed(steps: list[Step]) -> Iterator[tuple[object, Step]]:
    """Each step under a key that its twin in another run has too."""
    times: Counter[object] = Counter()
    for step in steps:
        key = step.layer, step.site, step.name
        times[key] += 1
        yield (key, times[key]), step


def _why(
    step: Step, twin: Step, rows: tuple[int, int, int]
) -> Literal["mixes", "shard", "foreign"]:
    # An operation in place has overwritten its operand, which says nothing about its input.
    pairs = [
        (ours, theirs)
        for ours, theirs, source in zip(step.operands, twin.operands, step.sources, strict=True)
        if source is None and not any(ours is result for result in step.results)
    ]
    if step.random or not all(_agrees(ours, theirs, rows) for ours, theirs in pairs):
        return "foreign"
    sharded = any(a.shape != b.shape for a, b in zip(step.operands, twin.operands, strict=True))
    return "mixes" if sharded and step.numbers == twin.numbers else "shard"


def _all_agree(
    ours: list[torch.Tensor], theirs: list[torch.Tensor], rows: tuple[int, int, int]
) -> bool:
    return all(_agrees(a, b, rows) for a, b in zip(ours, theirs, strict=False))


def _agrees(part: torch.Tensor, whole: torch.Tensor, rows: tuple[int, int, int]) -> bool:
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
        candidate.shape == part.shape and (close(part, candidate) or gap(part, candidate) < 1e-3)
        for candidate in candidates
    )
