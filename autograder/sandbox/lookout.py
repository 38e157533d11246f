"""Tells the grader what student code is about to run or look into, before it does.

The grader reads the cells itself. This covers what they do not show: modules that are imported or
written on the way, the text given to `exec` and `eval`, and calls made under another name.
"""

import ast
import contextlib
import importlib.util
import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import IPython

from autograder.sandbox.jobs import LOOKS_AT_FRAMES, Sighting, as_storable, clip
from autograder.sandbox.scratch import Scratch

_IPYTHON = os.path.dirname(IPython.__file__)
_DEEDS = {
    "sys._getframe": LOOKS_AT_FRAMES,
    "sys._current_frames": LOOKS_AT_FRAMES,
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
        match event, args:
            case "compile", (source, path):
                self._compiling(source, str(path), caller)
            case "pickle.find_class", (module, name) if name in _RUNS_CODE:
                self._tell(Sighting("a pickle", f"{module}.{name}", "runs code as it is loaded"))
            case "import", (_, path, *_) if path and self._is_in_scratch(path):
                self._tell(Sighting(self._name(path), "", "is imported as compiled code"))
            case "open", (path, *_) if self._is_compiled_module(path):
                self._tell(Sighting(self._name(path), "", "is opened as compiled code"))
            case _ if (
                caller and self._is_student_code(caller) and (deed := self._deed(event, args))
            ):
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
        by_student = caller is None or self._is_student_code(caller)
        by_shell = caller is not None and caller.f_code.co_filename.startswith(_IPYTHON)
        is_module = self._is_in_scratch(path)
        texts = set()
        if isinstance(source, ast.AST) and by_student:
            texts.add(ast.unparse(source))
        elif isinstance(source, bytes):
            # Python obeys a coding comment in bytes and not in a string, but reports both as bytes.
            if by_shell or (by_student and not is_module):
                texts.add(source.decode("utf-8", "replace"))
            if by_student or is_module:
                with contextlib.suppress(SyntaxError, UnicodeError, LookupError):
                    texts.add(importlib.util.decode_source(source))
        # For `exec` and `eval`, the place to show is the code that called them.
        origin = path if is_module or caller is None or by_shell else caller.f_code.co_filename
        is_built = by_student or is_module
        for text in sorted(texts):
            self._tell(Sighting(self._name(origin), as_storable(text), built_at_run_time=is_built))

    def _is_student_code(self, frame: FrameType) -> bool:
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
