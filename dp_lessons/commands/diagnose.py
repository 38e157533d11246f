"""`dp-lessons diagnose FILE:FUNCTION`."""

import argparse
import json
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

SOUND, FAULTY, NOT_RUN = 0, 1, 2


class _BadTarget(Exception):
    """The file or function does not give a call to diagnose."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if no fault is found, 1 if one is, 2 if nothing could be run."
    parser.add_argument(
        "target",
        metavar="FILE:FUNCTION",
        help="a function without arguments that returns (module, args) or (module, args, kwargs)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    about = "accept a known finding, so that it leaves the status at 0; may be repeated"
    parser.add_argument("--ignore", action="append", default=[], metavar="KIND[:PATH]", help=about)
    parser.add_argument("--dim", type=int, help="the batch axis (default: the wrapper's, or 0)")
    parser.add_argument(
        "--gpus",
        type=int,
        action="append",
        choices=range(2, 9),
        metavar="N",
        help="a number of GPUs to try, from 2 to 8; may be repeated (default: 2, 3 and 4)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        path, name = _split(args.target)
        from dp_lessons.diagnosis import diagnose
        from dp_lessons.diagnosis.findings import checked_ignore
        from dp_lessons.gpus import using_gpus

        try:
            checked_ignore(args.ignore)
        except ValueError as error:
            raise _BadTarget(error) from None
        # The file may call .cuda() as it builds the model, and may print; stdout is for the result.
        with using_gpus(max(args.gpus or [2])), redirect_stdout(sys.stderr):
            diagnosis = diagnose(
                *_load(path, name), dim=args.dim, gpus=args.gpus, ignore=args.ignore
            )
    except _BadTarget as error:
        print(f"dp-lessons diagnose: {error}", file=sys.stderr)
        return NOT_RUN
    except (Exception, SystemExit):  # status 1 must always mean a finding
        traceback.print_exc()
        print(f"dp-lessons diagnose: could not run {args.target}", file=sys.stderr)
        return NOT_RUN
    print(json.dumps(diagnosis.to_dict(), indent=2) if args.json else diagnosis)
    return SOUND if diagnosis.ok else FAULTY


def _split(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise _BadTarget(f"expected FILE:FUNCTION, such as model.py:example, not {target!r}")
    if not Path(file).is_file():
        raise _BadTarget(f"there is no file {file}")
    return Path(file), name


def _load(path: Path, name: str) -> tuple[Any, ...]:
    from torch import nn

    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    sys.argv = [str(path)]
    file = ModuleType("_diagnosed")  # not __main__, so the file's own script does not run
    file.__file__ = str(path)
    sys.modules[file.__name__] = file  # dataclasses and pickle look their module up
    exec(compile(path.read_bytes(), str(path), "exec"), vars(file))
    function = getattr(file, name, None)
    if not callable(function):
        raise _BadTarget(f"{path} has no function {name}")
    call = function()
    if not (isinstance(call, tuple) and len(call) in (2, 3) and isinstance(call[0], nn.Module)):
        raise _BadTarget(
            f"{name}() must return (module, args) or (module, args, kwargs), "
            f"not {type(call).__name__}"
        )
    return call
