"""Runs a function in a rank with every watcher on."""

import os
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.multiprocessing

from dp_lessons.gpus import CollectiveError, is_simulated
from dp_lessons.gpus.collectives import groups, job
from dp_lessons.gpus.ranks.rank import end_now
from dp_lessons.introspect.source_lines import script_lines
from .log import RankLog
from .watchers.base import RankWatch, here
from .watchers.collectives import Collectives
from .watchers.loaders import Loaders
from .watchers.models import Models
from .watchers.noise import Noise
from .watchers.places import Files, Gpus
from .watchers.steps import Steps


def record(folder: Path, steps: int | None, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return _record(int(os.environ["RANK"]), folder, steps, fn, args)


def _record_spawned(index: int, folder: Path, steps: int | None, fn: Any, args: Any) -> None:
    RankLog(folder, index).path.unlink(missing_ok=True)
    _record(index, folder, steps, fn, (index, *args))


def _record(rank: int, folder: Path, steps: int | None, fn: Any, args: Any) -> Any:
    watch = RankWatch(RankLog(folder, rank))
    if not is_simulated():
        groups.install(watch.patches)
    models = Models(watch)
    loaders = Loaders(watch, models, Noise(watch))

    def stop_if_enough(made: int) -> None:
        if made == steps:  # not by an exception, which would run the script's own clean-up
            loaders.finish()
            watch.write("stopped", here(), steps=steps)
            end_now()

    Steps(watch, models, stop_if_enough), Collectives(watch), Gpus(watch), Files(watch)
    watch.after_method(groups, "join", lambda *call: watch.write("joined", here()))
    _follow_spawn(watch, folder, steps)
    try:
        with watch:
            return fn(*args)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            models.report_arrivals()
            _write_error(watch, error)
        raise
    finally:
        loaders.finish()
        watch.switch_off()


def _write_error(watch: RankWatch, error: BaseException) -> None:
    """A library may have wrapped the checker's error, or failed on its way out."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, CollectiveError):
        cause = cause.__cause__ or cause.__context__
    while cause and isinstance(cause.__context__, Exception) and not cause.__suppress_context__:
        error = cause = cause.__context__  # the collective was in a `finally` block
    fault = getattr(cause, "fault", None)
    frames = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    line = next(reversed(script_lines(frames)), None)
    if fault:
        watch.write("fault", line, fault=asdict(fault))
    else:
        watch.write("error", line, type=type(error).__name__, message=str(error))


def _follow_spawn(watch: RankWatch, folder: Path, steps: int | None) -> None:
    """If the script starts its own ranks, one copy of it goes on, and those are recorded."""
    original, size = torch.multiprocessing.spawn, int(os.environ["WORLD_SIZE"])

    def spawn(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any) -> Any:
        if job.job.checker or nprocs == 1:
            return original(fn, args, nprocs, *rest, **kwargs)
        if nprocs != size:
            raise ValueError(
                f"The script starts {nprocs} ranks itself. Ask for as many, not {size}."
            )
        watch.switch_off()
        if watch.rank:
            end_now()
        for name in ("RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID", job.ENDED_RANKS):
            os.environ.pop(name, None)
        return original(_record_spawned, (folder, steps, fn, args), nprocs, *rest, **kwargs)

    watch.patches.replace(torch.multiprocessing, spawn=spawn)
