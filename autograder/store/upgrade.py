"""Reads the records of formats 1 and 2, which kept one hand-in for each student and lesson."""

import re
from dataclasses import dataclass

from autograder.store.facts import Lms, digest
from autograder.store.formats import FORMAT, Document
from autograder.store.published import MarkChange


@dataclass
class OldPublication:
    """What an old folder says of its last results. They can otherwise be computed again."""

    in_upload: set[tuple[str, str]]  # students and lessons
    falls: list[MarkChange]


def upgraded_student(old: Document) -> Document:
    if old["format"] == FORMAT:
        return old
    history: dict[str, list[Document]] = {}
    for name, work in old.get("forgotten_lessons", {}).items():
        # Forgetting a student set their lessons aside too. Now the student's own flag does that.
        history[name] = [_work(work) | {"forgotten": not old["forgotten"]}]
    for name, work in old["lessons"].items():
        history.setdefault(name, []).append(_work(work))
    told = old.get("told", [])
    return {
        "key": old["key"],
        "person": old["person"],
        "handles": old["handles"],
        "history": history,
        "notices": [{"text": text, "tell_student": text in told} for text in old["attention"]],
        "last_run": old.get("seen_in", 0),
        "forgotten": old.get("forgotten", False),
    }


def upgraded_term(old: Document, students: list[Document]) -> Document:
    if old["format"] == FORMAT:
        return old
    if old["format"] == 1:
        old = _term_from_1(old, students)
    fresh, runs = old["fresh"], old["runs"]
    forgotten = {name for student in students for name in student.get("forgotten_lessons", {})}
    return {
        **{key: old[key] for key in ("runs", "settled", "notes", "gpus", "gaps", "canvas_export")},
        "counted": old["due"],
        "forgotten": sorted(forgotten - set(old["due"])),
        "latest": sorted({name for _, name, work in _works(students) if _is_latest(work, runs)}),
        "assignments": _canvas_assignments(students) + _moodle_assignments(old, students),
        "canvas_export_run": runs if "canvas" in fresh else -1,
        "canvas_columns": {
            name: heading
            for name, heading in old["canvas_columns"].items()
            if not _was_a_guess(name, heading)
        },
    }


def old_publication(term: Document, students: list[Document]) -> OldPublication:
    works = _works(students)
    runs = term.get("runs", 0)
    return OldPublication(
        {(key, name) for key, name, work in works if work.get("upload_run", 0) >= runs},
        [
            MarkChange(key, [name], f"{name}: {work['lowered']}", is_fall=True, serial=serial)
            for serial, (key, name, work) in enumerate(works, 1)
            if work.get("lowered")
        ],
    )


def is_digest_from_1(stored: str, answer: str) -> bool:
    """Whether `stored` is what format 1 kept for this answer: a digest without white space."""
    return stored == digest("".join(answer.split()))


def _work(old: Document) -> Document:
    kept = ("marks", "file", "notes", "attention", "batch", "upload", "handed_in")
    return {key: old[key] for key in kept if key in old} | {
        "first_run": old.get("changed_in", 0),
        "last_run": old.get("upload_run", 0),
        "forced": bool(old.get("lowered")) and not old["file"],
    }


def _works(students: list[Document]) -> list[tuple[str, str, Document]]:
    return [(s["key"], name, work) for s in students for name, work in s.get("lessons", {}).items()]


def _is_latest(work: Document, runs: int) -> bool:
    return work.get("changed_in", 0) == runs


def _canvas_assignments(students: list[Document]) -> list[Document]:
    uploads: dict[str, list[str]] = {}
    for _, name, work in _works(students):
        if work.get("upload"):
            uploads.setdefault(name, []).append(f"{work['upload']} {name}")
    return [
        {"id": -place, "lms": Lms.CANVAS, "lessons": [name], "uploads": uploads[name]}
        for place, name in enumerate(sorted(uploads), 1)
    ]


def _moodle_assignments(term: Document, students: list[Document]) -> list[Document]:
    """Lessons that came with the same participant numbers are one assignment."""
    participants: dict[str, dict[str, str]] = {name: {} for name in term["worksheets"]}
    for key, name, work in _works(students):
        if work["moodle_id"]:
            participants.setdefault(name, {})[key] = work["moodle_id"]
    assignments: list[Document] = []
    for name, numbers in sorted(participants.items()):
        same = [each for each in assignments if each["participants"].items() & numbers.items()]
        if same:
            same[0]["lessons"].append(name)
            same[0]["participants"] |= numbers
            continue
        assignments.append(
            {
                "id": len(assignments) + 1,
                "lms": Lms.MOODLE,
                "lessons": [name],
                "participants": numbers,
                "worksheet": term["worksheets"].get(name, []),
                "worksheet_run": term["runs"] if name in term["fresh"] else -1,
            }
        )
    return assignments


def _was_a_guess(lesson: str, heading: str) -> bool:
    """Format 2 took any column with the lesson's name in it, such as "Final Exam" for "final"."""
    name, title = (re.sub(r"[\W\d_]", "", text).casefold() for text in (lesson, heading))
    return name in title and not title.endswith(name)


def _term_from_1(old: Document, students: list[Document]) -> Document:
    """Every lesson with a record was due, and only the headings of Canvas's export were kept."""
    ignored, headings = old.get("ignored"), old.get("canvas_columns") or []
    due = sorted(
        {name for s in students for name in (*s.get("lessons", ()), *s.get("history", ()))}
    )
    columns = {}
    for name in due:
        for heading in headings:
            if name[3:].replace("_", " ") in heading.casefold():
                columns[name] = heading
    return {
        "runs": 0,
        "due": due,
        "settled": [],
        "notes": [f"Files that belong to no student: {', '.join(ignored)}."] if ignored else [],
        "gpus": old.get("gpus", "simulated"),
        "gaps": old.get("gaps", []),
        "canvas_export": [["Student", "ID", *headings]] if headings else [],
        "canvas_columns": columns,
        "worksheets": old.get("worksheets", {}),
        "fresh": list(old.get("worksheets", {})),
    }
