"""Reads and writes nbgrader's gradebook.

This speaks SQL rather than using nbgrader's API, for two reasons. Importing nbgrader takes longer
than regrading a class, and its API commits row by row, so a kill could leave half a submission.
"""

import json
import re
import sqlite3
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from autograder.catalogue import ExerciseInfo, LessonInfo, exercise_of
from autograder.store.facts import Student

COURSE_ID = "dp-lessons"
_EPOCH = datetime(1970, 1, 1)  # a length of time is stored as a time this long after it
_WAIT = 60  # seconds, should Formgrader be writing

# The rows of scores, which have no comment, and then the rows of comments.
_BY_HAND = """
    SELECT submission.student_id, cell.name, grade.manual_score, grade.extra_credit,
           grade.needs_manual_grade, NULL
    FROM grade
    JOIN base_cell cell ON cell.id = grade.cell_id
    JOIN submitted_notebook submitted ON submitted.id = grade.notebook_id
    JOIN submitted_assignment submission ON submission.id = submitted.assignment_id
    WHERE grade.manual_score IS NOT NULL OR grade.extra_credit IS NOT NULL
    UNION ALL
    SELECT submission.student_id, cell.name, NULL, NULL, NULL, comment.manual_comment
    FROM comment
    JOIN base_cell cell ON cell.id = comment.cell_id
    JOIN submitted_notebook submitted ON submitted.id = comment.notebook_id
    JOIN submitted_assignment submission ON submission.id = submitted.assignment_id
    WHERE comment.manual_comment != ''
"""
_UNTOUCHED = """
    SELECT submission.id, submitted.id
    FROM submitted_notebook submitted
    JOIN notebook ON notebook.id = submitted.notebook_id
    JOIN submitted_assignment submission ON submission.id = submitted.assignment_id
    WHERE submission.student_id = ? AND notebook.name = ? AND NOT submitted.flagged
    AND submitted.id NOT IN (
        SELECT notebook_id FROM grade WHERE manual_score IS NOT NULL OR extra_credit IS NOT NULL
        UNION SELECT notebook_id FROM comment WHERE manual_comment != ''
    )
"""
_FLAGGED = """
    SELECT submission.student_id, notebook.name
    FROM submitted_notebook submitted
    JOIN notebook ON notebook.id = submitted.notebook_id
    JOIN submitted_assignment submission ON submission.id = submitted.assignment_id
    WHERE submitted.flagged
"""


@dataclass
class ByHand:
    """What an instructor has entered for one cell."""

    score: float | None = None
    extra_credit: float = 0.0
    stale: bool = False  # the answer has changed since
    comment: str = ""


@dataclass
class ManualMarks:
    """All that has been entered in Formgrader."""

    cells: dict[tuple[str, str], ByHand] = field(default_factory=dict)  # by student id and cell
    flagged: set[tuple[str, str]] = field(default_factory=set)  # student ids and lessons


@dataclass(frozen=True)
class GradebookEntry:
    """What the gradebook is told of one student's result in one lesson."""

    scores: dict[str, float | None]  # the automatic ones, by exercise
    handed_in: datetime | None
    due: datetime | None  # with the student's extension
    penalty: float
    is_missing: bool  # nothing was handed in, so an entry is only brought up to date


def _stored_time(moment: datetime | None) -> str | None:
    return f"{moment:%Y-%m-%d %H:%M:%S.%f}" if moment else None


class Gradebook:
    """Each method is one transaction. No method writes a manual score or comment."""

    def __init__(self, path: Path) -> None:
        self._cell_ids: dict[tuple[str, str], str] = {}  # by nbgrader's type and name
        self._lessons: dict[str, tuple[str, str]] = {}
        self._db = sqlite3.connect(path, timeout=_WAIT, isolation_level="IMMEDIATE")
        if not self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
            schema = Path(__file__).with_suffix(".sql").read_text(encoding="utf-8")
            self._db.executescript(f"BEGIN;\n{schema}\nCOMMIT;")
        with self._db:
            self._put("course", {"id": COURSE_ID})

    def close(self) -> None:
        self._db.close()

    def as_bytes(self) -> bytes:
        return self._db.serialize()

    def record(
        self, student: Student, lesson: LessonInfo, entry: GradebookEntry, changed: Collection[str]
    ) -> None:
        """`changed` are the exercises that have a new answer, so a manual mark is out of date."""
        with self._db:
            assignment, notebook = self._register(lesson)
            self._put_student(student)
            key = {"assignment_id": assignment, "student_id": student.safe_id}
            if entry.is_missing and self._find("submitted_assignment", key) is None:
                return
            usual, extension = lesson.rules.due, None
            if entry.due and usual and entry.due != usual:
                extension = _EPOCH + (entry.due - usual)
            submission = self._put(
                "submitted_assignment",
                key,
                {"timestamp": _stored_time(entry.handed_in), "extension": _stored_time(extension)},
            )
            submitted_id = self._put(
                "submitted_notebook",
                {"assignment_id": submission, "notebook_id": notebook},
                {"late_submission_penalty": entry.penalty or None},
                initially={"flagged": False},
            )
            for exercise in lesson.exercises:
                self._put_grade(
                    submitted_id, exercise, entry.scores[exercise.id], exercise.id in changed
                )

    def set_due_date(self, lesson: LessonInfo) -> None:
        with self._db:
            values = {"duedate": _stored_time(lesson.rules.due)}
            self._put("assignment", {"name": lesson.name}, values, {"course_id": COURSE_ID})

    def forget(self, student: Student, lesson: str) -> None:
        """Delete the student's entry for this lesson, unless a person has added to it."""
        with self._db:
            where = [student.safe_id, lesson]
            for submission, submitted_id in self._db.execute(_UNTOUCHED, where).fetchall():
                for table in ("grade", "comment"):
                    self._db.execute(f"DELETE FROM {table} WHERE notebook_id = ?", [submitted_id])
                self._db.execute("DELETE FROM submitted_notebook WHERE id = ?", [submitted_id])
                self._db.execute("DELETE FROM submitted_assignment WHERE id = ?", [submission])
            if self._find("submitted_assignment", {"student_id": student.safe_id}) is None:
                self._db.execute("DELETE FROM student WHERE id = ?", [student.safe_id])

    def manual_marks(self) -> ManualMarks:
        marks = ManualMarks(flagged=set(self._db.execute(_FLAGGED)))
        for student, cell, score, extra, stale, comment in self._db.execute(_BY_HAND):
            entry = marks.cells.setdefault((student, cell), ByHand())
            if comment is None:
                entry.score, entry.extra_credit = score, extra or 0.0
                entry.stale = bool(stale) and score is not None
            else:
                entry.comment = comment
        return marks

    def _put_student(self, student: Student) -> None:
        person = student.person
        name = re.sub(r'[<>"]', "", person.name)  # Formgrader would take these for markup
        if "," in name:
            last, _, first = name.partition(",")
        else:
            first, _, last = name.rpartition(" ")
        values = {
            "first_name": first.strip(),
            "last_name": last.strip(),
            "email": re.sub(r'[<>"]', "", person.email),
            "lms_user_id": person.canvas_id,
        }
        self._put("student", {"id": student.safe_id}, {k: v for k, v in values.items() if v})

    def _put_grade(
        self, submitted_id: str, exercise: ExerciseInfo, score: float | None, changed: bool
    ) -> None:
        grade = self._put(
            "grade",
            {
                "notebook_id": submitted_id,
                "cell_id": self._cell_ids["GradeCell", exercise.grade_id],
            },
            {"auto_score": score},
            initially={"needs_manual_grade": False},
        )
        # Without a manual score, nbgrader's flag says that there is no automatic one either.
        # With one, we use the flag to say that the answer has changed since it was given.
        self._db.execute(
            "UPDATE grade SET needs_manual_grade = CASE WHEN manual_score IS NULL"
            " THEN ? ELSE needs_manual_grade OR ? END WHERE id = ?",
            [score is None, changed, grade],
        )
        cell = self._cell_ids["SolutionCell", exercise.answer_id]
        self._put("comment", {"notebook_id": submitted_id, "cell_id": cell})

    def _register(self, lesson: LessonInfo) -> tuple[str, str]:
        """The ids of a lesson's assignment and notebook, with its cells brought up to date."""
        if lesson.name in self._lessons:
            return self._lessons[lesson.name]
        assignment = self._put(
            "assignment",
            {"name": lesson.name},
            {"duedate": _stored_time(lesson.rules.due)},
            initially={"course_id": COURSE_ID},
        )
        notebook = self._put(
            "notebook",
            {"name": lesson.name, "assignment_id": assignment},
            {"kernelspec": json.dumps(lesson.notebook["metadata"]["kernelspec"])},
        )
        worth = {exercise.id: exercise.points for exercise in lesson.exercises}
        for cell in filter(exercise_of, lesson.notebook["cells"]):
            about = cell["metadata"]["nbgrader"]
            key = {"name": about["grade_id"], "notebook_id": notebook}
            kind = {"cell_type": cell["cell_type"]}
            source = kind | {"locked": about["locked"], "source": cell["source"]}
            self._put("source_cell", key, initially=source)
            if about["grade"]:
                points = kind | {"max_score": worth[exercise_of(cell) or ""]}
                self._put("grade_cells", {"id": self._cell("GradeCell", key)}, points)
            if about["solution"]:
                self._put("solution_cells", {"id": self._cell("SolutionCell", key)})
        self._lessons[lesson.name] = assignment, notebook
        return assignment, notebook

    def _cell(self, kind: str, key: dict[str, str]) -> str:
        row = self._put("base_cell", key | {"type": kind})
        self._cell_ids[kind, key["name"]] = row
        return row

    def _find(self, table: str, key: dict[str, Any]) -> str | None:
        where = " AND ".join(f"{column} = :{column}" for column in key)
        row = self._db.execute(f"SELECT id FROM {table} WHERE {where}", key).fetchone()
        return row[0] if row else None

    def _put(
        self,
        table: str,
        key: dict[str, Any],
        values: dict[str, Any] | None = None,
        initially: dict[str, Any] | None = None,
    ) -> str:
        """Insert or update the row that `key` identifies, and return its id."""
        row = self._find(table, key)
        if row is None:
            fields = {"id": uuid.uuid4().hex} | key | (values or {}) | (initially or {})
            slots = ", ".join(f":{column}" for column in fields)
            self._db.execute(f"INSERT INTO {table} ({', '.join(fields)}) VALUES ({slots})", fields)
            return str(fields["id"])
        if values:
            changes = ", ".join(f"{column} = :{column}" for column in values)
            self._db.execute(f"UPDATE {table} SET {changes} WHERE id = :id", values | {"id": row})
        return row
