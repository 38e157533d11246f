"""Reads a notebook as people save it. Outputs are dropped, and no schema is enforced."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyjson5

from autograder.intake.files import Unreadable
from autograder.intake.text import decode

MAX_SOURCE = 1_000_000  # characters of code in one notebook
MAX_CELLS = 5_000

_SCRIPT_CELL = re.compile(r"^# ?(?:%%|In\[[ \d]*\]:).*$", re.M)


@dataclass(frozen=True)
class Cell:
    """`labels` are the ids by which the file ties the cell to one of ours."""

    kind: str  # "code", "markdown" or "raw"
    source: str
    labels: frozenset[str] = frozenset()
    run_number: int | None = None


@dataclass(frozen=True)
class Notebook:
    cells: list[Cell] = field(default_factory=list)
    lesson: str | None = None  # what its metadata claims


def squeezed(text: str) -> str:
    """Text without its white space, which editors change."""
    return "".join(text.split())


def looks_like_notebook(head: bytes) -> bool:
    text = decode(head).lstrip("\ufeff \t\r\n")
    return text.startswith("{") and bool(re.search(r'"(cells|nbformat|metadata)"', text))


def read_notebook(data: bytes) -> Notebook:
    document = _parse(decode(data))
    cells = _get(document, "cells")
    if cells is None and isinstance(sheets := _get(document, "worksheets"), list) and sheets:
        cells = _get(sheets[0], "cells")  # format 3
    if not isinstance(cells, list):
        raise Unreadable("is JSON but not a notebook: it has no list of cells")
    lesson = _get(document, "metadata", "dp_lessons", "lesson")
    return _within_limits(
        Notebook(
            [_cell(cell) for cell in cells if isinstance(cell, dict)],
            lesson if isinstance(lesson, str) else None,
        )
    )


def read_script(data: bytes) -> Notebook:
    """A notebook exported as Python: cells by their markers, else one for each statement."""
    text = _tidy(decode(data))
    _within_limits(Notebook([Cell("code", text)]))
    markers = _SCRIPT_CELL.findall(text)
    if not markers:
        return _within_limits(Notebook([Cell("code", part) for part in _statements(text)]))
    cells = [
        Cell("markdown", re.sub(r"(?m)^# ?", "", body).strip())
        if "[markdown]" in marker
        else Cell("code", body.strip("\n"))
        for marker, body in zip(["", *markers], _SCRIPT_CELL.split(text), strict=True)
    ]
    return _within_limits(Notebook(cells))


def _statements(text: str) -> list[str]:
    text = re.sub(r"(?m)^(?=[!%])", "# ", text)
    try:
        ends = [0, *(statement.end_lineno or 0 for statement in ast.parse(text).body)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [text]
    lines = text.split("\n")
    return ["\n".join(lines[start:end]) for start, end in pairwise(ends)]


def _parse(text: str) -> Any:
    text = text.strip("\0\x1a \t\r\n")
    if not text:
        raise Unreadable("is empty")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        # Hand-editing or pasting leaves comments, trailing commas and text around the object.
        with contextlib.suppress(pyjson5.Json5Exception, ValueError):
            if isinstance(document := pyjson5.decode(text[text.index("{") :], some=True), dict):
                return document
        raise Unreadable(_why_not_json(text, error)) from error


def _why_not_json(text: str, error: Exception) -> str:
    if re.search(r"^<{7} ", text, re.M):
        return "has unresolved merge conflicts"
    for start, kind in (("<", "a web page"), ("%PDF", "a PDF"), ("{\\rtf", "rich text")):
        if text.startswith(start):
            return f"is {kind}, not a notebook"
    if isinstance(error, json.JSONDecodeError):
        return f"is cut short or damaged: it stops being valid JSON at line {error.lineno}"
    return "is not valid JSON"


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell(raw: dict[str, Any]) -> Cell:
    source = raw.get("source", raw.get("input"))
    if isinstance(source, list):
        lines = [line for line in source if isinstance(line, str)]
        ended = any(line.endswith(("\n", "\r")) for line in lines)
        source = ("" if ended else "\n").join(lines)
    labels = (
        raw.get("id"),
        _get(raw, "metadata", "id"),  # where Colab keeps it
        _get(raw, "metadata", "nbgrader", "grade_id"),
    )
    kind, number = raw.get("cell_type", "code"), raw.get("execution_count")
    return Cell(
        kind if kind in ("code", "raw") else "markdown",
        _tidy(source) if isinstance(source, str) else "",
        frozenset(label for label in labels if isinstance(label, str)),
        number if isinstance(number, int) else None,
    )


def _tidy(text: str) -> str:
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").replace("\0", "")
    return text.encode("utf-8", "replace").decode()


def _within_limits(notebook: Notebook) -> Notebook:
    if len(notebook.cells) > MAX_CELLS:
        raise Unreadable(f"has more than the limit of {MAX_CELLS:,} cells")
    if sum(len(cell.source) for cell in notebook.cells if cell.kind == "code") > MAX_SOURCE:
        raise Unreadable(f"has more than the limit of {MAX_SOURCE:,} characters of code")
    return notebook
