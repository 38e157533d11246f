"""What the course file's rules did to the marks: for the instructor, and for the gradebook."""

from collections import defaultdict
from collections.abc import Iterator

from autograder.results.scores import Results
from autograder.store.gradebook import Gradebook
from autograder.store.records import number

_MOST_NAMES = 8


def notes_on_rules(results: Results, have_changed: bool) -> Iterator[str]:
    """Call it before the uploads are written, while each work still holds its last result."""
    for name in sorted(set(results.term.due) - {lesson.name for lesson in results.lessons}):
        yield f"{name} has been handed in, but the course file leaves it out: it does not count."
    untimed = defaultdict(list)
    for sheet in results.sheets:
        for name, score in sheet.lessons.items():
            work, key = score.work, sheet.student.key
            is_news = have_changed or (score.penalty and not work.lowered)
            if is_news and work.uploaded and score.final is not None:
                before, now = work.uploaded, number(score.final)
                if float(now) < float(before):
                    cause = "the course file" if have_changed else "a late penalty"
                    yield f"Lowered for {key}: {name} from {before} to {now}, by {cause}."
            if score.late.due and work.file and not score.late.handed_in:
                untimed[name, _why_untimed(work.handed_in, bool(work.upload))].append(key)
    for (name, why), keys in untimed.items():
        more = f" and {len(keys) - _MOST_NAMES} more" * (len(keys) > _MOST_NAMES)
        yield f"No late penalty in {name} for {', '.join(keys[:_MOST_NAMES])}{more}: {why}."


def _why_untimed(written: str, from_canvas: bool) -> str:
    if from_canvas:
        return "Canvas gives no hand-in time, and applies its own late policy"
    if written:
        return (
            f"the hand-in time {written!r} cannot be read for certain. Give the course file "
            "that time's `timezone`, or write it like 2027-02-01 23:59:00+01:00"
        )
    return (
        "there is no hand-in time. One comes from timestamp.txt in the nbgrader layout, or from "
        "Moodle's worksheet as the roster"
    )


def update_gradebook(results: Results, book: Gradebook, have_changed: bool) -> None:
    """Due dates and penalties, and under new rules the automatic scores too."""
    for lesson in (each for each in results.lessons if have_changed or each.rules.due):
        book.set_due_date(lesson)
        for sheet in (sheet for sheet in results.sheets if lesson.name in sheet.student.lessons):
            score = sheet.lessons[lesson.name]
            if have_changed:
                book.record(sheet.student, lesson, score.work)
            late = score.late
            book.record_times(sheet.student, lesson, late.handed_in, late.due, score.penalty)
