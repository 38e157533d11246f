"""Keeps a copy of the gradebook, the only home of manual marks, and notices when marks vanish."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from autograder.errors import GradingError
from autograder.store.folder import Folder
from autograder.store.gradebook import Gradebook, ManualMarks

_GRADES = "SELECT id, manual_score IS NOT NULL OR extra_credit IS NOT NULL FROM grade"


@contextlib.contextmanager
def guarded_gradebook(folder: Folder, has_grades: bool) -> Iterator[Gradebook]:
    """The gradebook, if it is whole. It is copied before and after the block.

    `has_grades` says that grades have been written into it before.
    """
    path = folder.root / "gradebook.db"
    try:
        _require_whole(folder, path, has_grades)
        with contextlib.closing(Gradebook(path)) as gradebook:
            folder.write(_copy(folder), gradebook.as_bytes())
            yield gradebook
            folder.write(_copy(folder), gradebook.as_bytes())
    except sqlite3.OperationalError as error:  # a full disk, or another program's lock
        raise GradingError(
            f"cannot use {path}: {error}. No mark is lost; put that right and run the same "
            "command again"
        ) from error


def marks_at_last_command(folder: Folder) -> ManualMarks:
    """From the copy. Format 1 made none, so there the gradebook itself is read."""
    for path in (_copy(folder), folder.root / "gradebook.db"):
        if _grades(path):
            with contextlib.closing(Gradebook(path)) as gradebook:
                return gradebook.manual_marks()
    return ManualMarks()


def restore(folder: Folder) -> str:
    """Set the gradebook aside and put its copy, if any, in its place. Says what was done."""
    path, said = folder.root / "gradebook.db", []
    if path.exists():
        aside = path.with_name(f"gradebook.{time.strftime('%Y-%m-%d-%H%M%S')}.db")
        for ending in ("", "-journal"):  # the journal would be played into the copy
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{ending}").rename(f"{aside}{ending}")
        said.append(f"The gradebook was set aside as {aside}.")
    if _grades(_copy(folder)) is None:
        return " ".join([*said, "There is no copy, so manual marks must be entered again."])
    folder.write(path, _copy(folder).read_bytes())
    return " ".join([*said, f"Manual marks are now as they were on {_copied_on(folder)}."])


def _require_whole(folder: Folder, path: Path, has_grades: bool) -> None:
    found, copied = _grades(path), _grades(_copy(folder))
    if found is None and path.exists() and path.stat().st_size:
        trouble = "is damaged"
    elif has_grades and not found:
        trouble = "has been emptied" if path.exists() else "is missing"
    elif any(manual and row not in (found or {}) for row, manual in (copied or {}).items()):
        trouble = "has lost manual marks"
    else:
        return
    remedy = "start a new one, without manual marks: there is no copy"
    if copied is not None:
        remedy = f"go back to the copy made on {_copied_on(folder)}"
    raise GradingError(
        f"the gradebook {path} {trouble}, so nothing was changed. Put it back from a backup, or "
        f"run `dp-grade restore --out {folder.root}` to {remedy}"
    )


def _grades(path: Path) -> dict[str, bool] | None:
    """Whether each grade is manual, by its row. None unless the file is a sound gradebook."""
    if not path.is_file():
        return None
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
        try:
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                return {} if path.stat().st_size else None
            sound = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
            return dict(database.execute(_GRADES)) if sound else None
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname in ("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_CANTOPEN"):
                raise
            return None


def _copy(folder: Folder) -> Path:
    return folder.state / "gradebook-copy.db"


def _copied_on(folder: Folder) -> str:
    return time.strftime("%Y-%m-%d at %H:%M", time.localtime(_copy(folder).stat().st_mtime))
