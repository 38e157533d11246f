"""Builds submissions for the tests, from whatever exercises the course has."""

import copy
import csv
import json
import zipfile
from functools import cache

from nbgrader.api import Gradebook

from autograder.catalogue import describe_course, exercise_of, load_course, role
from autograder.store.gradebook import COURSE_ID
from dp_lessons import exercise
from dp_lessons.sources import known_answers

COURSE = load_course(describe_course())


def coded(lesson):
    return [item for item in lesson.exercises if item.kind == "code"]


def _is_a_class(item):
    return f"class {item.answer}(" in exercise(item.id).reference()


# A lesson with two exercises that ask for a class, and some other lesson.
LESSON = next(x for x in COURSE.values() if sum(map(_is_a_class, coded(x))) >= 2)
FIRST, SECOND = [item for item in coded(LESSON) if _is_a_class(item)][:2]
OTHER = next(x for x in COURSE.values() if x is not LESSON and coded(x))
FILE = f"{LESSON.name}.ipynb"


@cache
def right(item):
    return exercise(item.id).reference()


@cache
def wrong(item):
    return next(answer.source for answer in known_answers(item.id) if not answer.right)


def code(source, **fields):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    return cell | {"source": source} | fields


def markdown(source):
    return {"cell_type": "markdown", "metadata": {}, "source": source}


class Book:
    """A released notebook, with the reference answers to `solved` put in."""

    def __init__(self, *solved, lesson=LESSON):
        self.document = copy.deepcopy(lesson.notebook)
        self.cells = self.document["cells"]
        for item in solved:
            self.answer(item, right(item))

    def cell(self, item, wanted="answer"):
        ours = (cell for cell in self.cells if "dp_lessons" in cell["metadata"])
        return next(c for c in ours if exercise_of(c) == item.id and role(c) == wanted)

    def of_role(self, wanted):
        return [c for c in self.cells if "dp_lessons" in c["metadata"] and role(c) == wanted]

    def answer(self, item, source):
        self.cell(item)["source"] = source if item.written else f"# Answer: {item.id}\n{source}"
        return self

    def before(self, item, *cells, wanted="answer", offset=0):
        at = self.cells.index(self.cell(item, wanted)) + offset
        self.cells[at:at] = [code(cell) if isinstance(cell, str) else cell for cell in cells]
        return self

    def after(self, item, *cells, wanted="answer"):
        return self.before(item, *cells, wanted=wanted, offset=1)

    def stripped(self):
        """As saved by a tool that keeps no metadata, by a student who deletes our comments."""
        self.document["metadata"] = {}
        for cell in self.cells:
            cell["metadata"] = {}
            cell.pop("id", None)
            if cell["source"].startswith("# Answer:"):
                cell["source"] = cell["source"].partition("\n")[2]
        return self

    def text(self):
        return json.dumps(self.document, indent=1, ensure_ascii=False)


def both():
    return Book(FIRST, SECOND)


def clean():
    """FIRST right and SECOND wrong."""
    return Book(FIRST).answer(SECOND, wrong(SECOND))


def as_bytes(content):
    if isinstance(content, Book):
        content = content.text()
    return content.encode() if isinstance(content, str) else content


def write(root, files):
    """`files` maps a path to a Book, text or bytes."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(content))
    return root


def zipped(target, files):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return target


def table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def grades(out):
    return {(row["student"], row["exercise"]): row for row in table(out / "grades.csv")}


def statuses(rows, student):
    return tuple(rows[student, item.id]["status"] for item in (FIRST, SECOND))


def solving(count, lesson=LESSON):
    """The lesson with its first `count` exercises solved."""
    return Book(*lesson.exercises[:count], lesson=lesson)


def worth(count, lesson=LESSON):
    return sum(item.points for item in lesson.exercises[:count])


def gradebook_of(out):
    return Gradebook(f"sqlite:///{out / 'gradebook.db'}", COURSE_ID)


def mark_by_hand(out, student, lesson, item, score, comment="", extra_credit=None):
    """What Formgrader does."""
    with gradebook_of(out) as book:
        where = lesson.name, lesson.name, student
        grade = book.find_grade(item.grade_id, *where)
        grade.manual_score, grade.extra_credit, grade.needs_manual_grade = (
            score,
            extra_credit,
            False,
        )
        book.find_comment(item.answer_id, *where).manual_comment = comment
        book.db.commit()
