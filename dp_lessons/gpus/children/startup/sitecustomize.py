"""Python runs this as a child of a simulated process starts. It waits for `import torch`.

It imports nothing that Python has not loaded already, so other children pay nothing.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _AfterTorch:
    """Starts the simulation when torch, and any of our modules that asked for it, is loaded."""

    def __init__(self) -> None:
        self._depth = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" and (self._depth or not name.startswith("dp_lessons.")):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)  # type: ignore[arg-type]
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            loader, load = spec.loader, spec.loader.exec_module

            def load_and_start(module: object) -> None:
                del loader.exec_module
                self._depth += 1
                try:
                    load(module)  # type: ignore[arg-type]
                finally:
                    self._depth -= 1
                if not self._depth and "torch" in sys.modules and self in sys.meta_path:
                    sys.meta_path.remove(self)  # type: ignore[arg-type]
                    _start()

            loader.exec_module = load_and_start  # type: ignore[method-assign]
        return spec


def _start() -> None:
    from importlib import import_module, util

    if util.find_spec("dp_lessons") is None:  # the parent ran from a folder, uninstalled
        sys.path.append(os.path.normpath(os.path.join(_HERE, *[os.pardir] * 4)))
    import_module("dp_lessons.gpus.selection").simulate_as_parent_did()


def _run_the_hidden_one() -> None:
    """This file hides any other `sitecustomize`."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if os.environ.get("DP_LESSONS_HARDWARE"):
        sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
    _run_the_hidden_one()
