"""Picks out the statements that a name depends on, in an order in which they can run."""

import builtins
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autograder.planning.cells import Statement


class Program:
    """A sequence of statements, indexed by the names that they bind and change."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self._writers: dict[str, list[int]] = defaultdict(list)
        self._dynamic = [at for at, s in enumerate(statements) if s.names.dynamic]
        latest: dict[str, Statement] = {}
        for at, statement in enumerate(statements):
            names = statement.names
            changes = set(names.changes)
            for used in names.uses & latest.keys():  # calling a function has its effects
                changes |= latest[used].names.changes_later
            changes = {name for name in changes if _may_change(statement, name, latest.get(name))}
            for name in names.binds | changes:
                self._writers[name].append(at)
            latest |= dict.fromkeys(names.binds, statement)

    def writers(self, name: str, before: int) -> list[int]:
        """The statements that make `name` what it is just before position `before`.

        If none binds it by then, cells were moved or run out of order, and the next one counts.
        """
        positions = self._writers.get(name, [])
        found: list[int] = []
        settled = False
        for at in reversed([at for at in positions if at < before]):
            statement = self.statements[at]
            if settled and statement.origin != "student":
                break
            found.append(at)
            if name in statement.names.binds and statement.names.replaces:
                # Should a student's assignment fail, their kernel kept the value before it.
                if statement.origin != "student" or not statement.names.can_fail:
                    break
                settled = True
        if any(name in self.statements[at].names.binds for at in found) or hasattr(builtins, name):
            return found
        following = [at for at in positions if at > before]
        binders = [at for at in following if name in self.statements[at].names.binds]
        if not binders:
            return found + self._dynamic
        end = binders[1] if len(binders) > 1 else len(self.statements)
        return found + [at for at in following if binders[0] <= at < end]

    def needed_for(self, roots: Iterable[int], end: int) -> list[Statement]:
        """`roots` and all that they need, for their functions to be called at position `end`."""
        first: dict[int, set[int]] = {}  # what must run before each statement
        pending = list(roots)
        while pending:
            at = pending.pop()
            if at in first:
                continue
            names = self.statements[at].names
            first[at] = self._reached(names.uses, at)
            if names.imports or names.dynamic:  # of a module made by %%writefile, perhaps
                first[at] |= {other for other in self._writing_files() if other < at}
            pending += first[at] | self._reached(names.uses_later, end)

        ordered: dict[int, None] = {}
        entered: set[int] = set()
        stack = sorted(first, reverse=True)
        while stack:
            if stack[-1] in entered:
                ordered[stack.pop()] = None
            else:
                entered.add(stack[-1])
                stack += sorted(first[stack[-1]] - entered, reverse=True)
        return [self.statements[at] for at in ordered]

    def _reached(self, names: Iterable[str], at: int) -> set[int]:
        """The writers of `names`, and of what their functions would read if called at `at`."""
        found: set[int] = set()
        pending, seen = list(names), set(names)
        while pending:
            for writer in self.writers(pending.pop(), at):
                found.add(writer)
                later = self.statements[writer].names.uses_later - seen
                seen |= later
                pending += later
        return found

    def _writing_files(self) -> list[int]:
        return [at for at in self._dynamic if "run_cell_magic" in self.statements[at].cell.python]


def _may_change(statement: Statement, name: str, binder: Statement | None) -> bool:
    if binder is not None and name in binder.names.imports:
        return False  # or every `torch.something()` would count as a change to `torch`
    if statement.origin == "student":
        return True
    return binder is not None and binder.origin == statement.origin  # demos only try an answer out
