"""Runs the text of cells outside a notebook, to get at the answer that they define."""

import linecache
from collections.abc import Iterable
from typing import Any


def run_cells(sources: Iterable[str], namespace: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns the namespace. As in a notebook, a traceback can quote each cell's lines."""
    namespace = {"__name__": "__main__"} | (namespace or {})
    for source in sources:
        name = f"<source {len(linecache.cache)}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        exec(compile(source, name, "exec"), namespace)
    return namespace
