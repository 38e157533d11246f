"""The stored form of the records: which keys each file has, and how older files are read.

A key is stored only if it is listed here. To change a list, raise `FORMAT`, add an upgrade, and
freeze a folder of the old format under tests/released.
"""

from typing import Any

from autograder.store.records import Mark, Person, Student, Term, Work, digest

FORMAT = 2

Document = dict[str, Any]

_PERSON = ("name", "id", "login", "email", "section", "canvas_id", "moodle_id")
_MARK = ("status", "feedback", "notes", "mistake", "attention", "answer", "share")
_WORK = (
    *("file", "batch", "moodle_id", "notes", "attention"),
    *("upload", "handed_in", "changed_in", "lowered", "upload_run", "uploaded"),
)
_STUDENT = ("key", "handles", "attention", "told", "seen_in", "forgotten")
_TERM = (
    *("runs", "due", "settled", "notes", "gpus", "gaps"),
    *("canvas_export", "canvas_columns", "worksheets", "fresh"),
)


def student_document(student: Student) -> Document:
    def lessons(works: dict[str, Work]) -> Document:
        return {
            name: _stored(work, _WORK)
            | {"marks": {item: _stored(mark, _MARK) for item, mark in work.marks.items()}}
            for name, work in works.items()
        }

    return {
        "format": FORMAT,
        **_stored(student, _STUDENT),
        "person": _stored(student.person, _PERSON),
        "lessons": lessons(student.lessons),
        "forgotten_lessons": lessons(student.forgotten_lessons),
    }


def read_student(document: Document) -> Student:
    def lessons(works: Document) -> dict[str, Work]:
        return {
            name: Work(
                {item: Mark(**_picked(mark, _MARK)) for item, mark in work["marks"].items()},
                **_picked(work, _WORK),
            )
            for name, work in works.items()
        }

    if document["format"] == 1:
        document = _student_from_1(document)
    return Student(
        **_picked(document, _STUDENT),
        person=Person(**_picked(document["person"], _PERSON)),
        lessons=lessons(document["lessons"]),
        forgotten_lessons=lessons(document["forgotten_lessons"]),
    )


def term_document(term: Term) -> Document:
    return {"format": FORMAT, **_stored(term, _TERM)}


def read_term(document: Document, students: list[Student]) -> Term:
    if document["format"] == 1:
        document = _term_from_1(document, students)
    return Term(**_picked(document, _TERM))


def is_digest_from_1(stored: str, answer: str) -> bool:
    """Whether `stored` is what format 1 kept for this answer: a digest without white space."""
    return stored == digest("".join(answer.split()))


def _student_from_1(old: Document) -> Document:
    added = {"upload": 0, "changed_in": 0, "lowered": "", "upload_run": 0, "uploaded": None}
    added |= {"handed_in": ""}
    lessons = {name: work | added for name, work in old["lessons"].items()}
    for work in lessons.values():
        work["marks"] = {item: mark | {"share": 0.0} for item, mark in work["marks"].items()}
    new = {"told": [], "seen_in": 0, "forgotten": False, "forgotten_lessons": {}}
    return old | new | {"lessons": lessons}


def _term_from_1(old: Document, students: list[Student]) -> Document:
    """Every lesson with a record was due, and only the headings of Canvas's export were kept."""
    ignored, columns = old.get("ignored"), old.get("canvas_columns")
    return {
        "runs": 0,
        "due": sorted({name for student in students for name in student.lessons}),
        "settled": [],
        "notes": [f"Files that belong to no student: {', '.join(ignored)}."] if ignored else [],
        "gpus": old.get("gpus", "simulated"),
        "gaps": old.get("gaps", []),
        "canvas_export": [["Student", "ID", *columns]] if columns else [],
        "canvas_columns": {},
        "worksheets": old.get("worksheets", {}),
        "fresh": list(old.get("worksheets", {})),
    }


def _stored(record: object, keys: tuple[str, ...]) -> Document:
    return {key: getattr(record, key) for key in keys}


def _picked(document: Document, keys: tuple[str, ...]) -> Document:
    return {key: document[key] for key in keys}
