"""Turns a cell's text into plain Python, leaving out the magics that cannot affect an answer."""

import ast
import re
import warnings

# These only wrap ordinary code, whose definitions must stay visible to the analysis.
_WRAPPING_CELL = re.compile(r"\A(\s*(?:#.*\n\s*)*)%%(?:time|capture|prun)\b.*")
_WRAPPING_LINE = re.compile(r"^([ \t]*)%(?:time|prun)[ \t]+(?=\S)", re.M)
_AUTOMAGIC = re.compile(r"^(?=(?:pip|conda) +(?:un)?install )", re.M)
_MAGIC_CALL = re.compile(r"^([ \t]*)get_ipython\(\)\.\w+\((?:'(\w+)')?.*\)$", re.M)
_KEPT_MAGICS = ("writefile", "file", "run", "env")


def parse_cell(source: str) -> tuple[str, list[ast.stmt]]:
    """The cell as Python, and its statements. Raises SyntaxError as Jupyter would."""
    try:
        if "get_ipython()" not in source:
            return source, _parse(source)
    except SyntaxError:
        pass
    while _WRAPPING_CELL.match(source):
        source = _WRAPPING_CELL.sub(r"\1", source)
    source = _AUTOMAGIC.sub("%", _WRAPPING_LINE.sub(r"\1", source))
    python = _MAGIC_CALL.sub(_keep_or_pass, _transform(source))
    return python, _parse(python)


def _transform(source: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager  # slow, and seldom needed

    try:
        return str(TransformerManager().transform_cell(source))
    except Exception as error:
        raise SyntaxError(str(error)) from error


def _keep_or_pass(call: re.Match[str]) -> str:
    return call[0] if call[2] in _KEPT_MAGICS else f"{call[1]}pass"


def _parse(python: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(python).body
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError("too complex to parse") from error
