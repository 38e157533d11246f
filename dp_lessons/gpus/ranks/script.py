"""Runs a script or a module in this process, as `python` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path


def run_script(command: Sequence[str], is_module: bool = False) -> None:
    target, sys.argv = command[0], list(command)
    sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")
