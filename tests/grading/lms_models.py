"""Canvas and Moodle as far as grading meets them: downloads, exports, and each one's import rules.

The rules are those of Canvas's gradebook importer and of Moodle's offline grading worksheet.
"""

import csv
import itertools
import re
import time
from datetime import UTC, datetime

MAXIMUM = 50


def _rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class _Lms:
    """It has one assignment for each lesson."""

    def __init__(self, students, lessons):
        self.students, self.lessons = students, lessons
        self.grades = {}  # by student and lesson
        self.submitted = {lesson.name: {} for lesson in lessons}  # each student's files and time


class Canvas(_Lms):
    name = "Canvas"

    def __init__(self, students, lessons):
        super().__init__(students, lessons)
        self._uploads = itertools.count(9000)

    def submit(self, student, lesson, files, when):
        numbered = {
            f"{student}_{self._user(student)}_{next(self._uploads)}_{x}": files[x] for x in files
        }
        self.submitted[lesson.name][student] = numbered

    def download(self, lesson):
        return {
            x: file for each in self.submitted[lesson.name].values() for x, file in each.items()
        }

    def roster(self, lesson=None):
        headings = [f"{each.title} ({700 + at})" for at, each in enumerate(self.lessons)]
        rows = [
            [
                "Student",
                "ID",
                "SIS User ID",
                "SIS Login ID",
                "Section",
                *headings,
                "Final Exam (1)",
            ],
            ["    Points Possible", "", "", "", "", *[f"{MAXIMUM}.00"] * len(headings), "100.00"],
        ]
        for student in self.students:
            grades = [self.grades.get((student, each.name)) for each in self.lessons]
            cells = ["" if grade is None else f"{grade:.2f}" for grade in grades]
            rows.append([student, self._user(student), "", student, "A", *cells, "91.00"])
        return rows

    def import_uploads(self, out):
        """It goes by the id in a heading, and posts every cell, blank ones included."""
        for row in (row for path in out.glob("upload/canvas*.csv") for row in _rows(path)[1:]):
            student = self.students[int(row["ID"]) - 100]
            for heading, cell in list(row.items())[5:]:
                place = int(re.fullmatch(r".* \((7\d\d)\)", heading)[1]) - 700
                self.grades[student, self.lessons[place].name] = float(cell) if cell else None

    def _user(self, student):
        return 100 + self.students.index(student)


class Moodle(_Lms):
    name = "Moodle"
    HEADINGS = (
        *("Identifier", "Full name", "Email address", "Status", "Grade", "Maximum Grade"),
        *("Last modified (submission)", "Last modified (grade)", "Feedback comments"),
    )

    def __init__(self, students, lessons):
        super().__init__(students, lessons)
        self.comments, self.graded_at = {}, {}
        pairs = itertools.product(students, (lesson.name for lesson in lessons))
        self._numbers = {pair: number for number, pair in enumerate(pairs, 1)}

    def submit(self, student, lesson, files, when):
        self.submitted[lesson.name][student] = files, when

    def download(self, lesson):
        return {
            f"{student}_{self._numbers[student, lesson.name]}_assignsubmission_file/{name}": file
            for student, (files, _) in self.submitted[lesson.name].items()
            for name, file in files.items()
        }

    def roster(self, lesson):
        rows = [list(self.HEADINGS)]
        for student in self.students:
            pair, (_, when) = (
                (student, lesson.name),
                self.submitted[lesson.name].get(student, (0, 0)),
            )
            grade, graded_at = self.grades.get(pair), self.graded_at.get(pair)
            rows.append(
                [
                    *(f"Participant {self._numbers[pair]}", student, f"{student}@example.org", ""),
                    *("" if grade is None else f"{grade:.2f}", f"{MAXIMUM}.00"),
                    self._date(when),
                    self._date(graded_at and datetime.fromtimestamp(graded_at, UTC)),
                    self.comments.get(pair, ""),
                ]
            )
        return rows

    def import_uploads(self, out):
        pairs = {f"Participant {number}": pair for pair, number in self._numbers.items()}
        for row in (row for path in out.glob("upload/moodle*.csv") for row in _rows(path)):
            pair = pairs[row["Identifier"]]
            if self.graded_at.get(pair, 0) > self._seconds(row["Last modified (grade)"]) + 60:
                continue
            if row["Grade"] and 0 <= float(row["Grade"]) <= MAXIMUM:
                if float(row["Grade"]) != self.grades.get(pair):
                    self.graded_at[pair] = time.time()
                self.grades[pair] = float(row["Grade"])
            if "Feedback comments" in row:
                self.comments[pair] = row["Feedback comments"]

    def _date(self, moment):
        return f"{moment:%A, %d %B %Y, %I:%M %p}" if moment else "-"

    def _seconds(self, text):
        """PHP reads what it cannot parse as 1970."""
        if text[0].isdigit():
            return datetime.fromisoformat(text).timestamp()
        if text == "-":
            return 0
        return datetime.strptime(text, "%A, %d %B %Y, %I:%M %p").replace(tzinfo=UTC).timestamp()
