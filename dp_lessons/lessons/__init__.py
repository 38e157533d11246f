"""One module a lesson: its broken models, visible checks and hints. No answers."""

import difflib
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

from dp_lessons import layout
from dp_lessons.exercises import Exercise, Lesson

CHOSEN = Path(__file__).with_name("chosen.txt")  # a student bundle's lessons, one on each line


def _modules() -> list[str]:
    """An instructor's own lessons are imported from this package too."""
    __path__[1:] = [str(folder) for folder in [layout.own_lessons()] if folder]
    if CHOSEN.exists():
        return CHOSEN.read_text(encoding="utf-8").split()
    return [info.name for info in pkgutil.iter_modules(__path__) if not info.name.startswith("_")]


_modules()


def all_lessons() -> tuple[Lesson, ...]:
    """Every lesson, in the order of the course."""
    lessons = [import_module(f"{__name__}.{name}").LESSON for name in _modules()]
    return tuple(sorted(lessons, key=lambda lesson: lesson.name))


def checks_path(lesson: Lesson) -> Path:
    """The file with the lesson's checks."""
    return Path(inspect.getfile(import_module(f"{__name__}.{lesson.stem}")))


def exercise(exercise_id: str) -> Exercise:
    """The exercise with an id such as "lost-buffers/in-place"."""
    known = {item.id: item for lesson in all_lessons() for item in lesson.exercises}
    if exercise_id not in known:
        nearest = difflib.get_close_matches(str(exercise_id), known, n=3, cutoff=0)
        raise LookupError(f"There is no exercise {exercise_id!r}. Nearest: {', '.join(nearest)}")
    return known[exercise_id]
