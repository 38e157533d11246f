"""A feedback page for each student, and the class report. Both are single files without script."""

import shlex
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from jinja2 import Environment
from markdown_it import MarkdownIt
from markupsafe import Markup

from autograder.catalogue import ExerciseInfo, LessonInfo
from autograder.results.changes import Comparison
from autograder.results.compute import Results
from autograder.results.scores import Score, Sheet
from autograder.results.todo import Remedy, Todo, item_for_lowered_mark
from autograder.sandbox.host import describe_gaps
from autograder.status import MarkStatus
from autograder.store.facts import number
from autograder.store.folder import Folder
from dp_lessons.render import html

_BINS = 10
_MARKDOWN = MarkdownIt("commonmark", {"html": False, "breaks": True}).disable("image")
_LABELS = {
    MarkStatus.PASSED: "✔ Passed",
    MarkStatus.FAILED: "✘ Failed",
    MarkStatus.NOT_ATTEMPTED: "○ Not attempted",
    MarkStatus.ERROR: "✘ Did not run",
    MarkStatus.TIMEOUT: "✘ Out of time",
    MarkStatus.OVER_LIMIT: "✘ Over a limit",
    MarkStatus.CRASHED: "✘ Crashed",
    MarkStatus.MISSING: "○ Not handed in",
    MarkStatus.UNREADABLE: "✘ Unreadable",
    MarkStatus.NEEDS_MARKING: "… To be marked",
    MarkStatus.HELD: "… Held for review",
    MarkStatus.MARKED: "✎ Marked by hand",
    MarkStatus.GRADER_ERROR: "… Grader fault",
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
    pages = html.templates("autograder.results")
    pages.filters |= {
        "number": number,
        "quoted": shlex.quote,
        "label": _LABELS.__getitem__,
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
    lowered_marks = [(item_for_lowered_mark(fall), fall) for fall in comparison.falls]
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
        lowered_marks=_grouped([item for item, _ in lowered_marks]),
        since_recovered={item for item, fall in lowered_marks if comparison.has_recovered(fall)},
        other_changes=[each for each in comparison.published.changes if not each.is_fall],
        todo=_grouped(results.todo),
        Remedy=Remedy,
        upload_notes=upload_notes,
        columns=[
            (column, comparison.published.columns[column.key].grades)
            for column in results.columns
            if column.is_in_use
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
            if score.status != MarkStatus.NOT_ATTEMPTED:
                tally.attempted += 1
            if _has_passed(score):
                tally.passed += 1
            if score.pending:
                tally.pending += 1
    return tallies


def _has_passed(score: Score) -> bool:
    """By the checks, or with full marks by hand."""
    if score.exercise.optional:
        return score.status == MarkStatus.PASSED
    return score.points - score.by_hand.extra_credit >= score.exercise.points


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
