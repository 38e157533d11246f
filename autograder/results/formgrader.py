"""Makes a graded folder an nbgrader course, and opens it in Formgrader."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from autograder.store.folder import Folder
from autograder.store.gradebook import COURSE_ID

_CONFIG = f"""\
c = get_config()
c.CourseDirectory.course_id = "{COURSE_ID}"

# Formgrader counts submissions by these folders. They are empty, so that its Autograde button
# cannot run student code unconfined.
c.CourseDirectory.submitted_directory = ".grader/handed-in"
c.Exchange.root = ".grader"
"""
_FEEDBACK = """
# Formgrader's own feedback shows hidden inputs, so it must not land among the students' pages.
c.CourseDirectory.feedback_directory = ".grader/formgrader-feedback"
"""


def write_config(folder: Folder) -> None:
    """What an instructor has put into the file stays."""
    path = folder.root / "nbgrader_config.py"
    text = path.read_text(encoding="utf-8") if path.exists() else _CONFIG
    folder.write(path, text if "feedback_directory" in text else text + _FEEDBACK)


def serve(out: Path, jupyter_options: Sequence[str]) -> int:
    """Run Jupyter in `out` until the instructor stops it, and return its exit status."""
    command = [
        *(sys.executable, "-P", "-m", "jupyterlab"),
        "--LabApp.default_url=/formgrader/gradebook",
        *(["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
        *jupyter_options,
    ]
    with subprocess.Popen(command, cwd=out) as server:
        # Ctrl-C reaches Jupyter from the terminal. We stay, to write the results afterwards.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminate = signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        try:
            return server.wait()
        finally:
            signal.signal(signal.SIGINT, interrupt)
            signal.signal(signal.SIGTERM, terminate)
