"""The one comparison of new results with those last published. It reads and writes nothing.

The terminal, the report and the upload files all show what it finds, whichever command ran.
"""

from dataclasses import dataclass, field, replace

from autograder.results import todo
from autograder.results.columns import Column
from autograder.results.compute import Results
from autograder.results.lms_grades import GradeChange, Occasion, next_grade
from autograder.results.scores import LessonScore, Sheet
from autograder.status import MarkStatus
from autograder.store.facts import Student, digest, number
from autograder.store.gradebook import GradebookEntry
from autograder.store.published import (
    MarkChange,
    Published,
    PublishedColumn,
    PublishedGrade,
    PublishedScore,
)
from dp_lessons.render.wording import listing, some_of

_TOLERANCE = 1e-6


@dataclass
class Comparison:
    results: Results
    published: Published  # to be compared with next time
    previous_run: int
    news: list[MarkChange] = field(default_factory=list)  # what this command changed
    first_marks: int = 0  # lessons of single students that had no mark before
    left_behind: bool = False  # the last upload files hold grades that the new ones do not

    @property
    def is_new_run(self) -> bool:
        return self.published.run != self.previous_run

    @property
    def falls(self) -> list[MarkChange]:
        """All that have not been settled, of any command."""
        return [change for change in self.published.changes if change.is_fall]

    @property
    def todo(self) -> list[todo.Todo]:
        return [*map(todo.item_for_lowered_mark, self.falls), *self.results.todo]

    def has_recovered(self, fall: MarkChange) -> bool:
        if fall.points_before is None:
            return False
        score = self.published.scores.get(fall.student, {}).get(fall.lessons[0])
        return score is not None and score.points >= fall.points_before - _TOLERANCE


def compare(before: Published, results: Results, now: str) -> Comparison:
    """`now` is the time at which a grade that differs is taken to have changed."""
    term = results.facts.term
    comparison = Comparison(results, Published(term.runs), before.run)
    published = comparison.published
    for sheet in results.sheets:
        published.scores[sheet.student.key] = {
            name: _as_published(sheet.student, score) for name, score in sheet.lessons.items()
        }
    grade_changes: dict[tuple[str, str], list[tuple[Column, GradeChange]]] = {}
    for column in results.columns:
        for key, in_lms in _compare_column(before, comparison, column, now).items():
            lesson = _lesson_behind(column, before.scores.get(key, {}), published.scores[key])
            grade_changes.setdefault((key, lesson), []).append((column, in_lms))

    for key, gone in before.columns.items():
        if key not in published.columns:
            published.columns[key] = replace(gone, grades=_stranded(gone.grades))

    for sheet in results.sheets:
        key = sheet.student.key
        for name, score in sheet.lessons.items():
            old, new = before.scores.get(key, {}).get(name), published.scores[key][name]
            if not (old and old.was_graded) and new.was_graded:
                comparison.first_marks += 1
            if change := _change(sheet, score, old, new, grade_changes.get((key, name), [])):
                comparison.news.append(change)
    comparison.news += _results_that_are_gone(before, comparison)
    comparison.news += _grades_that_no_upload_can_reach(before, comparison)

    settled = set(term.settled)
    for change in before.changes:
        if change.stranded_in and not _stranded_students(published.columns[change.stranded_in]):
            continue  # they are back in the results, so there is nothing to remove from the LMS
        is_open_fall = change.is_fall and todo.item_for_lowered_mark(change).digest not in settled
        if is_open_fall or not (change.is_fall or comparison.is_new_run):
            published.changes.append(change)
    for serial, change in enumerate(comparison.news, before.changes_ever + 1):
        change.serial = serial
    published.changes += comparison.news
    published.changes_ever = before.changes_ever + len(comparison.news)
    return comparison


def gradebook_entry(score: LessonScore) -> GradebookEntry:
    return GradebookEntry(
        {each.exercise.id: each.automatic for each in score.scores},
        score.late.handed_in,
        score.late.due,
        score.penalty,
        is_missing=all(each.mark.status == MarkStatus.MISSING for each in score.scores),
    )


def _as_published(student: Student, score: LessonScore) -> PublishedScore:
    lesson, work, rules = score.lesson, score.work, score.lesson.rules
    exercises = [(item.id, item.points, item.earns_in_part) for item in lesson.exercises]
    own_due = rules.extensions.get(student.key, rules.due)
    inputs = {
        "work": [mark.answer or str(mark.status) for mark in work.marks.values()],
        "verdicts": [(str(mark.status), mark.share) for mark in work.marks.values()],
        "waiting": [(each.is_held, each.is_unsure) for each in score.scores],
        "time": [each.handed_in for each in student.history.get(lesson.name, []) if each.file],
        "extension": student.extensions.get(lesson.name, ""),
        "manual": [(each.by_hand.score, each.by_hand.extra_credit) for each in score.scores],
        "rules": (exercises, rules.weight, own_due, rules.penalty_per_day, str(rules.zone)),
    }
    shown = gradebook_entry(score), student.person, work.notebook, inputs["work"], rules.due
    return PublishedScore(
        points=round(score.weighted, 4),
        worth=lesson.worth,
        exercises={each.exercise.id: each.final for each in score.scores},
        was_graded=score.was_graded,
        work=score.place,
        inputs={name: digest(repr(value))[:8] for name, value in inputs.items()},
        in_gradebook=digest(repr((shown, exercises)))[:16],
    )


def _compare_column(
    before: Published, comparison: Comparison, column: Column, now: str
) -> dict[str, GradeChange]:
    """Adds the column to what is published, and returns the changes that the LMS would see."""
    run, is_new_run = comparison.published.run, comparison.is_new_run
    earlier = before.columns[column.key].grades if column.key in before.columns else {}
    title = f"{column.lms}'s {column.title}"
    published = PublishedColumn(title, column.names, column.maximum, column.is_in_use)
    published.grades = _stranded(earlier)  # until the loop below finds the student
    is_file_new = is_new_run and column.file_run == run
    comparison.published.columns[column.key] = published
    changes = {}
    for key, cell in column.cells.items():
        works = [cell.sheet.lessons[name].work for name in column.names]
        was_in_batch = is_new_run and any(work.last_run == run for work in works)
        old = earlier.get(key)
        new, change = next_grade(old, cell, Occasion(now, is_new_run, is_file_new, was_in_batch))
        published.grades[key] = new
        if is_new_run and column.is_in_use and old and old.in_upload and not new.in_upload:
            comparison.left_behind = True
        if change and column.is_in_use:
            changes[key] = change
    return changes


def _stranded(grades: dict[str, PublishedGrade]) -> dict[str, PublishedGrade]:
    """A forgotten grade stays in the LMS, and so it stays here."""
    return {key: replace(each, in_upload=False, is_stranded=True) for key, each in grades.items()}


def _stranded_students(column: PublishedColumn) -> list[str]:
    return [key for key, grade in column.grades.items() if grade.is_stranded and grade.known]


def _lesson_behind(
    column: Column, old: dict[str, PublishedScore], new: dict[str, PublishedScore]
) -> str:
    """The lesson under which a change of the column's grade is listed."""
    changed = (x for x in column.names if x not in old or old[x].inputs != new[x].inputs)
    return next(changed, column.names[0])


def _change(
    sheet: Sheet,
    score: LessonScore,
    old: PublishedScore | None,
    new: PublishedScore,
    in_lms: list[tuple[Column, GradeChange]],
) -> MarkChange | None:
    """A first mark is no change, unless it replaces a grade that somebody entered in the LMS."""
    in_lms = [(column, change) for column, change in in_lms if change.before]
    if old and not old.was_graded:
        old = None
    has_moved = old and (old.points, old.worth, old.exercises) != (
        new.points,
        new.worth,
        new.exercises,
    )
    if not (has_moved or in_lms):
        return None

    text, details = score.lesson.name, []
    is_fall = any(change.is_fall for _, change in in_lms)
    if old and has_moved:
        text += f" from {_points(old, new)} to {_points(new, old)}"
        details += _exercise_changes(old, new)
        share_fell = new.points * old.worth < old.points * new.worth - _TOLERANCE
        is_fall = is_fall or share_fell or new.points < old.points - _TOLERANCE
    for column, change in in_lms:
        details.append(f"in {column.lms} from {change.before} to {number(change.after)}")
    if details:
        text += f" ({'; '.join(details)})"
    text += f", by {listing(_causes(score, old, new))}"
    # Points can come back, but a grade that was entered in the LMS cannot.
    points_before = None
    if old and new.points < old.points and not any(x.replaces_an_edit for _, x in in_lms):
        points_before = old.points
    return MarkChange(sheet.student.key, [score.lesson.name], text, is_fall, 0, points_before)


def _points(score: PublishedScore, other: PublishedScore) -> str:
    if score.worth == other.worth:
        return number(score.points)
    return f"{number(score.points)} of {number(score.worth)}"


def _exercise_changes(old: PublishedScore, new: PublishedScore) -> list[str]:
    changes = []
    for id, points in new.exercises.items():
        if id in old.exercises and old.exercises[id] != points:
            before, after = (number(each) or "no mark" for each in (old.exercises[id], points))
            changes.append(f"{id} from {before} to {after}")
    return changes


def _causes(score: LessonScore, old: PublishedScore | None, new: PublishedScore) -> list[str]:
    """Each input that differs from the last time."""
    work = score.work
    if old is None:
        return [work.file or "a manual mark"]
    differs = {name for name, value in new.inputs.items() if old.inputs.get(name) != value}
    causes = []
    if new.work is None and old.work is not None:
        return ["dp-grade forget"]
    if "work" in differs:
        causes.append(work.file or ("--replace" if work.forced else "an unreadable file"))
    elif "verdicts" in differs:
        causes.append("a regrade of the same code")
    elif "waiting" in differs:
        causes.append("a hold for review" if work.is_held else "your decision")
    if "time" in differs and score.penalty:
        causes.append("a late penalty")
    if "extension" in differs and score.late.due and "work" not in differs:
        causes.append("the due time in the LMS")
    if "manual" in differs:
        causes.append("a manual mark")
    if "rules" in differs:
        causes.append("the course file")
    if "time" in differs and not causes:
        causes.append("an earlier hand-in time")
    return causes or ["a change in the LMS"]


def _results_that_are_gone(before: Published, comparison: Comparison) -> list[MarkChange]:
    term, changes = comparison.results.facts.term, []
    for key, lessons in before.scores.items():
        remaining = comparison.published.scores.get(key)
        for name, old in lessons.items():
            if old.points and name not in (remaining or {}):
                if remaining is None or name in term.forgotten:
                    cause = "dp-grade forget"
                elif name in term.counted:
                    cause = "the course file"
                else:
                    cause = "--lesson"
                text = f"{name} from {number(old.points)} to no longer counting, by {cause}"
                changes.append(MarkChange(key, [name], text, True, points_before=old.points))
    return changes


def _grades_that_no_upload_can_reach(before: Published, comparison: Comparison) -> list[MarkChange]:
    """An import can neither take a grade out of an LMS nor change an assignment's maximum."""
    changes, columns = [], {column.key: column for column in comparison.results.columns}
    for column_key, old in before.columns.items():
        column = columns.get(column_key)
        ours = [key for key, grade in old.grades.items() if grade.known and not grade.is_stranded]
        if not (old.is_in_use and ours):
            continue
        gone = [key for key in ours if column is None or key not in column.cells]
        if gone:
            text = (
                f"The results no longer have a grade in {old.title} for {some_of(gone)}. If you "
                "have imported one, remove it there, since no upload can"
            )
            changes.append(MarkChange("", old.lessons, text, is_fall=True, stranded_in=column_key))
        elif column and column.lms_maximum is None and column.maximum != old.maximum:
            text = (
                f"{old.title} is now out of {number(column.maximum)}. If you have imported it out "
                f"of {number(old.maximum)}, change its maximum there before you import it again"
            )
            changes.append(MarkChange("", old.lessons, text, is_fall=True))
    return changes
