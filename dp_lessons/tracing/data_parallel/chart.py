"""Choose what to show of a trace: the rows that matter, and a count of the rest.

The text form and the picture both lay out this one chart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from dp_lessons.introspect.values import Value
from dp_lessons.render.wording import count
from .call_records import STAGES, Argument, CallRecord, Holding, Member, Stage, Write

MOST_ROWS = 5  # in one stage
Tone = Literal["own", "shared", "absent", "fault", "raised"]


@dataclass(frozen=True)
class Box:
    """What one GPU has of a row. `part` is its span of a split tensor: start, stop, total."""

    text: str
    detail: str = ""
    tone: Tone = "own"
    part: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Row:
    """A name with a cell for each GPU, or with one cell across all of them."""

    name: str
    detail: str
    cells: tuple[Box | None, ...] = ()
    across: Box | None = None
    faulty: bool = False
    joins: bool = False  # the lanes above flow into this row


@dataclass(frozen=True)
class Band:
    stage: Stage
    caption: str
    rows: list[Row] = field(default_factory=list)
    remark: str = ""  # how many rows were left out, or why there are none


@dataclass(frozen=True)
class Chart:
    title: str
    faults: list[str]
    lanes: tuple[str, ...]
    bands: list[Band]


def chart(trace: CallRecord) -> Chart:
    lanes = trace.devices or ("no GPU",)
    captions = {
        "scatter": f"split on dim {trace.dim}",
        "replicate": "copy the model",
        "apply": "run forward",
        "gather": "join results",
    }
    makers = {
        "scatter": _scatter_rows,
        "replicate": _replicate_rows,
        "apply": _apply_rows,
        "gather": _gather_rows,
    }
    bands = []
    for stage in STAGES:
        failed = list(_failure_rows(trace, stage))
        if reason := _why_skipped(trace, stage):
            bands.append(Band(stage, captions[stage], remark=reason))
            continue
        rows, remark = _select([_marked(trace, stage, row) for row in makers[stage](trace)], stage)
        if stage == "gather":
            rows = [shown for row in rows for shown in _with_result(trace, row)]
        if not rows and not failed:
            remark = "no parameters or buffers to copy" if stage == "replicate" else "nothing"
        bands.append(Band(stage, captions[stage], rows + failed, remark))
    where = count(len(trace.devices), "GPU") if trace.devices else "no GPU"
    return Chart(f"{trace.module} under DataParallel on {where}", _headlines(trace), lanes, bands)


def _headlines(trace: CallRecord) -> list[str]:
    """One sentence for each sort of fault; faults that read alike but for the path count as one."""
    alike: dict[tuple[str, str], list[str]] = {}
    first: dict[tuple[str, str], str] = {}
    for mark in trace.marks:
        key: tuple[str, str] = mark.stage, mark.text.replace(mark.path, "")
        alike.setdefault(key, []).append(mark.path)
        first.setdefault(key, mark.text)
    lines = []
    for key, (_, *others) in alike.items():
        names = others if len(others) <= 3 else [*others[:2], f"{len(others) - 2} more"]
        lines.append(first[key] + (f" Likewise {', '.join(names)}." if names else ""))
    if len(lines) > 3:
        lines[2:] = [f"{len(lines) - 2} more faults are in the trace's .marks."]
    if not lines and trace.failures:
        failure = trace.failures[0]
        who = failure.stage if failure.replica is None else f"Replica {failure.replica}"
        lines = [f"{who.capitalize()} raised {failure.type}."]
    return lines


def _why_skipped(trace: CallRecord, stage: Stage) -> str:
    if not trace.devices and stage != "apply":
        return "skipped: with no GPU, DataParallel just calls the module"
    if trace.failures:
        failed = trace.failures[0].stage
        scattered = any(argument.received for argument in trace.arguments)
        if STAGES.index(stage) > STAGES.index(failed) or (
            stage == "scatter" and failed == "replicate" and not scattered
        ):
            return "not reached"
        if stage == failed:
            return ""
    if len(trace.devices) == 1 and stage in ("replicate", "gather"):
        return "skipped: with one GPU, DataParallel calls the module itself"
    return ""


def _marked(trace: CallRecord, stage: Stage, row: Row) -> Row:
    mark = next((m for m in trace.marks if (m.stage, m.path) == (stage, row.name)), None)
    if mark is None:
        return row
    lanes = mark.replicas or range(trace.replicas or len(row.cells))
    cells = tuple(
        replace(cell, tone="fault") if cell and lane in lanes else cell
        for lane, cell in enumerate(row.cells)
    )
    across = row.across and replace(row.across, tone="fault")
    return replace(row, cells=cells, across=across, faulty=True)


def _select(rows: list[Row], stage: Stage) -> tuple[list[Row], str]:
    """Keep the first row for context, then the faulty ones, then others while there is room."""
    room = MOST_ROWS - 2 if stage in ("apply", "gather") else MOST_ROWS
    room = max(room, min(MOST_ROWS, sum(row.faulty for row in rows[1:]) + 1))
    ranked = sorted(range(len(rows)), key=lambda index: (index > 0, not rows[index].faulty))
    hidden = [rows[index] for index in ranked[room:]]
    noun = {"scatter": "argument", "replicate": "attribute", "apply": "write", "gather": "output"}
    remark = f"and {count(len(hidden), 'more ' + noun[stage])}" if hidden else ""
    if faulty := sum(row.faulty for row in hidden):
        remark += f", {faulty} of them faulty"
    return [rows[index] for index in sorted(ranked[:room])], remark


def _placed(value: Value) -> str:
    return f"{value.brief} on {value.device}" if value.device else value.brief


def _scatter_rows(trace: CallRecord) -> Iterator[Row]:
    for argument in trace.arguments:
        cells = tuple(_pieces(trace, argument))
        across = None if cells else Box("not scattered", tone="absent")
        yield Row(argument.path, _placed(argument.value), cells, across)


def _pieces(trace: CallRecord, argument: Argument) -> Iterator[Box | None]:
    start = 0
    for piece in argument.received:
        if piece is None:
            yield Box("nothing", tone="absent")
        elif argument.fate != "split" or not piece.shape or not argument.value.shape:
            yield Box(piece.brief, "not split", "shared")
        else:
            stop, total = start + piece.shape[trace.dim], argument.value.shape[trace.dim]
            if stop > total or stop == start:  # an overridden scatter handed out copies
                yield Box(piece.brief)
            else:
                yield Box(piece.brief, _span(trace.dim, start, stop), part=(start, stop, total))
            start = stop
    if argument.received:
        for spare in range(len(trace.devices) - len(argument.received)):
            if argument.dropped_rows and not spare:
                yield Box(
                    "dropped", _span(trace.dim, start, start + argument.dropped_rows), "absent"
                )
            else:
                yield Box("idle", tone="absent")


def _span(dim: int, start: int, stop: int) -> str:
    """As a slice, since the axis may hold time steps or layers rather than rows."""
    before, after = (":, " * dim, "") if dim >= 0 else ("..., ", ", :" * (-1 - dim))
    return f"slice [{before}{start}:{stop}{after}]"


def _replicate_rows(trace: CallRecord) -> Iterator[Row]:
    marked = {mark.path for mark in trace.marks if mark.stage == "replicate"}
    for kind in ("parameter", "buffer"):
        group = [m for m in trace.members if m.kind == kind and m.path not in marked]
        if group and trace.replicas:
            names = ", ".join(member.path for member in group[:6])
            names = names if len(names) <= 32 else f"{group[0].path}, …"
            cells = tuple(_holding(group[0], held) for held in group[0].held)
            yield Row(count(len(group), kind), names, cells)
    for member in trace.members:
        if member.path in marked or (member.held and member.kind not in ("parameter", "buffer")):
            cells = tuple(_holding(member, held) for held in member.held)
            across = None if cells or member.path not in marked else Box("no copy was made")
            yield Row(member.path, _placed(member.value), cells, across)


def _holding(member: Member, held: Holding | None) -> Box:
    if held is None:
        return Box("missing", "not copied", "absent")
    if member.kind == "link":
        return Box("the original's", f"weights on {held.device}", "shared")
    if held.fate == "left behind":
        return Box("left behind", f"on {held.device}", "absent")
    if held.fate == "shared":
        return Box("shared", "with the original", "shared")
    return Box("copied", f"to {held.device}")


def _apply_rows(trace: CallRecord) -> Iterator[Row]:
    for write in trace.writes:
        yield _write_row(write)
    if not trace.writes and not any(failure.stage == "apply" for failure in trace.failures):
        yield Row("forward", "", (Box("ran, no writes"),) * max(trace.replicas, 1))


def _write_row(write: Write) -> Row:
    if write.how == "shared":
        cell = Box(f"now {_placed(write.after)}", "one object for all replicas", "shared")
        return Row(write.path, f"was {write.before.brief}", across=cell)
    cells, verb = [], "set to" if write.how == "assigned" else "became"
    for index, value in enumerate(write.written):
        if value is None:
            cells.append(Box("unchanged", tone="absent"))
        elif write.survived and index == 0:
            cells.append(Box("kept", f"{verb} {value.text}", "shared"))
        else:
            cells.append(Box("lost", f"{verb} {value.text}", "absent"))
    state = "now" if write.survived else "still"
    return Row(write.path, f"original: {state} {write.after.text}", tuple(cells))


def _gather_rows(trace: CallRecord) -> Iterator[Row]:
    for output in trace.outputs:
        cells = tuple(Box(part.brief, _where(part)) if part else None for part in output.returned)
        yield Row(output.path, "from each replica", cells)


def _where(value: Value) -> str:
    return f"on {value.device}" if value.device else ""


def _with_result(trace: CallRecord, row: Row) -> Sequence[Row]:
    gathered = next(output.gathered for output in trace.outputs if output.path == row.name)
    if gathered is None:
        return [row]
    cell = Box(_placed(gathered), tone="fault" if row.faulty else "own")
    return [row, Row("", "returned to you", across=cell, joins=True)]


def _failure_rows(trace: CallRecord, stage: Stage) -> Iterator[Row]:
    failed = [failure for failure in trace.failures if failure.stage == stage]
    if not failed:
        return
    first = failed[0]
    if first.replica is not None:
        raised = {failure.replica: Box(failure.type, tone="raised") for failure in failed}
        cells = tuple(raised.get(index, Box("ran")) for index in range(trace.replicas))
        yield Row("forward", "", cells)
    for failure in list({failure.type: failure for failure in reversed(failed)}.values())[::-1][:2]:
        code = f"{failure.site.short}:  {failure.site.code}" if failure.site else ""
        who = stage if failure.replica is None else f"replica {failure.replica}"
        yield Row("", f"{who} raised", across=Box(str(failure), code, "raised"))
