"""Explain what gather made of the replicas' results, and what backward made of the gradients."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch
from torch import nn

from dp_lessons.diagnosis.compare import Match, dense, gap, gradient_gaps, nodes, structure_gaps
from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.kinds import Severity
from dp_lessons.diagnosis.phrases import quote, shapes, shown
from dp_lessons.introspect.source_lines import error_site
from dp_lessons.introspect.values import describe, length
from dp_lessons.render.wording import listing
from dp_lessons.tracing.data_parallel.outputs import aligned, problem
from ..experiments.runs import ParallelRun, Run
from ..experiments.series import Experiments

_MOST_OUTPUTS_PAIRED = 8
_STOCK_GATHER = nn.DataParallel.gather


def symptom(reference: Run, run: ParallelRun) -> str:
    """One sentence on how a run differs from the single-device one."""
    where = f"On {run.gpus} GPUs"
    if run.call.errors:
        index, error = min(run.call.errors.items())
        return f"{where}, replica {index} raises {quote(error)}."
    if run.error:
        return f"{where}, {run.call.stage} raises {quote(run.error)}."
    for path, found in run.matches.items():
        if found.distance or (run.misfit.full_size and found.how in ("repeated", "sum", "mean")):
            return f"{where}, {difference(path, reference, run)}."
    if missed := [path for path in reference.changes if path not in run.changes]:
        return f"{where}, `{missed[0]}` is not updated."
    return f"{where}, the replicas compute something else."


def difference(path: str, reference: Run, run: ParallelRun) -> str:
    expected, actual = reference.outputs[path], run.outputs.get(path)
    whole = tuple(expected.shape)
    parts = run.parts.get(path)
    if parts and expected.numel() == 1:
        return f"`{path}` is {listing(map(shown, parts))} where one device gives {shown(expected)}"
    if not isinstance(actual, torch.Tensor):
        got = shapes(parts) if parts else "missing"
        return f"the replicas' `{path}` is {got} where one device gives {whole}"
    if actual.shape != expected.shape:
        return f"`{path}` has shape {tuple(actual.shape)} where one device gives {whole}"
    largest = (dense(actual).cpu().double() - dense(expected).cpu().double()).abs().max()
    return f"`{path}` differs from one device's by up to {float(largest):.2g}"


def is_slight(reference: Run, run: ParallelRun) -> bool:
    """Whether the outputs differ so little that rounding might be the cause."""
    if run.error or any(found.how == "shape" for found in run.matches.values()):
        return False
    for path, found in run.matches.items():
        expected, actual = reference.outputs[path], run.outputs.get(path)
        comparable = isinstance(actual, torch.Tensor) and actual.shape == expected.shape
        if found.distance and comparable and expected.is_floating_point():
            assert isinstance(actual, torch.Tensor)
            if gap(actual, expected) > 0.05 and float(expected.detach().abs().max()) > 1e-4:
                return False
    return True


def gather_findings(reference: Run, run: ParallelRun) -> Iterator[Finding]:
    if not run.call.results:
        return
    returned = dict(aligned(run.call.results))
    for path, error in run.repairer.refused.items():
        if path not in run.resized and (
            found := _refused(path, returned.get(path), error, run.call.dim)
        ):
            yield found
    if not run.error and type(run.call.wrapped).gather is _STOCK_GATHER:
        whole = not run.repairer.refused
        expected = {path: x for path, x in reference.nodes.items() if whole or path in run.nodes}
        for path, text in structure_gaps(run.nodes, expected):
            # If the replicas' own tensors differ so, gather is not the cause.
            joined = run.nodes.get(path), reference.nodes[path]
            if path not in run.resized and not all(isinstance(x, torch.Tensor) for x in joined):
                yield finding("ungatherable-output", path, f"After the gather, {text}.")
    for path in run.resized:
        each, single = shapes(_at(run, path)), shown(reference.nodes.get(path))
        evidence = (
            f"Gather joins `{path}` item by item. The replicas return {each}; one device, {single}."
        )
        fix = "Return padded tensors with the batch on dim 0, and make the list after the gather."
        yield finding("ungatherable-output", path, evidence, fix=fix)
    for path, matched in run.matches.items():
        if found := _misjoined(path, matched, reference, run):
            yield found


def _at(run: ParallelRun, path: str) -> list[Any]:
    return [next((v for p, v, _ in nodes(part) if p == path), None) for part in run.call.results]


def _refused(path: str, parts: list[Any] | None, error: Exception, dim: int) -> Finding | None:
    trouble, raised = problem(parts, dim) if parts else None, f"gather raises {quote(error)}"
    if trouble == "shapes":
        return None  # why the shapes differ is a finding of its own
    if trouble == "cpu":
        return finding("cpu-output", path, f"`{path}` is on the CPU, and {raised}.")
    evidence = f"For the container of `{path}`, {raised}."
    if parts:
        evidence = f"The replicas return {shapes(parts)} for `{path}`, and {raised}."
    return finding("ungatherable-output", path, evidence)


def _misjoined(path: str, matched: Match, reference: Run, run: ParallelRun) -> Finding | None:
    expected, parts = reference.outputs[path], run.parts.get(path, [])
    whole = tuple(expected.shape)
    if matched.how == "axis" and matched.axis != run.call.dim % expected.dim():
        if matched.axis == run.repairer.repairs.plan.axis:
            return None  # the whole model is time-first, which is reported for its input
        evidence = (
            f"`{path}` has its batch on dim {matched.axis}, but gather joins the replicas' "
            f"{shapes(parts)} along dim {run.call.dim}. One device gives {whole}."
        )
        return finding("output-batch-axis", path, evidence)
    if matched.how == "padded":
        evidence = (
            f"The replicas return {shapes(parts)} for `{path}`, each sized to fit its own shard. "
            f"One device gives {whole}."
        )
        return finding("ragged-output", path, evidence)
    if matched.how == "repeated":
        evidence = f"Every replica returns the same `{path}` ({describe(expected).brief})"
        return finding("repeated-output", path, f"{evidence}, so you get {len(parts)} copies.")
    is_scalar = matched.how == "values" and expected.numel() == 1
    if len(parts) > 1 and (matched.how in ("sum", "mean", "summary") or is_scalar):
        return _reduced(path, matched, reference, run)
    return None


def _reduced(path: str, matched: Match, reference: Run, run: ParallelRun) -> Finding:
    expected, parts = reference.outputs[path], run.parts[path]
    evidence = (
        f"`{path}` is {shown(expected)} on one device, but {listing(map(shown, parts))} on "
        f"{len(parts)} GPUs, from shards of {listing(run.rows)} rows."
    )
    gathered = run.outputs.get(path)
    if isinstance(gathered, torch.Tensor) and expected.dim() == 0:
        evidence += f" Gather makes a tensor of shape {tuple(gathered.shape)} of these scalars."
    if matched.how == "sum" and (length(expected, run.call.dim) or 0) > 1:
        evidence = (
            f"`{path}` holds sums over the whole batch. The replicas return {shapes(parts)}, "
            f"partial sums that add up to one device's {tuple(expected.shape)}, but gather puts "
            "them one after another."
        )
        fix = "Add the replicas' parts up after the gather, or return rows and sum them there."
        return finding("mixes-samples", path, evidence, fix=fix)
    if matched.how == "sum":
        evidence += " Their sum is the single-device value."
    elif matched.how == "mean" and len(set(run.rows)) > 1:
        plain = torch.stack([part.detach().cpu() for part in parts]).mean(0)
        evidence += f" The shards are uneven, so their plain mean, {shown(plain)}, is biased."
    elif matched.how == "mean":
        evidence += " Their mean is right only while the shards are even."
    elif matched.how == "values":
        evidence += " Neither their sum nor their mean, even weighted by rows, gives that value."
        return finding("scalar-output", path, evidence, severity="error")
    # A sum with an axis of size 1, or sums and means beside their counts, are meant to be joined.
    counted = any(
        other != path and found.how == "sum" and not reference.outputs[other].requires_grad
        for other, found in run.matches.items()
    )
    is_count = matched.how == "sum" and not expected.requires_grad and len(run.matches) > 1
    meant = counted or is_count or (matched.how == "sum" and expected.dim() > 0)
    return finding("scalar-output", path, evidence, severity="note" if meant else None)


def gradient_findings(
    experiments: Experiments, reference: Run, run: ParallelRun, compare: bool
) -> Iterator[Finding]:
    if run.backward_error and not reference.backward_error:
        evidence = f"On {run.gpus} GPUs, backward raises {quote(run.backward_error)}."
        yield finding("unexplained", "backward", evidence, error_site(run.backward_error))
    if reference.gradients is None or run.gradients is None:
        return
    for path, expected in reference.gradients.items():
        actual = run.gradients.get(path)
        is_parameter = isinstance(run.stand_ins.trainable.get(path), nn.Parameter)
        if expected is None and actual is not None and is_parameter and not dense(actual).any():
            evidence = f"`{path}.grad` is None on one device, and all zeros on {run.gpus} GPUs."
            severity: Severity | None = (
                "note" if reference.random else None
            )  # layers may be dropped
            if not experiments.subject.module.training:  # freezing it might break training
                training = experiments.reference(replace(run.repairer.repairs, training=True))
                if (training.gradients or {}).get(path) is not None:
                    continue
                severity = severity if training.gradients else "note"
            yield finding("unused-parameter", path, evidence, severity=severity)
    if compare and (gaps := gradient_gaps(run.gradients, reference.gradients)):
        path = max(gaps, key=gaps.__getitem__)
        others = f", and {len(gaps) - 1} more differ too" if len(gaps) > 1 else ""
        evidence = (
            f"The outputs agree, but on {run.gpus} GPUs the gradient of `{path}` differs from one "
            f"device's by {gaps[path]:.0%} of its size{others}."
        )
        yield finding("unexplained", path, evidence)


def linked_outputs(reference: Run, run: ParallelRun) -> Iterator[Finding]:
    """Note one pair of outputs of which the first is computed from the second."""
    outputs = {
        path: value
        for path, value in reference.outputs.items()
        if isinstance(value, torch.Tensor) and value.grad_fn is not None
    }
    if len(outputs) < 2:
        return
    paths = list(outputs)[:_MOST_OUTPUTS_PAIRED]
    upstream = {path: _upstream(outputs[path].grad_fn) for path in paths}
    for later, earlier in permutations(paths, 2):
        first, second = (
            getattr(run.outputs.get(path), "grad_fn", None) for path in (earlier, later)
        )
        if (
            outputs[earlier].grad_fn in upstream[later]
            and second
            and first not in _upstream(second)
        ):
            evidence = (
                f"On one device, `{later}` is computed from `{earlier}`. After the gather, "
                f"`{earlier}` is not in its graph."
            )
            yield finding("gradient-between-outputs", earlier, evidence)
            return


def _upstream(last: Any) -> set[Any]:
    seen: set[Any] = set()
    pending: list[Any] = [last]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return seen
