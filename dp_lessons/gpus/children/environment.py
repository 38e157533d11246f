"""The two environment variables through which a child learns of the simulation."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from dp_lessons.gpus.hardware import Hardware

HARDWARE = "DP_LESSONS_HARDWARE"  # `startup/sitecustomize.py` has this name too
_STARTUP = str(Path(__file__).with_name("startup"))


def pass_on(hardware: Hardware | None) -> None:
    """Set the variables, or with None take out what was put there, and nothing else."""
    path = os.environ.get("PYTHONPATH")
    entries = [] if path is None else [p for p in path.split(os.pathsep) if p != _STARTUP]
    if hardware:
        # An empty entry after ours would put the current folder on the path.
        entries = [_STARTUP] if entries == [""] else [_STARTUP, *entries]
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)
    if hardware:
        os.environ[HARDWARE] = json.dumps(asdict(hardware))
    else:
        os.environ.pop(HARDWARE, None)


def inherited() -> Hardware | None:
    text = os.environ.get(HARDWARE)
    return Hardware(**json.loads(text)) if text else None
