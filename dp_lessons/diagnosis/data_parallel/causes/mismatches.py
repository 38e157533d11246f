"""Explain outputs that stay wrong after every repair."""

from collections.abc import Iterator
from typing import Any

import torch

from dp_lessons.diagnosis.compare import close
from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.render.wording import listing
from ..experiments.divergence import Divergence, divergences
from ..experiments.repairs import Repairs
from ..experiments.runs import ParallelRun
from ..experiments.series import Experiments
from .outputs import symptom


def locate(experiments: Experiments, gpus: int, repairs: Repairs) -> list[Divergence]:
    run = experiments.parallel(gpus, repairs, log=True)
    return [] if run.error else divergences(experiments.alone(repairs, log=True), run)


def explain(experiments: Experiments, run: ParallelRun) -> Iterator[Finding]:
    repairs = run.repairer.repairs
    reference = experiments.reference(repairs)
    wrong = [path for path, found in run.matches.items() if found.distance]
    path, effect = wrong[0], symptom(reference, run)
    found = locate(experiments, run.gpus, repairs)
    if reference.random or not close(experiments.alone(repairs).outputs, reference.outputs):
        found = [divergence for divergence in found if divergence.why == "mixes"]
        if not found and all(run.matches[path].how == "values" for path in wrong):
            yield finding("random-output", path, f"`{path}` depends on random numbers.")
            return
    elif not _replicas_are_faithful(experiments, run):
        yield finding("unexplained", path, effect)
        return
    if 1 in run.rows and any(map(_lost_an_axis, run.parts.values())):
        yield finding("shard-too-small", path, effect, found[0].step.site if found else None)
    elif not found or found[0].why == "foreign":
        cause = "One device gives the same wrong result when it is given one shard alone."
        yield finding("shard-dependent", path, f"{effect} {cause}")
    else:
        for divergence in found:
            # Batch statistics and final reductions have findings of their own.
            if divergence.why == found[0].why != "reduces" and divergence.step.name != "batch_norm":
                yield _at_step(divergence, run, path, effect)


def _at_step(divergence: Divergence, run: ParallelRun, output: str, effect: str) -> Finding:
    step = divergence.step
    where = f"`{step.name.strip('_')}`" + (f" in `{step.layer}`" if step.layer else "")
    if divergence.why == "mixes":
        kind = "mixes-samples"
        cause = f"combines all {sum(run.rows)} rows, but the replicas have {listing(run.rows)}"
    else:
        kind, cause = "shard-dependent", "is given a number that depends on the shard"
    return finding(kind, step.layer or output, f"{where} {cause}. {effect}", step.site)


def _replicas_are_faithful(experiments: Experiments, run: ParallelRun) -> bool:
    """Whether each replica returned what the original returns for the same shard."""
    for index in range(len(run.call.replicas)):
        alone = experiments.on_shard(run, index)
        own = {path: parts[index] for path, parts in run.parts.items()}
        if alone.error or not all(close(own[path], alone.outputs.get(path)) for path in own):
            return False
    return True


def _lost_an_axis(parts: list[Any]) -> bool:
    """Whether one replica's output has fewer axes, as after `squeeze()` of a single row."""
    return len({part.dim() for part in parts if isinstance(part, torch.Tensor)}) > 1
