"""What `dp-grade` prints once it has published the results."""

import sys
from pathlib import Path

from autograder.results.publishing import Publication
from autograder.results.todo import Remedy
from autograder.status import MarkStatus
from dp_lessons.render.wording import count


def show_batch(publication: Publication) -> None:
    """What a run of `grade` has to say about the files that it read."""
    results = publication.results
    term = results.facts.term
    print(
        f"Ran {publication.notebooks_run} notebooks. Blank ones, and ones run before, need no run."
    )
    for student in (sheet.student for sheet in results.sheets):
        if student.last_run == term.runs:
            for text in student.feedback_notes:
                _show(f"{student.key}: {text}")
    for note in term.notes:
        _show(note)


def summarise(publication: Publication, out: Path) -> int:
    """Returns the command's exit status."""
    comparison, results = publication.comparison, publication.results
    for change in comparison.news:
        if change.student:
            _show(
                f"{'Lowered' if change.is_fall else 'Changed'} for {change.student}: {change.text}."
            )
        else:
            _show(f"{change.text}.")
    for item in (item for item in results.todo if item.remedy == Remedy.RELEASE):
        _show(f"Held for {item.student}, in {item.where}: {item.evidence[0]}")
    for note in (*results.notes, *publication.uploads.notes):
        _show(note)

    names = ", ".join(lesson.name[:2] for lesson in results.lessons) or "none"
    print(
        f"Students: {len(results.sheets)}. Lessons: {names}. New marks: {comparison.first_marks}. "
        f"Marks: {out / 'grades.csv'}"
    )
    needs = f"Needing a person: {len(comparison.todo)}"
    if lowered := [fall for fall in comparison.falls if fall.student]:
        needs += f", with {count(len(lowered), 'mark')} that went down"
    print(f"{needs}. See {out / 'report.html'}")
    faults = sum(score.status == MarkStatus.GRADER_ERROR for _, _, score in results.scores())
    if faults:
        print(
            f"The grader itself failed on {faults} exercises: they have no mark.", file=sys.stderr
        )
    return 1 if faults else 0


def _show(text: str) -> None:
    """Names of students and files may hold characters that a terminal would obey."""
    print("".join(character if character.isprintable() else " " for character in text))
