"""A trace as a table of text, one column a GPU."""

from dp_lessons.render.wording import clip
from .call_records import CallRecord
from .chart import Box, chart


def as_text(trace: CallRecord) -> str:
    shown = chart(trace)
    rows = [row for band in shown.bands for row in band.rows]
    left = min(44, max((len(text) + 2 for r in rows for text in (r.name, r.detail)), default=0))
    cells = [cell for row in rows for cell in row.cells if cell]
    lane = min(30, max([8, *(max(len(_text(cell)), len(cell.detail)) for cell in cells)]))

    def line(label: str, texts: list[str]) -> str:
        columns = [clip(label, left).ljust(left), *(clip(t, lane).ljust(lane) for t in texts)]
        return " | ".join(columns).rstrip(" |")

    lines = [shown.title, *(f"!! {fault}" for fault in shown.faults), ""]
    lines.append(line("", list(shown.lanes)))
    for band in shown.bands:
        lines.append(f"{band.stage}: {band.caption}")
        for row in band.rows:
            labels = [f"  {text}" for text in (row.name, row.detail) if text] + [""]
            if row.across:
                lines.append(f"{line(labels[0], []):{left}} | {_text(row.across)}")
                second = line(labels[1], [])
                if row.across.detail:
                    second = f"{second:{left}} | {row.across.detail}"
            else:
                lines.append(line(labels[0], [_text(cell) if cell else "" for cell in row.cells]))
                second = line(labels[1], [cell.detail if cell else "" for cell in row.cells])
            if second:
                lines.append(second)
        if band.remark:
            lines.append(f"  ({band.remark})")
    return "\n".join(lines)


def _text(cell: Box) -> str:
    return f"!! {cell.text}" if cell.tone == "fault" else cell.text
