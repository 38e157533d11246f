"""Runs statements as a notebook kernel would, without the cost of starting one."""

import __future__

import ast
import asyncio
import builtins
import inspect
import io
import linecache
import sys
import types
from typing import Any

from autograder.sandbox.jobs import MAX_OUTPUT

_FUTURE_FLAGS = __future__.annotations.compiler_flag


class CappedOutput(io.TextIOWrapper):
    """Stands in for stdout and stderr, and keeps only the start of what is printed."""

    def __init__(self, null_device: io.BufferedWriter) -> None:
        super().__init__(null_device, encoding="utf-8")
        self.text = ""

    def write(self, text: str) -> int:
        self.text += text[: MAX_OUTPUT + 1 - len(self.text)]
        return len(text)


class Session:
    """A fresh `__main__` in which the statements of `cells` can be run one at a time."""

    def __init__(self, cells: list[str]) -> None:
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.namespace = vars(self._main)
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._statements = [ast.parse(source).body for source in cells]
        for cell, source in enumerate(cells):  # for inspect.getsource and torch.jit.script
            name = _filename(cell)
            linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        vars(builtins).update(display=lambda *args, **kwargs: None, get_ipython=self._shell)

    def run(self, cell: int, statement: int) -> None:
        tree = ast.Module([self._statements[cell][statement]], type_ignores=[])
        code = compile(tree, _filename(cell), "exec", self._flags, dont_inherit=True)
        self._flags |= code.co_flags & _FUTURE_FLAGS
        result = eval(code, self.namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(result)

    def _shell(self) -> Any:
        """A real IPython shell, made only if a magic asks for one."""
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        config = Config({"HistoryManager": {"enabled": False}})
        return InteractiveShell.instance(config=config, user_module=self._main)


def _filename(cell: int) -> str:
    return f"<cell {cell}>"
