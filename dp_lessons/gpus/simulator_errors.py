"""The simulator's own exception, and tracebacks that leave the simulator out."""

import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from dp_lessons.gpus.torch_versions import NEWEST_TESTED, OLDEST
from dp_lessons.introspect.source_lines import is_users, model_frames
from dp_lessons.layout import SIMULATOR_FOLDER


class NotSimulatedError(NotImplementedError):
    """Something that only real GPUs can do was asked of simulated ones."""


class UnsupportedTorchError(RuntimeError):
    """The installed torch has moved something that the simulator relies on."""

    @classmethod
    def caused_by(cls, error: Exception) -> "UnsupportedTorchError":
        cause = str(error).partition("\n")[0]
        return cls(
            f"The GPU simulator does not work with torch {torch.__version__} "
            f"({type(error).__name__}: {cause}). It is tested with torch {OLDEST} to "
            f'{NEWEST_TESTED}; to install one: pip install "torch=={NEWEST_TESTED}.*"'
        )


def not_simulated(what: str, advice: str = "It needs a real GPU.") -> NotSimulatedError:
    return NotSimulatedError(f"{what} cannot be simulated, and these GPUs are simulated. {advice}")


def refusing(what: str, advice: str = "It needs a real GPU.") -> Callable[..., NoReturn]:
    """Make a stand-in for a function that cannot be simulated."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_simulated(what, advice)

    return refuse


class SimulatedFigureWarning(UserWarning):
    """A figure from simulated GPUs does not mean what it would on real ones."""


_warned: set[str] = set()


def warn_of_figure(message: str) -> None:
    frames = enumerate(model_frames(), start=1)
    level = next((at for at, frame in frames if is_users(frame.f_code.co_filename)), 2)
    warnings.warn(message, SimulatedFigureWarning, stacklevel=level - 1)


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warn_of_figure(message)


def hide_own_frames(error: BaseException) -> None:
    """Drop the simulator's frames from the top of a traceback; follow it with a bare `raise`.

    On real GPUs that work happens in C++ and leaves no frames. DP_LESSONS_DEBUG=1 keeps them.
    """
    if os.environ.get("DP_LESSONS_DEBUG"):
        return
    entry = error.__traceback__
    while entry is not None and (
        entry.tb_frame.f_code.co_filename.startswith(SIMULATOR_FOLDER)
        or entry.tb_frame.f_code.co_name == "redispatch_function"
    ):
        entry = entry.tb_next
    error.__traceback__ = entry
