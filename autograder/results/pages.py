"""A feedback page for each student, and the class report. Both are single files without script."""

import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from autograder.catalogue import Exercise
from autograder.records import Folder
from autograder.results.scores import Results, Todo, number
from autograder.sandbox.runner import describe_gaps

_BINS = 10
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
    "marked": "✎ Marked by hand",
    "grader_error": "… Grader fault",
}


@dataclass
class _Tally:
    """How the students who handed a lesson in did on one exercise."""

    exercise: Exercise
    handed_in: int = 0
    attempted: int = 0
    passed: int = 0
    pending: int = 0


def write_pages(folder: Folder, results: Results) -> None:
    pages = Environment(
        loader=PackageLoader("autograder.results"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "label": _LABELS.__getitem__, "prose": _prose}
    feedback = pages.get_template("feedback.html")
    for sheet in results.sheets:
        path = folder.root / "feedback" / f"{sheet.student.safe_id}.html"
        folder.write(path, feedback.render(sheet=sheet, results=results))

    totals = [s.points for s in results.sheets if any(x.work.file for x in s.lessons.values())]
    gaps = results.settings.get("gaps")
    report = pages.get_template("report.html").render(
        results=results,
        totals=totals,
        median=statistics.median(totals or [0]),
        bins=_histogram(totals, results.max_points),
        tallies=_tallies(results),
        mistakes=_mistakes(results),
        todo=_grouped(results),
        confinement=describe_gaps(gaps) if gaps else "",
    )
    folder.write(folder.root / "report.html", report)


def _prose(text: str) -> Markup:
    """Escape a check's message, and set what it has in backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def _histogram(totals: list[float], maximum: int) -> list[int]:
    counts = Counter(min(max(int(_BINS * total / maximum), 0), _BINS - 1) for total in totals)
    return [counts[index] for index in range(_BINS)]


def _tallies(results: Results) -> dict[str, _Tally]:
    tallies = {ex.id: _Tally(ex) for lesson in results.lessons for ex in lesson.exercises}
    for _, lesson, score in results.scores():
        if lesson.work.file:
            tally = tallies[score.exercise.id]
            tally.handed_in += 1
            tally.attempted += score.status != "not_attempted"
            tally.passed += score.points >= score.exercise.points
            tally.pending += score.pending
    return tallies


def _mistakes(results: Results) -> list[tuple[tuple[Exercise, str], int]]:
    found = ((s.exercise, s.mark.mistake) for _, _, s in results.scores() if s.mark.mistake)
    return Counter(found).most_common(15)


def _grouped(results: Results) -> list[list[Todo]]:
    """Three hundred written answers are one line, and the rare things come first."""
    groups = defaultdict(list)
    for item in results.todo():
        groups[item.where, item.reason].append(item)
    return sorted(groups.values(), key=len)
