"""Sorts a folder or an archive into students: plain folders, nbgrader, Canvas or Moodle."""

import contextlib
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from autograder.errors import GradingError
from autograder.intake.files import CLASS_ARCHIVE, File, Unreadable, in_archive, in_folder, on_disk

_CANVAS = re.compile(r"(?P<name>[^_]*)_(?P<late>LATE_|late_)?(?P<id>\d+)_(?P<upload>\d+)_.+\.\w+")
_CANVAS_TEXT = re.compile(r"(?P<name>[^_]*?)_(?P<late>LATE_)?(?P<id>\d+)_(text|link)\.html")
_CANVAS_ANONYMOUS = re.compile(r"(?P<late>LATE_)?(?P<name>anon)_(?P<id>[^_]+)_(?P<upload>\d+)?.+")
_MOODLE = re.compile(r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_.+")
_NAMED_AS_A_LESSON = re.compile(r"\d\d_[a-z_]+( ?\(\d+\))?\.ipynb")
_NAMED_AS_A_CLASS = re.compile(r"submissions?|submitted|students|class", re.I)


@dataclass
class Handin:
    """All that one student handed in."""

    handle: str  # what the submission calls them
    name: str = ""
    canvas_id: str = ""
    moodle_id: str = ""
    late: bool = False
    files: list[File] = field(default_factory=list)


@dataclass
class Batch:
    handins: list[Handin]
    ignored: list[str]  # loose files that belong to nobody


def upload_number(file: File) -> int:
    """Canvas numbers uploads as they arrive. Other layouts give 0."""
    found = _CANVAS.fullmatch(file.path.parts[0])
    return int(found["upload"]) if found else 0


def find_students(path: Path, out: Path, cleanup: contextlib.ExitStack) -> Batch:
    """Group the files under `path` by student. They stay readable until `cleanup` closes."""
    try:
        files = _list(path, out, cleanup)
    except Unreadable as reason:
        raise GradingError(f"{path} {reason}") from reason
    files = _unwrap(_open_downloads(files, cleanup), "" if path.is_dir() else path.stem)
    owner = (path if path.is_dir() else path.parent).resolve().name
    handins: dict[tuple[str, str], Handin] = {}
    ignored = []
    for file in files:
        handin = _from_lms(file.path.parts[0])
        if handin is None and (len(file.path.parts) > 1 or file.open is None):
            handin, file = Handin(file.path.parts[0]), file.at(*file.path.parts[1:])
        elif handin is None and (file.is_archive or ".ipynb" in file.path.name.lower()):
            handin = _from_loose_file(file.path.name, owner)
        if handin is None:
            ignored.append(str(file.path))
            continue
        handin.handle = unicodedata.normalize("NFC", handin.handle)
        known = handins.setdefault((handin.handle, handin.moodle_id), handin)
        known.late |= handin.late
        if file.open is not None:
            known.files.append(file)

    namesakes = Counter(handle for handle, _ in handins)
    for handin in handins.values():
        if namesakes[handin.handle] > 1 and handin.moodle_id:
            handin.handle += f" ({handin.moodle_id})"
    return Batch(sorted(handins.values(), key=lambda handin: handin.handle), ignored)


def _list(path: Path, out: Path, cleanup: contextlib.ExitStack) -> list[File]:
    if (path / "submitted").is_dir():  # an nbgrader course folder
        path = path / "submitted"
    elif (path / "nbgrader_config.py").exists():
        raise Unreadable("is an nbgrader course without a submitted/ folder")
    if path.is_dir():
        return list(in_folder(path, skip=out.resolve()))
    file = on_disk(path, path.name)
    if file.is_archive or file.head(2) == b"PK":
        return list(in_archive(file, CLASS_ARCHIVE, cleanup))
    return [file]


def _open_downloads(files: list[File], cleanup: contextlib.ExitStack) -> list[File]:
    """A download from Canvas or Moodle, dropped into the folder, holds many students."""
    result = []
    for file in files:
        found = [file]
        if file.is_archive and len(file.path.parts) == 1 and not _from_lms(file.path.name):
            # If this fails, the archive is taken for one student's, who then gets the cause.
            with contextlib.suppress(Unreadable), contextlib.ExitStack() as opened:
                inside = list(in_archive(file, CLASS_ARCHIVE, opened))
                if any(_from_lms(entry.path.parts[0]) for entry in inside):
                    found = inside
                    cleanup.enter_context(opened.pop_all())
        result += found
    return result


def _unwrap(files: list[File], archive_name: str) -> list[File]:
    """Zipping or unzipping a class often puts one more folder around it."""
    while tops := {file.path.parts[0] for file in files if len(file.path.parts) > 1}:
        loose = [file.path for file in files if len(file.path.parts) == 1 and file.open]
        top = "submitted" if "submitted" in tops else min(tops)
        inside = [file.at(*file.path.parts[1:]) for file in files if file.path.parts[0] == top]
        inside = [file for file in inside if file.path.parts]
        alone = len(tops) == 1 and not any(_is_work(path) for path in loose)
        if not (top == "submitted" or (alone and _holds_a_class(top, inside, archive_name))):
            break
        files = inside
    return files


def _is_work(path: PurePosixPath) -> bool:
    return path.suffix in (".ipynb", ".zip") or _from_lms(path.name) is not None


def _holds_a_class(folder: str, files: list[File], archive_name: str) -> bool:
    if _from_lms(folder):
        return False
    if _NAMED_AS_A_CLASS.fullmatch(folder) or any(_from_lms(f.path.parts[0]) for f in files):
        return True
    notebooks = [file.path for file in files if file.path.suffix == ".ipynb"]
    if any(len(path.parts) == 1 for path in notebooks):
        return False
    # One student may keep a copy or two of a notebook in folders of their own, but hardly more.
    holders = Counter(name for _, name in {(path.parts[0], path.name) for path in notebooks})
    copies = max(holders.values(), default=0)
    several = len({path.parts[0] for path in notebooks}) > 1
    return copies > (1 if archive_name else 3) or (folder == archive_name and several)


def _from_lms(name: str) -> Handin | None:
    if found := _MOODLE.fullmatch(name):
        return Handin(found["name"], name=found["name"], moodle_id=found["id"])
    for pattern in (_CANVAS_ANONYMOUS, _CANVAS, _CANVAS_TEXT):
        if found := pattern.fullmatch(name):
            canvas_id = "" if pattern is _CANVAS_ANONYMOUS else found["id"]
            handle = f"{found['name']}_{found['id']}"
            return Handin(handle, canvas_id=canvas_id, late=bool(found["late"]))
    return None


def _from_loose_file(name: str, folder: str) -> Handin:
    """`ada.ipynb` is named after its student; `02_lost_buffers.ipynb` lies in their folder."""
    if _NAMED_AS_A_LESSON.fullmatch(name):
        return Handin(folder)
    stem = re.sub(r"( ?\(\d+\))?(\.(ipynb|zip|tar|t?gz|bz2|xz|txt|json))+$", "", name, flags=re.I)
    return Handin(re.sub(r"[-_ ]*\d\d_[a-z]+(_[a-z]+)*$", "", stem) or stem)
