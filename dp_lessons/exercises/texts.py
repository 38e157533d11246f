"""Finds an exercise's starter and reference. Each is written once, elsewhere."""

import functools
import inspect
import json
from pathlib import Path
from types import CodeType
from typing import Any

from dp_lessons.layout import PACKAGE, lesson_stem, own_lessons


def notebook_folder() -> Path:
    """The course's pristine notebooks: inside the package when installed, else in the checkout."""
    installed = PACKAGE / "_notebooks"
    return installed if installed.is_dir() else PACKAGE.parent / "course" / "notebooks"


def notebook_path(stem: str) -> Path:
    """A lesson's pristine notebook."""
    for folder in filter(None, [notebook_folder(), own_lessons()]):
        for path in folder.glob(f"??_{stem}.ipynb"):
            return path
    raise LookupError(f"There is no notebook for {stem} in {notebook_folder()}")


@functools.cache
def starter(exercise_id: str) -> str:
    path = notebook_path(lesson_stem(exercise_id))
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        if cell["metadata"]["dp_lessons"] == {"role": "answer", "exercise": exercise_id}:
            return "".join(cell["source"])
    raise LookupError(f"{path} does not have the exercise {exercise_id}")


def reference(exercise_id: str) -> str:
    try:
        from dp_lessons import sources  # the student bundle leaves it out

        return sources.reference(exercise_id)
    except (ImportError, OSError, LookupError):
        raise LookupError(
            "This edition of the course has no solutions. Try ex.hint(), or ask your instructor."
        ) from None


def is_starter(source: str, name: str, answer: Any) -> bool:
    """Whether `answer`, and the helpers defined beside it, still have the starter's bytecode."""
    functions = _functions(answer)
    if not functions:
        return False
    current = {**functions[0].__globals__, name: answer}
    defined: dict[str, Any] = {}
    try:
        exec(compile(source, "<starter>", "exec", dont_inherit=True), current, defined)
    except Exception:  # the notebook's imports are missing or changed, so it has been edited
        return False
    return all(_shape(value) == _shape(current.get(key)) for key, value in defined.items())


def _functions(value: Any) -> list[Any]:
    members = vars(value).values() if isinstance(value, type) else [value]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]


def _shape(value: Any) -> list[Any]:
    return [(_fingerprint(f.__code__), repr(f.__defaults__)) for f in _functions(value)]


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    constants = [_fingerprint(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants
