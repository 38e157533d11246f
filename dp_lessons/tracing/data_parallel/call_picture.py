"""A trace as a picture: one lane a GPU, running down through the four stages.

A fault has a cross, a heavy outline and bold text as well as its colour.
"""

from matplotlib.figure import Figure

from dp_lessons.render.canvas import Canvas
from dp_lessons.render.style import (
    BLUE,
    BODY,
    BOLD_CODE,
    CODE,
    FAINT,
    GREY,
    HEADING,
    INK,
    LANE,
    MARGIN,
    PAPER,
    PINK,
    RED,
    RULE,
    SKY,
    SMALL,
    SMALL_CODE,
    TITLE,
)
from dp_lessons.render.wording import clip
from .call_records import CallRecord
from .chart import Band, Box, Chart, Row, chart

# Fill, outline and text for each tone of cell.
TONES = {
    "own": (PAPER, GREY, INK),
    "shared": (SKY, BLUE, INK),
    "absent": (LANE, GREY, FAINT),
    "fault": (PINK, RED, RED),
    "raised": (PAPER, RED, RED),
}

LABELS, GAP, NARROWEST_LANE = 214, 8, 130
CELL, SHORT_CELL, SPACING = 36, 24, 5


def draw(trace: CallRecord) -> Figure:
    return _Drawing(chart(trace)).figure()


def _shorten(path: str, letters: int) -> str:
    """Cut the start of a long path: its end says most."""
    return path if len(path) <= letters else "…" + path[1 - letters :]


def _fit(text: str, letters: int) -> str:
    """Shorten a list of numbers by whole numbers, and anything else by letters."""
    while len(text) > letters and "[" in text and ", " in (kept := text.removesuffix(", …]")):
        text = kept.rpartition(", ")[0] + ", …]"
    return clip(text, letters)


class _Drawing:
    def __init__(self, shown: Chart) -> None:
        self.chart = shown
        lanes = len(shown.lanes)
        self.left = MARGIN + LABELS
        self.width = max(800, self.left + lanes * (NARROWEST_LANE + GAP) - GAP + MARGIN)
        self.span = self.width - MARGIN - self.left
        self.lane = (self.span - GAP * (lanes - 1)) / lanes
        self.canvas = Canvas(self.width)
        self.y = float(MARGIN)
        self.returned = 0  # how many lanes the last row filled

    def figure(self) -> Figure:
        self.heading()
        top = self.y
        for index, name in enumerate(self.chart.lanes):
            self.canvas.text(self.middle(index), top + 14, name, HEADING, INK, "center")
        self.y += 28
        for number, band in enumerate(self.chart.bands, 1):
            self.band(number, band)
        for index in range(len(self.chart.lanes)):
            self.canvas.box((self.start(index), top, self.lane, self.y - top), LANE, layer=0)
        return self.canvas.figure(
            self.y + MARGIN, PAPER, " ".join([f"{self.chart.title}.", *self.chart.faults])
        )

    def start(self, lane: int) -> float:
        return self.left + lane * (self.lane + GAP)

    def middle(self, lane: int) -> float:
        return self.start(lane) + self.lane / 2

    def heading(self) -> None:
        inner = self.width - 2 * MARGIN
        title = clip(self.chart.title, TITLE.letters(inner))
        self.canvas.text(MARGIN, self.y + 9, title, TITLE, INK)
        self.y += 28
        if not self.chart.faults:
            return
        top = self.y
        self.y += 7
        for fault in self.chart.faults:
            self.canvas.text(MARGIN + 10, self.y + 9, "✘", HEADING, RED)
            for line in BODY.wrap(fault, inner - 40, 3):
                self.canvas.text(MARGIN + 30, self.y + 9, line, BODY, INK)
                self.y += 19
        self.canvas.box((MARGIN, top, inner, self.y - top + 6), PINK, RED, weight=1.5)
        self.y += 16

    def band(self, number: int, band: Band) -> None:
        self.canvas.line([(MARGIN, self.y), (self.width - MARGIN, self.y)], RULE)
        title = f"{number} {band.stage}"
        self.canvas.text(MARGIN, self.y + 14, title, HEADING, BLUE if band.rows else FAINT)
        if band.rows:
            self.canvas.text(MARGIN + 96, self.y + 14.5, band.caption, SMALL, FAINT)
            lanes = {i for row in band.rows for i, cell in enumerate(row.cells) if cell}
            for lane in lanes:
                self.arrow(self.middle(lane), self.y + 6, self.y + 24)
            self.y += 27
        else:
            self.y += 5
        for row in band.rows:
            self.row(row)
        if band.remark:
            x = MARGIN + 12 if band.rows else MARGIN + 96
            self.canvas.text(x, self.y + 9, band.remark, SMALL, FAINT)
            self.y += 20
        self.y += 3

    def arrow(self, x: float, top: float, bottom: float) -> None:
        self.canvas.line([(x, top), (x, bottom - 6)], FAINT, 1.2)
        self.canvas.arrowhead(x, bottom, FAINT)

    def row(self, row: Row) -> None:
        if row.joins:
            for lane in range(self.returned):
                self.arrow(self.middle(lane), self.y - SPACING, self.y + 12)
            self.y += 13
        tall = (row.name and row.detail) or any(cell and cell.detail for cell in row.cells)
        height: float = CELL if tall else SHORT_CELL
        if row.across:
            height = self.across(row.across, height)
        for lane, cell in enumerate(row.cells):
            if cell:
                self.cell(cell, self.start(lane) + 5, self.lane - 10, height)
        self.returned = len(row.cells)
        self.label(row, height)
        self.y += height + SPACING

    def label(self, row: Row, height: float) -> None:
        x, room = MARGIN + 12, LABELS - 16
        both = row.name and row.detail
        font, colour = (BOLD_CODE, RED) if row.faulty else (CODE, INK)
        middle = self.y + height / 2
        name = _shorten(row.name, font.letters(room))
        self.canvas.text(x, middle - 8 if both else middle, name, font, colour)
        detail = _fit(row.detail, SMALL.letters(room))
        self.canvas.text(
            x, middle + 8 if both else middle, detail, SMALL, RED if row.faulty else FAINT
        )

    def outline(self, cell: Box, x: float, width: float, height: float) -> None:
        fill, edge, _ = TONES[cell.tone]
        weight = 2 if cell.tone == "fault" else 1
        area = (x, self.y, width, height)
        self.canvas.box(area, fill, edge, weight=weight, dashed=cell.tone == "absent")

    def cell(self, cell: Box, x: float, width: float, height: float) -> None:
        self.outline(cell, x, width, height)
        faulty, colour = cell.tone == "fault", TONES[cell.tone][2]
        if cell.part:
            self.part(cell.part, x + 7, height, RED if faulty else BLUE)
            x, width = x + 20, width - 20
        font, middle = BOLD_CODE if faulty else CODE, self.y + height / 2
        text = clip(f"✘ {cell.text}" if faulty else cell.text, font.letters(width - 4))
        centre = x + width / 2
        self.canvas.text(
            centre, middle - 7 if cell.detail else middle, text, font, colour, "center"
        )
        detail = _fit(cell.detail, SMALL.letters(width - 6))
        self.canvas.text(centre, middle + 8, detail, SMALL, RED if faulty else FAINT, "center")

    def part(self, part: tuple[int, int, int], x: float, height: float, colour: str) -> None:
        """A small image of the whole tensor, with this GPU's rows filled in."""
        start, stop, total = part
        top, tall = self.y + 5, height - 10
        self.canvas.box((x, top, 14, tall), PAPER, colour, radius=0, layer=3)
        rows = (x, top + tall * start / total, 14, tall * (stop - start) / total)
        self.canvas.box(rows, colour, radius=0, layer=3)

    def across(self, cell: Box, least: float) -> float:
        """Draw a cell that spans every lane, and return its height."""
        faulty, room = cell.tone == "fault", self.span - 26
        font = BOLD_CODE if faulty else CODE
        lines = font.wrap(f"✘ {cell.text}" if faulty else cell.text, room, 4)
        needed = 16 * (len(lines) + 1 if cell.detail else len(lines))
        height = max(least, needed + 8)
        self.outline(cell, self.left + 5, self.span - 10, height)
        y, centre = self.y + (height - needed) / 2 + 8, self.left + self.span / 2
        for line in lines:
            self.canvas.text(centre, y, line, font, TONES[cell.tone][2], "center")
            y += 16
        detail = clip(cell.detail, SMALL_CODE.letters(room))
        self.canvas.text(centre, y, detail, SMALL_CODE, INK, "center")
        return height
