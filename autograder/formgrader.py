"""Opens a graded folder in nbgrader's Formgrader."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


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
