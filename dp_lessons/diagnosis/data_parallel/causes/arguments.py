"""Other ways to hand out the arguments, and what it means when one of them works."""

from collections.abc import Iterator
from itertools import chain, islice, product
from typing import Any

import torch

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.diagnosis.phrases import shapes, shown
from dp_lessons.introspect.source_lines import Site
from dp_lessons.introspect.values import (
    argument_leaves,
    entries,
    length,
    named_arguments,
    tensors_in,
)
from dp_lessons.render.wording import count
from ..experiments.repairs import Share, SplitPlan, field_lengths, sample_count
from ..experiments.runs import ParallelRun, Subject

PLANS_FOR_EACH_BATCH_SIZE, MOST_PLANS = 16, 40


def parts_of(subject: Subject) -> dict[str, Any]:
    """The arguments and everything in their tuples, lists and dicts, by path."""
    found = {}
    pending = list(named_arguments(subject.module, subject.args, subject.kwargs).items())
    while pending:
        path, value = pending.pop(0)
        found[path] = value
        pending[:0] = [(path + label, item) for label, item in entries(value)]
    return found


def plans(subject: Subject) -> Iterator[SplitPlan]:
    """Plans to try, likeliest first. The first takes the first tensor's rows as the batch."""
    tried: list[SplitPlan] = []
    first = next((p for p, part in parts_of(subject).items() if length(part, subject.dim)), "")
    for batch, axis in _batch_sizes(subject):
        for shares in islice(_variants(subject, batch, axis), PLANS_FOR_EACH_BATCH_SIZE):
            lead = shares.get(first, subject.dim)
            plan = SplitPlan(batch, shares, lead if isinstance(lead, int) else subject.dim)
            if shares and plan not in tried and len(tried) < MOST_PLANS:
                tried.append(plan)
                yield plan


def _batch_sizes(subject: Subject) -> list[tuple[int, int]]:
    """Guesses at the number of samples, each with the axis on which they lie."""
    parts = parts_of(subject).values()
    tensors = [part for part in parts if length(part, subject.dim)]
    guesses = [(tensor.size(subject.dim), subject.dim) for tensor in tensors[:1]]
    guesses += [(len(part), subject.dim) for part in parts if isinstance(part, list)]
    for tensor in tensors[:1]:
        # The last axis of a floating-point input holds features, not samples.
        axes = range(min(2, tensor.dim() - tensor.is_floating_point()))
        guesses += [(tensor.size(axis), axis) for axis in axes]
    guesses += [(tensor.size(subject.dim), subject.dim) for tensor in tensors]
    guesses += [(size, subject.dim) for part in parts for size in field_lengths(part)]
    return [guess for guess in dict.fromkeys(guesses) if guess[0] > 1][:6]


def _variants(subject: Subject, batch: int, axis: int) -> Iterator[dict[str, Share]]:
    options: dict[str, list[Share | None]] = {}
    for path, value in parts_of(subject).items():
        if choices := _choices(value, batch, axis, subject.dim):
            options[path] = choices
    likeliest = {path: choices[0] for path, choices in options.items()}
    wholes = [path for path, choices in options.items() if "whole" in choices]
    changes: Iterator[dict[str, Share | None]] = chain(
        [{}, {path: "whole" for path in wholes if likeliest[path] is not None}],
        [{path: None for path in options if likeliest[path] == "samples"}],
        [dict.fromkeys(wholes[1:], "whole"), dict.fromkeys(wholes[2:], "whole")],
        ({path: other} for path in reversed(options) for other in options[path][1:]),
        (dict(zip(options, picks, strict=True)) for picks in product(*options.values())),
    )
    for change in changes:
        chosen = likeliest | change
        by_sample = tuple(f"{path}[" for path, share in chosen.items() if share == "samples")
        chosen = {path: share for path, share in chosen.items() if not path.startswith(by_sample)}
        is_split = [share != "whole" for path, share in chosen.items() if path in wholes]
        if by_sample or any(is_split):
            yield {path: share for path, share in chosen.items() if share is not None}


def _choices(value: Any, batch: int, axis: int, dim: int) -> list[Share | None]:
    """The ways to hand out one argument, likeliest first. None is the way scatter does it."""
    if isinstance(value, torch.Tensor):
        rows = length(value, dim)
        if rows is None:
            return []
        fitting = sorted(range(value.dim()), key=lambda other: other != axis)
        if value.shape == (batch, batch):  # both axes are batch axes, so try only one
            fitting = fitting[:1]
        choices: list[Share | None] = [
            None if other == dim else other for other in fitting if value.size(other) == batch
        ]
        return [*choices, "whole", *([dim] if rows > batch and rows % batch == 0 else [])]
    if sample_count(value) == batch:
        stacked = all(length(tensor, dim) == batch for tensor in tensors_in(value))
        return (
            [None, "samples"]
            if stacked and any(True for _ in tensors_in(value))
            else ["samples", None]
        )
    if type(value) is int and value == batch:
        return [None, "samples"]
    if batch in field_lengths(value):
        return ["samples", None]
    return []


def plan_findings(
    subject: Subject, repaired: ParallelRun, stock: ParallelRun, symptom: str, site: Site | None
) -> Iterator[Finding]:
    """Explain each argument that the `repaired` run handed out differently from the `stock` one."""
    parts, plan = parts_of(subject), repaired.repairer.repairs.plan
    outcome = "The result changes" if repaired.distance else "That goes away"
    for path, share in plan.shares.items():
        value = parts[path]
        pairwise = [other for other in _pairwise(subject) if other not in plan.shares]
        if share == "whole" and length(value, subject.dim) == plan.batch and pairwise:
            kind, what = "split-argument", was_split(subject, pairwise[0], stock)
            path, cure = (
                pairwise[0],
                f"each replica gets all the rows of `{path}` that it refers to",
            )
        elif share == "samples":
            kind, what = "unsplit-argument", _unsplit(path, value, plan.batch)
            cure = "each replica gets only its own samples"
        elif share == "whole":
            kind, what = "split-argument", was_split(subject, path, stock)
            cure = "each replica gets all of it"
            if length(value, subject.dim) == plan.batch:
                cure += ", so each sample's result needs all of its rows"
        elif share == subject.dim:
            kind, what = "batch-axis", was_split(subject, path, stock)
            cure = f"it is cut between its {count(plan.batch, 'sample')}"
        else:
            kind, what = "batch-axis", was_split(subject, path, stock)
            cure = f"it is split along dim {share}, of size {plan.batch}"
        evidence = f"{what} {symptom} {outcome} when {cure}."
        yield finding(kind, path, evidence, site)


def was_split(subject: Subject, path: str, run: ParallelRun) -> str:
    shards = [argument_leaves(subject.module, *shard) for shard in run.call.shards]
    pieces = [shard[path] for shard in shards if path in shard]
    into = f" into {shapes(pieces)}" if pieces else ""
    whole = tuple(parts_of(subject)[path].shape)
    return f"`{path}`, of shape {whole}, is cut along dim {subject.dim}{into}."


def unopened(subject: Subject, run: ParallelRun) -> Iterator[Finding]:
    """With no tensor to split, each replica gets every object, and repeats the whole batch."""
    if subject.batch is None and any(found.how == "repeated" for found in run.matches.values()):
        for path in closed_objects(subject):
            evidence = (
                f"Scatter does not look inside `{path}` ({shown(parts_of(subject)[path])}), so "
                f"each of {len(run.call.replicas)} replicas gets all of it, and returns the same."
            )
            yield finding("unsplit-argument", path, evidence)


def closed_objects(subject: Subject) -> list[str]:
    """The arguments that hold rows of something where scatter does not look."""
    return [
        p for p, value in parts_of(subject).items() if not entries(value) and field_lengths(value)
    ]


def _unsplit(path: str, value: Any, batch: int) -> str:
    if isinstance(value, int):
        return f"`{path}` is {value}, the size of the whole batch, on every replica."
    if next(tensors_in(value), None) is not None:
        return (
            f"`{path}` has an item for each of {batch} samples, but scatter gives every replica "
            "a slice of every item."
        )
    return f"`{path}` ({shown(value)}) covers {batch} samples, and every replica gets all of it."


def _pairwise(subject: Subject) -> list[str]:
    """Square matrices with a row and a column for each sample of another argument."""
    tensors = {p: v for p, v in parts_of(subject).items() if isinstance(v, torch.Tensor)}
    square = [path for path, value in tensors.items() if value.shape == (subject.batch,) * 2]
    return square[1:] if len(square) == len(tensors) else square  # one of them is the batch


def suspects(subject: Subject) -> list[str]:
    """Tensors whose shape alone says that scatter cuts them wrongly."""
    rows = {path: length(value, subject.dim) or 0 for path, value in parts_of(subject).items()}
    return [path for path in rows if rows[path] % (subject.batch or 1)] + _pairwise(subject)
