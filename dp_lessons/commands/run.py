"""`dp-lessons run`: run an unchanged script on several GPUs."""

import argparse
import contextlib
import os
import runpy
import sys
from pathlib import Path
from types import TracebackType


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus",
        type=int,
        metavar="N",
        help="how many GPUs the script sees (default: 2, or one for each process under torchrun)",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as `python -m` does"
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS ...]",
        help="the script, and arguments that are passed on to it",
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        return _fail("name a script, as in: dp-lessons run --gpus 2 train.py")
    target = command[0]
    if not args.module and not Path(target).exists():
        return _fail(f"there is no file {target}")

    from dp_lessons.gpus import use_gpus

    count = args.gpus if args.gpus is not None else int(os.environ.get("LOCAL_WORLD_SIZE", 2))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to the script
            use_gpus(count)
    except (ValueError, RuntimeError) as error:
        return _fail(str(error))

    sys.argv = command
    sys.path[0] = os.getcwd() if args.module else str(Path(target).resolve().parent)
    try:
        if args.module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        frames = _script_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _script_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        entry = entry.tb_next
    return entry


def _fail(message: str) -> int:
    print(f"dp-lessons run: {message}", file=sys.stderr)
    return 2
