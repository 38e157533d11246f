"""Progress across the lessons, for the start page and the terminal."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

from dp_lessons.exercises import Exercise, Lesson
from dp_lessons.exercises.display import LOOKS
from dp_lessons.exercises.progress import recall
from dp_lessons.lessons import all_lessons
from dp_lessons.workspace.files import find_folder


@dataclass(frozen=True)
class Standing:
    """One lesson's checked exercises, each with its latest status."""

    lesson: Lesson
    statuses: dict[Exercise, str]

    @property
    def earned(self) -> int:
        return sum(item.points for item, status in self.statuses.items() if status == "passed")

    @property
    def possible(self) -> int:
        return sum(item.points for item in self.statuses)


@dataclass(frozen=True, repr=False)
class Overview:
    standings: tuple[Standing, ...]

    def _summary(self) -> str:
        earned = sum(row.earned for row in self.standings)
        possible = sum(row.possible for row in self.standings)
        unfinished = [row.lesson.name for row in self.standings if row.earned < row.possible]
        after = f"Next: {unfinished[0]}." if unfinished else "You have finished the course."
        return f"{earned} of {possible} points from checks. {after}"

    def __repr__(self) -> str:
        marks = {"passed": "+", "failed": "x"}  # plain ASCII, which any terminal can print
        lines = [
            f"{row.lesson.name:27} {' '.join(marks.get(s, '.') for s in row.statuses.values()):11}"
            f"{row.earned:3} of {row.possible}"
            for row in self.standings
        ]
        return "\n".join([*lines, "", "+ passed   x not yet   . not attempted", self._summary()])

    def _repr_html_(self) -> str:
        rows = []
        for row in self.standings:
            link = f'<a href="{row.lesson.name}.ipynb">{escape(row.lesson.title)}</a>'
            marks = " ".join(_mark(item, status) for item, status in row.statuses.items())
            cells = [row.lesson.name[:2], link, marks, f"{row.earned} of {row.possible}"]
            rows.append("".join(f'<td style="text-align:left">{cell}</td>' for cell in cells))
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table><p>{escape(self._summary())}</p>"


def status(folder: str | Path | None = None) -> Overview:
    """What each exercise's latest check said, in `folder` or the course folder nearby."""
    place = find_folder(Path(folder) if folder else None)
    return Overview(
        tuple(
            Standing(
                lesson, {e: recall(e.id, place) for e in lesson.exercises if e.kind != "written"}
            )
            for lesson in all_lessons()
        )
    )


def _mark(item: Exercise, state: str) -> str:
    colour, mark = LOOKS.get(state, LOOKS["not_attempted"])
    return f'<span style="color:{colour}" title="{escape(item.title)}">{mark}</span>'
