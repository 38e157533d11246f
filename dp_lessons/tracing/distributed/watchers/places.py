"""The GPUs and the files that a rank uses."""

import os
import sys
import tempfile
from typing import Any

import torch
from torch import Tensor

from dp_lessons.introspect.source_lines import is_installed
from .base import RankWatch, here

_PLACING = {"to", "cuda", "tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "eye"}
_PLACING |= {"rand", "randn", "randint", "randperm", "linspace", "type"}
_UNLOCK = 8  # fcntl.LOCK_UN


class Gpus:
    def __init__(self, watch: RankWatch) -> None:
        self.watch = watch
        self._used = {-1}
        watch.after(lambda name: name in _PLACING or name.endswith("_like"), self._after_placing)

    def _after_placing(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if isinstance(result, Tensor) and (index := result.get_device()) not in self._used:
            self._used.add(index)
            gpu = (
                f"{os.environ.get('GROUP_RANK', 0)}/{torch.cuda.get_device_properties(index).uuid}"
            )
            self.watch.write(
                "gpu", here(), index=index, gpu=gpu, current=torch.cuda.current_device()
            )


class Files:
    """Sees what Python opens or renames, and `torch.save`, which writes from C++."""

    def __init__(self, watch: RankWatch) -> None:
        self.watch, self._holds_lock = watch, False
        cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        temporary = [os.path.join(tempfile.gettempdir(), name) for name in ("dp-lessons-", "torch")]
        self._skipped = (
            "/dev/",
            "/proc/",
            "/sys/",
            os.path.dirname(os.__file__),
            cache,
            *temporary,
        )
        sys.addaudithook(self._on_audit)
        watch.after_method(torch, "save", self._after_save)

    def _after_save(self, result: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        self._note(f, "write")

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            writes = args[2] & (os.O_WRONLY | os.O_RDWR)
            self._note(
                args[0], "append" if args[2] & os.O_APPEND else "write" if writes else "read"
            )
        elif event == "os.rename":
            self._note(args[1], "write")
        elif event in ("fcntl.flock", "fcntl.lockf"):
            self._holds_lock = args[1] != _UNLOCK

    def _note(self, file: Any, use: str) -> None:
        if self._holds_lock or not isinstance(file, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(file))
        if path.startswith(self._skipped) or path.endswith(".lock") or "__pycache__" in path:
            return
        if not is_installed(os.path.dirname(path)) and not os.path.isdir(path):
            watch, node = self.watch, os.environ.get("GROUP_RANK")
            about = {"calls": watch.calls, "members": watch.members, "node": node}
            watch.write("file", here(), path=path, use=use, **about)
