"""Warnings name the line that called torch, not the simulator's line that passed the call on."""

import sys
import warnings
from types import FrameType
from typing import Any

from dp_lessons.gpus.patcher import Patches
from dp_lessons.layout import SIMULATOR_FOLDER

_RELAYS = ("redispatch_function", "handle_torch_function")


def _is_relay(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(SIMULATOR_FOLDER) or frame.f_code.co_name in _RELAYS


def _caller(filename: str) -> FrameType | None:
    """The first frame of other code beyond the innermost one of a file."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename != filename:
        frame = frame.f_back
    while frame is not None and _is_relay(frame):
        # A function that handed itself to the mode is on the stack twice.
        handed_over = frame.f_code.co_name == "handle_torch_function"
        frame = frame.f_back.f_back if handed_over and frame.f_back else frame.f_back
    return frame


def install(patches: Patches) -> None:
    original = warnings._showwarnmsg  # type: ignore[attr-defined]
    overrides = sys.modules["torch.overrides"].__file__

    def show(warning: Any) -> None:
        relayed = warning.filename.startswith(SIMULATOR_FOLDER) or warning.filename == overrides
        if relayed and (frame := _caller(warning.filename)):
            warning.filename, warning.lineno = frame.f_code.co_filename, frame.f_lineno
        original(warning)

    patches.replace(warnings, _showwarnmsg=show)
