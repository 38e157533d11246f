"""Sorts a batch into students, by one layout for all of it. Where unsure, it refuses."""

import contextlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autograder.catalogue import Course
from autograder.errors import GradingError
from autograder.intake.entries import Entries, Names, is_folder, is_work
from autograder.intake.files import File
from autograder.intake.lms_names import LmsName, canvas_names, moodle_name
from autograder.intake.wrapping import unwrapped
from autograder.store.facts import Lms, Person
from dp_lessons.render.wording import some_of

LAYOUTS = {
    "folders": "a folder, archive or notebook named after each student",
    "files": "each top-level file is another student, whatever it is called",
    "wrapped": "the students are one folder or archive further down",
    "single": "everything is one student's",
    "nbgrader": "a course folder, or its submitted/",
    "canvas": "Canvas's download",
    "canvas-groups": "Canvas's download of group work, with the groups in the roster",
    "moodle": "Moodle's download",
}


@dataclass
class Handin:
    """All that one student handed in."""

    handle: str  # what the submission calls them
    name: str = ""
    canvas_id: str = ""
    moodle_id: str = ""
    late: bool = False
    files: list[File] = field(default_factory=list)
    group: str = ""
    attention: list[str] = field(default_factory=list)
    times: dict[str, str] = field(default_factory=dict)  # by folder, or "" for all
    due: str = ""  # the LMS's own due time for this student, as it wrote it
    is_from_lms: bool = False  # its name is one that an LMS gives


@dataclass
class Batch:
    layout: str
    handins: list[Handin]
    notes: list[str] = field(default_factory=list)  # for the instructor

    @property
    def lms(self) -> Lms | None:
        """The system that it is a download from, if any."""
        if self.layout == "moodle":
            return Lms.MOODLE
        return Lms.CANVAS if self.layout.startswith("canvas") else None


def find_students(
    path: Path,
    entries: Entries,
    course: Course,
    cleanup: contextlib.ExitStack,
    people: Sequence[Person] = (),
    layout: str | None = None,
) -> Batch:
    """The files stay readable until `cleanup` closes. `people` are those already known."""
    if layout is not None and layout not in LAYOUTS:
        raise GradingError(f"there is no layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")
    names = Names(course, people)
    owner = (path.parent if path.suffix == ".ipynb" else path).resolve().name
    owner = owner if path.is_dir() else names.stem(owner)
    if layout == "single":
        files = [file for files in entries.values() for file in files if file.open]
        named = names.student_in(path.name) if path.suffix == ".ipynb" else ""
        if not named or (owner in names and named not in names):
            named = owner
        return Batch(layout, [Handin(named, files=files)])
    entries, is_nbgrader = unwrapped(entries, names, layout, cleanup)
    if layout in (None, "wrapped"):
        if names.are_one_students(entries) or _is_students_folder(owner, entries, names):
            return find_students(path, entries, course, cleanup, people, "single")
        is_nbgrader |= owner == "submitted" or (path / "submitted").is_dir()
        named_layout = None
        layout = _lms(entries, names) or ("nbgrader" if is_nbgrader else "folders")
    else:
        named_layout = layout

    from_lms = _from_lms(entries, layout, names, settled=bool(named_layout))
    rest = {top: files for top, files in entries.items() if top not in from_lms}
    by_name, ignored = _by_name(rest, names, named_layout)
    if from_lms:
        for handin in by_name:
            handin.attention.append(f"Their file is not named as in a {layout} download.")
    handins = _merged([*from_lms.values(), *by_name])
    notes = [f"Files that belong to no student: {', '.join(ignored)}."] if ignored else []
    return Batch(layout, sorted(handins, key=lambda handin: handin.handle), notes)


def _is_students_folder(owner: str, entries: Entries, names: Names) -> bool:
    """Whether the batch is named after a known student, and nothing in it after anybody."""
    if owner not in names or any(names.student_in(top) in names for top in entries):
        return False
    has_folders = any(map(is_folder, entries.values()))
    return not has_folders and _lms(entries, names) is None


def _lms(entries: Entries, names: Names) -> str | None:
    if any(map(moodle_name, entries)):
        return "moodle"
    found = canvas_names(entries, names.canvas_ids)
    first = [options[0] for options in found.values()]
    if any(option.id in names.canvas_ids or option.late or option.anonymous for option in first):
        return "canvas"
    others = sum(is_work(files) for top, files in entries.items() if top not in found)
    if len(found) <= others:
        return None
    if len({o.id for o in first}) < len(first) and len({o.name for o in first}) == 1:
        raise _unsure(list(found), "one student's files from Canvas", "canvas", "files")
    return "canvas"


def _from_lms(entries: Entries, layout: str, names: Names, settled: bool) -> dict[str, Handin]:
    found: dict[str, LmsName] = {}
    if layout == "moodle":
        found = {top: name for top in entries if (name := moodle_name(top))}
    elif layout.startswith("canvas"):
        for top, options in canvas_names(entries, names.canvas_ids).items():
            if len(options) > 1 and not settled:
                raise GradingError(
                    f"in {top}, the Canvas user id may be {' or '.join(o.id for o in options)}. "
                    "Pass Canvas's gradebook export as --roster, or --layout canvas for the first"
                )
            found[top] = options[0]
    else:
        return {}
    if not found:
        raise GradingError(f"no file in the batch is named as in a {layout} download")
    handins = {}
    for top, name in found.items():
        if layout != "moodle":
            handin = Handin(f"{name.name}_{name.id}", late=name.late)
            handin.canvas_id = "" if name.anonymous else name.id
        elif names.is_anonymous(name.name, name.id):
            anonymous = f"{name.name} {name.id}"
            handin = Handin(anonymous, anonymous, moodle_id=name.id)
        else:
            handin = Handin(name.name, name.name, moodle_id=name.id)
        files = (file for file in entries[top] if file.open)
        handin.files = [replace(file, prefix=name.prefix, upload=name.upload) for file in files]
        handin.is_from_lms = True
        handins[top] = handin
    return handins


def _by_name(entries: Entries, names: Names, layout: str | None) -> tuple[list[Handin], list[str]]:
    handins, loose, sources = [], [], defaultdict(list)
    stems = Counter(names.stem(top) for top in entries)
    for top, files in entries.items():
        if is_folder(files):
            inside = [file.at(*file.path.parts[1:]) for file in files if file.open]
            handins.append(Handin(top, files=inside))
        elif layout == "files":
            stem = names.stem(top)
            handle = stem if stems[stem] == 1 else top
            if is_work(files):
                handins.append(Handin(handle, files=files))
            else:
                loose.append(("", files[0]))
            continue
        elif is_work(files):
            handins.append(Handin(names.student_in(top) or names.stem(top), files=files))
        else:
            loose.append((names.student_in(top), files[0]))
            continue
        sources[handins[-1].handle if names.student_in(top) else ""].append(top)

    for handle, tops in sources.items():
        # A browser numbers files of one name, whether they are one student's or several students'.
        if len(tops) > 1 and any(map(names.is_numbered, tops)) and not (layout or handle in names):
            raise _unsure(tops, "one student's", "folders" if handle else "single", "files")
    for handin in handins:
        if not names.student_in(handin.handle):
            handin.attention.append("Their file is named after a lesson, not after a student.")
    handles = {handin.handle for handin in handins}
    owned = [(name, file) for name, file in loose if name in handles or name in names]
    handins += [Handin(name, files=[file]) for name, file in owned]
    return handins, [str(file.path) for name, file in loose if (name, file) not in owned]


def _merged(handins: list[Handin]) -> list[Handin]:
    """One hand-in for each student. Moodle's namesakes get their numbers."""
    students: dict[tuple[str, str], Handin] = {}
    for handin in handins:
        handin.handle = unicodedata.normalize("NFC", handin.handle)
        if (first := students.setdefault((handin.handle, handin.moodle_id), handin)) is not handin:
            first.late |= handin.late
            first.files += handin.files
    namesakes = Counter(handle for handle, _ in students)
    for handin in students.values():
        if namesakes[handin.handle] > 1 and handin.moodle_id:
            handin.handle += f" ({handin.moodle_id})"
    return list(students.values())


def _unsure(tops: list[str], reading: str, if_so: str, if_not: str) -> GradingError:
    shown = some_of(tops, most=3)
    return GradingError(
        f"{shown} may be {reading}, or several students'. Pass --layout {if_so} if they are one "
        f"student's, or --layout {if_not} if each file is another student's"
    )
