"""Progress across the lessons, for the start page and the terminal."""

from dataclasses import dataclass
from pathlib import Path

from dp_lessons.exercises import Exercise, Lesson
from dp_lessons.exercises.display import LOOKS
from dp_lessons.exercises.progress import recall
from dp_lessons.exercises.verdict import Status
from dp_lessons.lessons import all_lessons
from dp_lessons.render.html import render
from dp_lessons.workspace.notebook_files import find_folder


@dataclass(frozen=True)
class Standing:
    """One lesson's checked exercises, each with its latest status."""

    lesson: Lesson
    statuses: dict[Exercise, Status]

    @property
    def earned(self) -> int:
        return sum(item.points for item, status in self.statuses.items() if status == Status.PASSED)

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
        marks = {
            Status.PASSED: "+",
            Status.FAILED: "x",
        }  # plain ASCII, which any terminal can print
        lines = [
            f"{row.lesson.name:27} {' '.join(marks.get(s, '.') for s in row.statuses.values()):11}"
            f"{row.earned:3} of {row.possible}"
            for row in self.standings
        ]
        return "\n".join([*lines, "", "+ passed   x not yet   . not attempted", self._summary()])

    def _repr_html_(self) -> str:
        summary = self._summary()
        return render("progress.html", standings=self.standings, looks=LOOKS, summary=summary)


def status(folder: str | Path | None = None) -> Overview:
    """What each exercise's latest check said, in `folder` or the course folder nearby."""
    place = find_folder(Path(folder) if folder else None)
    standings = []
    for lesson in all_lessons():
        checked = [item for item in lesson.exercises if item.kind != "written"]
        standings.append(Standing(lesson, {item: recall(item.id, place) for item in checked}))
    return Overview(tuple(standings))
