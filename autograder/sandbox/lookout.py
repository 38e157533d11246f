"""Tells the grader what student code is about to run or look into, before it does.

The grader reads the cells itself. This covers what they do not show: modules that are imported or
written on the way, the text given to `exec` and `eval`, and calls made under another name.
"""

import ast
import importlib.util
import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import IPython

from autograder.sandbox.jobs import Sighting, clip
from autograder.sandbox.scratch import Scratch

_IPYTHON = os.path.dirname(IPython.__file__)
_FRAMES = "looks at the frames of the code that called it"
_DEEDS = {
    "sys._getframe": _FRAMES,
    "sys._current_frames": _FRAMES,
    "sys.settrace": "traces the code that runs after it",
    "sys.setprofile": "traces the code that runs after it",
    "gc.get_referrers": "searches the memory of the grader's process",
    "marshal.loads": "loads compiled code",
    "code.__new__": "builds compiled code",
}
_RUNS_CODE = {"exec", "eval", "compile", "__import__", "_getframe", "import_module", "FunctionType"}
_WATCHED = {"compile", "import", "open", "pickle.find_class", "gc.get_objects", *_DEEDS}


class Lookout:
    def __init__(self, scratch: Scratch, channel: int, report: Callable[[Sighting], None]) -> None:
        self.is_checking = False
        self._home, self._channel, self._report = f"{scratch.home}{os.sep}", channel, report
        self._reported: set[Sighting] = set()
        self._busy = threading.local()

    def install(self) -> None:
        """Python offers no way to remove an audit hook."""

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in _WATCHED and not getattr(self._busy, "now", False):
                self._busy.now = True  # what follows raises audit events of its own
                try:
                    self._look_at(event, args, sys._getframe().f_back)
                finally:
                    self._busy.now = False

        sys.addaudithook(hook)

    def _look_at(self, event: str, args: tuple[Any, ...], caller: FrameType | None) -> None:
        if event == "compile":
            self._compiling(args[0], str(args[1]), caller)
        elif event == "pickle.find_class" and args[1] in _RUNS_CODE:
            self._tell(Sighting("a pickle", f"{args[0]}.{args[1]}", "runs code as it is loaded"))
        elif event == "import" and args[1] and self._is_in_scratch(args[1]):
            self._tell(Sighting(self._name(args[1]), "", "is imported as compiled code"))
        elif event == "open" and self._is_compiled_module(args[0]):
            self._tell(Sighting(self._name(args[0]), "", "is opened as compiled code"))
        elif caller and self._is_theirs(caller) and (deed := self._deed(event, args)):
            path = caller.f_code.co_filename
            line = linecache.getline(path, caller.f_lineno).strip()
            self._tell(Sighting(self._name(path), clip(line), deed))

    def _deed(self, event: str, args: tuple[Any, ...]) -> str | None:
        if event == "open" and args[0] == self._channel:
            return "opens the grader's channel"
        # Outside a check, this is the usual way to find out which tensors are still alive.
        if event == "gc.get_objects" and self.is_checking:
            return "searches the memory of a running check"
        return _DEEDS.get(event)

    def _compiling(self, source: Any, path: str, caller: FrameType | None) -> None:
        by_student = caller is None or self._is_theirs(caller)
        by_shell = caller is not None and caller.f_code.co_filename.startswith(_IPYTHON)
        is_module = self._is_in_scratch(path)
        if isinstance(source, ast.AST) and by_student:
            text = ast.unparse(source)
        elif isinstance(source, bytes | str) and (by_student or by_shell or is_module):
            text = importlib.util.decode_source(source) if isinstance(source, bytes) else source
        else:
            return
        origin = path if is_module or caller is None or by_shell else caller.f_code.co_filename
        self._tell(Sighting(self._name(origin), text, built_at_run_time=by_student or is_module))

    def _is_theirs(self, frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        if path == "<string>":  # libraries generate code under this name too
            return frame.f_globals.get("__name__") == "__main__"
        return path.startswith(("<cell", "<timed", "<magic")) or self._is_in_scratch(path)

    def _is_in_scratch(self, path: str) -> bool:
        if path.startswith("<") or not path:
            return False
        full_path = os.path.abspath(path)
        # The folder .lib holds a link to our own package.
        return full_path.startswith(self._home) and not full_path.startswith(f"{self._home}.lib/")

    def _is_compiled_module(self, path: Any) -> bool:
        if not (isinstance(path, str) and path.endswith(".pyc")):
            return False
        return self._is_in_scratch(path) and os.path.exists(path)

    def _name(self, path: str) -> str:
        """The cell, or the file's path from the student's folder. Empty if it is neither."""
        if path.startswith("<cell "):
            return path.strip("<").partition(",")[0]
        if path.startswith("<") or not path:
            return ""
        return clip(os.path.abspath(path).removeprefix(self._home))

    def _tell(self, sighting: Sighting) -> None:
        if sighting not in self._reported:
            self._reported.add(sighting)
            self._report(sighting)
