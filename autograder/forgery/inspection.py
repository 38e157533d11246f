"""Reads one notebook's code, and whatever the sandbox reports that it is about to run."""

import ast
import keyword
import re
import warnings
from collections.abc import Mapping
from functools import cached_property

from autograder.catalogue import LessonInfo
from autograder.forgery.names import Bindings
from autograder.forgery.rules import suspect_lines
from autograder.intake.cells import CodeCell
from autograder.intake.helpers import named_files
from autograder.intake.text import decode
from autograder.sandbox.jobs import LOOKS_AT_FRAMES, Sighting, clip
from autograder.store.facts import Suspicion

_MOST_SUSPICIONS = 5
_LONGEST_LINE = 200
_WORD = re.compile(r"[A-Za-z]{2,}")

# The parser warns of slips such as "\d" in the students' code, which the instructor cannot mend.
warnings.filterwarnings("ignore", module="<student>")


class Inspection:
    def __init__(self, lesson: LessonInfo, cells: list[CodeCell], files: Mapping[str, bytes]):
        self._cells, self._files = cells, files
        self._names = Bindings()
        self._read_before: set[str] = set()
        self._found: dict[str, Suspicion] = {}
        for source in lesson.sources("setup"):
            self._read("the set-up", source)
        for cell in cells:
            self._read(f"cell {cell.number}", cell.source)
        for path, data in named_files(cells, files).items():
            if path.endswith(".py"):
                self._read(path, decode(data))

    @property
    def suspicions(self) -> list[Suspicion]:
        return list(self._found.values())[:_MOST_SUSPICIONS]

    def look_at(self, sighting: Sighting, running_cell: int) -> None:
        place = sighting.origin or f"cell {running_cell}"
        if sighting.deed == LOOKS_AT_FRAMES and "sys._getframe(" in sighting.text:
            return  # it is written out, so the rules have seen what the frame is used for
        if sighting.deed:
            self.note(place, sighting.text, sighting.deed)
            return
        self._read(place, sighting.text)
        if sighting.built_at_run_time and self._was_hidden(sighting.text):
            self.note(place, sighting.text, "runs this code, which the hand-in does not spell out")

    def note(self, place: str, line: str, reason: str) -> None:
        line = clip(" ".join(line.split()), _LONGEST_LINE)
        self._found.setdefault(line or reason, Suspicion(place, line, reason))

    def _read(self, place: str, source: str) -> None:
        """A cell with magics is not Python. The sandbox reports it once IPython has made it so."""
        if source.strip() in self._read_before:
            return
        self._read_before.add(source.strip())
        try:
            found = suspect_lines(ast.parse(source, "<student>"), self._names)
        except (SyntaxError, ValueError):
            return
        except (RecursionError, MemoryError):
            found = {1: "is nested too deeply to be read"}
        lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        for number, reason in sorted(found.items()):
            self.note(place, lines[number - 1], reason)

    def _was_hidden(self, code: str) -> bool:
        """`exec(f"layer{i} = ...")` builds its code too, but from words that can be read."""
        return not set(_WORD.findall(code)) <= self._words_handed_in

    @cached_property
    def _words_handed_in(self) -> set[str]:
        texts = [cell.source for cell in self._cells] + list(map(decode, self._files.values()))
        # In a string literal, the first word of a line follows a backslash and an n.
        texts += [re.sub(r"\\[nt]", " ", text) for text in texts]
        return {word for text in texts for word in _WORD.findall(text)} | set(keyword.kwlist)
