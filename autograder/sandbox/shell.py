"""IPython's own shell, which runs cells as a kernel does, without the cost of starting one."""

import io
import signal
import traceback
from types import CodeType
from typing import Any

import matplotlib.pyplot as plt
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograder.sandbox.jobs import MAX_OUTPUT, CellResult, clip


class CappedOutput(io.TextIOWrapper):
    """Stands in for stdout and stderr, and keeps only the start of what is printed."""

    def __init__(self, null_device: io.BufferedWriter) -> None:
        super().__init__(null_device, encoding="utf-8")
        self.text = ""

    def write(self, text: str) -> int:
        self.text += text[: MAX_OUTPUT + 1 - len(self.text)]
        return len(text)


class _Compiler(CachingCompiler):
    """Names code after its cell's place in the notebook, which feedback can then quote."""

    cell = count = 0

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        self.count += 1  # magics compile code of their own, and each text needs its own name
        return f"<cell {self.cell}, run {self.count}>"


class Shell(InteractiveShell):
    """A shell with no screen: it draws no figure and formats no traceback."""

    _result = CellResult()
    _go_on = False
    system = InteractiveShell.system_raw  # the default needs a terminal device

    @classmethod
    def start(cls) -> "Shell":
        config = Config({"HistoryManager": {"enabled": False}})
        shell: Any = cls.instance(config=config, compiler_class=_Compiler)
        shell.display_formatter.format = lambda *args, **kwargs: ({}, {})
        return shell

    def run(self, source: str, number: int, skip_errors: bool = False) -> CellResult:
        """With `skip_errors`, a statement that raises does not end the cell."""
        self._result, self._go_on, self.compile.cell = CellResult(), skip_errors, number
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            outcome = self.run_cell(source, store_history=number > 0)
            if outcome.error_before_exec:
                self._note(outcome.error_before_exec)
        except KeyboardInterrupt as error:
            self._note(error)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        plt.close("all")
        return self._result

    async def run_code(self, code_obj: CodeType, result: Any = None, **options: Any) -> bool:
        failed = await super().run_code(code_obj, result, **options)
        if not failed or result is None or result.error_in_exec is None:
            return bool(failed)
        self._note(result.error_in_exec)
        return not self._go_on or isinstance(result.error_in_exec, KeyboardInterrupt | SystemExit)

    def _note(self, error: BaseException) -> None:
        result, here = self._result, f"<cell {self.compile.cell},"
        result.error = clip(traceback.format_exception_only(error)[-1].strip(), 300)
        frames = traceback.walk_tb(error.__traceback__)
        lines = (line for frame, line in frames if frame.f_code.co_filename.startswith(here))
        result.line = next(lines, error.lineno if isinstance(error, SyntaxError) else 0) or 0
        if isinstance(error, ImportError | OSError):
            result.lacking = result.lacking or result.error

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        pass

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        pass
