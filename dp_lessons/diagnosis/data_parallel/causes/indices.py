"""Finds an argument that holds row numbers of the whole batch."""

from collections.abc import Iterator

import torch

from dp_lessons.diagnosis.findings import Finding, finding
from dp_lessons.introspect.values import argument_leaves, length
from ..experiments.probe import Operation
from ..experiments.runs import Run, Subject
from .arguments import parts_of

_BY_ROW = ("getitem", "setitem", "embedding", "embedding_bag", "index_put")
_ALONG_A_DIM = ("index_select", "gather", "take_along_dim", "index_add", "index_copy", "index_fill")
# These pass indices on with their values unchanged.
_CARRYING = (
    *("getitem", "unbind", "view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "t"),
    *(
        "expand_as",
        "repeat",
        "transpose",
        "get",
        "to",
        "long",
        "int",
        "type",
        "contiguous",
        "clone",
    ),
)


def whole_batch_indices(subject: Subject, logged: Run, symptom: str) -> Iterator[Finding]:
    """`logged` is a run on one device. The argument must pick rows of a tensor that is split."""
    given = argument_leaves(subject.module, logged.stand_ins.args, logged.stand_ins.kwargs)
    split = {id(value): path for path, value in given.items() if length(value, subject.dim)}
    origins: dict[int, set[str]] = {key: {path} for key, path in split.items()}
    for step in logged.probes[0].steps:
        made_from = set().union(*(origins.get(id(operand), ()) for operand in step.operands))
        if made_from and (path := _picks_rows(step, subject, split, origins)):
            evidence = f"`{path}` picks among all rows, but a replica's start again at 0. {symptom}"
            yield finding("whole-batch-indices", path, evidence, step.site)
        origins |= {id(result): made_from for result in step.results if id(result) not in split}


def _picks_rows(
    step: Operation, subject: Subject, split: dict[int, str], origins: dict[int, set[str]]
) -> str | None:
    name = step.name.strip("_")
    along = step.numbers[:1] if name in _ALONG_A_DIM or name.startswith("scatter") else None
    if len(step.operands) < 2 or not step.operands[0].dim():
        return None
    at = {"embedding": 0, "embedding_bag": min(2, len(step.operands) - 1)}.get(name, 1)
    index, source, table = step.operands[at], step.sources[at], step.operands[1 if at == 0 else 0]
    axis = step.indexed_axis if name in _BY_ROW else None
    if along:
        axis = along[0] % table.dim()
    if axis != subject.dim or index.dtype not in (torch.int64, torch.int32):
        return None
    while id(index) not in split and source and source.name.strip("_") in _CARRYING:
        index, source = source.operands[0], source.sources[0]
    path, parts = split.get(id(index)), parts_of(subject)
    rows = {length(parts[other], axis) for other in origins.get(id(table), set()) - {path}}
    is_batch = subject.batch in rows and table.size(axis) % (subject.batch or 1) == 0
    return path if is_batch else None
