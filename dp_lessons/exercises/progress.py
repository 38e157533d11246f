"""The latest verdict of each exercise, kept beside the learner's notebooks.

One small file an exercise, so that two open notebooks never write the same file.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

from dp_lessons.exercises.verdict import Status
from dp_lessons.layout import lesson_stem

FORMAT = 1
STATE_FOLDER = ".dp-lessons"


def notebooks_folder() -> Path:
    """Where a kernel started, whatever `os.chdir` has done since. Elsewhere, the working folder."""
    ipython = sys.modules.get("IPython")
    return Path(getattr(ipython and ipython.get_ipython(), "starting_dir", ""))


def record(exercise_id: str, status: Status, folder: Path | None = None) -> None:
    """Note a verdict if `folder` holds the course. A read-only folder must not spoil a check."""
    folder = folder or notebooks_folder()
    with contextlib.suppress(OSError):
        if (folder / STATE_FOLDER).is_dir() or any(
            folder.glob(f"??_{lesson_stem(exercise_id)}*.ipynb")
        ):
            path = _path(folder, exercise_id)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}.tmp")
            draft.write_text(json.dumps({"format": FORMAT, "status": status}), encoding="utf-8")
            draft.replace(path)


def recall(exercise_id: str, folder: Path) -> Status:
    """The noted status. A missing or damaged note is made again by the next check."""
    try:
        return Status(json.loads(_path(folder, exercise_id).read_bytes())["status"])
    except (OSError, ValueError, KeyError, TypeError):
        return Status.NOT_ATTEMPTED


def _path(folder: Path, exercise_id: str) -> Path:
    return folder / STATE_FOLDER / "progress" / f"{exercise_id}.json"
