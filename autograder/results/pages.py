"""A feedback page for each student, and the class report. Both are single files without script."""

import shlex
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from autograder.catalogue import ExerciseInfo, LessonInfo
from autograder.results.changes import Comparison
from autograder.results.compute import Results
from autograder.results.scores import Sheet
from autograder.results.todo import Remedy, Todo, of_a_fall
from autograder.sandbox.host import describe_gaps
from autograder.store.folder import Folder
from autograder.store.records import number
from dp_lessons.render.html import prose

_BINS = 10
_MARKDOWN = MarkdownIt("commonmark", {"html": False, "breaks": True}).disable("image")
_LABELS = {
    "passed": "✔ Passed",
    "failed": "✘ Failed",
    "not_attempted": "○ Not attempted",
    "error": "✘ Did not run",
    "timeout": "✘ Out of time",
    "over_limit": "✘ Over a limit",
    "crashed": "✘ Crashed",
    "missing": "○ Not handed in",
    "unreadable": "✘ Unreadable",
    "needs_marking": "… To be marked",
    "held": "… Held for review",
    "marked": "✎ Marked by hand",
    "grader_error": "… Grader fault",
}


@dataclass
class _Tally:
    """How the students who handed a lesson in did on one exercise."""

    exercise: ExerciseInfo
    handed_in: int = 0
    attempted: int = 0
    passed: int = 0
    pending: int = 0


def templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("autograder.results"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "number": number,
        "quoted": shlex.quote,
        "label": _LABELS.__getitem__,
        "prose": lambda text: Markup(prose(text)),
    }
    pages.filters["markdown"] = lambda text: Markup(_MARKDOWN.render(text))
    return pages


def write_pages(folder: Folder, comparison: Comparison, upload_notes: list[str]) -> None:
    pages, results = templates(), comparison.results
    term = results.facts.term
    feedback = pages.get_template("feedback.html")
    for sheet in results.sheets:
        page = feedback.render(sheet=sheet, results=results)
        folder.write(folder.feedback(sheet.student), page)

    latest = [x for x in results.lessons if x.name in term.latest] or results.lessons
    handed_in = [s for s in results.sheets if any(s.lessons[x.name].work.file for x in latest)]
    totals = [_points(sheet, latest) for sheet in handed_in]
    maximum = sum(lesson.worth for lesson in latest)
    report = pages.get_template("report.html").render(
        results=results,
        latest=latest,
        earlier=[lesson for lesson in results.lessons if lesson not in latest],
        totals=totals,
        maximum=maximum,
        median=statistics.median(totals or [0]),
        bins=_histogram(totals, maximum),
        tallies=_tallies(results),
        mistakes=_mistakes(results, latest),
        term=term,
        sheets={sheet.student.key: sheet for sheet in results.sheets},
        falls=_grouped([of_a_fall(fall) for fall in comparison.falls]),
        undone={of_a_fall(fall) for fall in comparison.falls if comparison.has_recovered(fall)},
        other_changes=[each for each in comparison.published.changes if not each.is_fall],
        todo=_grouped(results.todo),
        Remedy=Remedy,
        upload_notes=upload_notes,
        columns=[
            (column, comparison.published.columns[column.key].grades)
            for column in results.columns
            if column.is_real
        ],
        confinement=describe_gaps(term.gaps) if term.gaps else "",
    )
    folder.write(folder.root / "report.html", report)


def _points(sheet: Sheet, lessons: list[LessonInfo]) -> float:
    return sum(sheet.lessons[lesson.name].weighted for lesson in lessons)


def _histogram(totals: list[float], maximum: float) -> list[int]:
    counts = Counter(
        min(max(int(_BINS * total / (maximum or 1)), 0), _BINS - 1) for total in totals
    )
    return [counts[index] for index in range(_BINS)]


def _tallies(results: Results) -> dict[str, _Tally]:
    tallies = {ex.id: _Tally(ex) for lesson in results.lessons for ex in lesson.exercises}
    for _, lesson, score in results.scores():
        if lesson.work.file:
            tally = tallies[score.exercise.id]
            tally.handed_in += 1
            tally.attempted += score.status != "not_attempted"
            item = score.exercise
            tally.passed += (
                score.status == "passed" if item.optional else score.points >= item.points
            )
            tally.pending += score.pending
    return tallies


def _mistakes(
    results: Results, lessons: list[LessonInfo]
) -> list[tuple[tuple[ExerciseInfo, str], int]]:
    scores = (score for _, lesson, score in results.scores() if lesson.lesson in lessons)
    found = ((score.exercise, score.mark.mistake) for score in scores if score.mark.mistake)
    return Counter(found).most_common(15)


def _grouped(items: list[Todo]) -> list[list[Todo]]:
    """Three hundred written answers are one line, and the rare things come first."""
    groups = defaultdict(list)
    for item in items:
        groups[item.where, item.reason, item.evidence].append(item)
    return sorted(groups.values(), key=len)
