"""Which lessons a batch is for, and which of them count for the whole class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autograder.errors import LessonAbsent
from autograder.intake.choice import Holdings
from autograder.store.records import Student


@dataclass(frozen=True)
class Scope:
    named: Sequence[str]  # if there are any, no other lesson is graded
    main: list[str]  # the lessons that the batch is for
    due: list[str]


def decide_scope(
    held: dict[str, Holdings],
    students: list[Student],
    due: Sequence[str],
    named: Sequence[str],
    replace: bool,
) -> Scope:
    """Raises if a named lesson is not what the batch holds."""
    in_batch = [holdings.attempted for holdings in held.values()]
    blank = [holdings.blank for holdings in held.values()]
    holding = in_batch if any(in_batch) else blank
    counts, total = _counts(holding), sum(map(bool, holding))
    main = sorted(name for name in counts if 2 * counts[name] > total) or _commonest(holding)
    if named and not (replace and set(named) <= set(due) and not any(in_batch)):
        holders = sum(not lessons.isdisjoint(named) for lessons in holding)
        # One student alone may well leave one of several lessons out.
        absent = [name for name in named if not counts[name] and (len(held) > 1 or not holders)]
        if absent:
            raise LessonAbsent("nobody", absent[0], _contents(held))
        if 2 * holders < total:
            advice = ". If that is meant, name the lesson that the others handed in as well"
            who = f"only {holders} of {total} students"
            raise LessonAbsent(who, ", ".join(named), _contents(held) + advice)

    in_class = [
        {name for name, work in student.lessons.items() if work.attempted}
        | held.get(student.key, Holdings()).attempted
        for student in students
    ]
    now_due = {*due, *(named or _common(in_class))} or main
    return Scope(named, list(named or main), sorted(now_due))


def _common(students: list[set[str]]) -> list[str]:
    """Lessons attempted by more than a third of those who attempted any, and not by one alone."""
    total = sum(map(bool, students))
    counts = _counts(students).items()
    return sorted(name for name, count in counts if 3 * count > total and count >= min(total, 2))


def _commonest(students: list[set[str]]) -> list[str]:
    counts = _counts(students)
    return sorted(name for name, count in counts.items() if count == max(counts.values()))


def _counts(students: Iterable[set[str]]) -> Counter[str]:
    return Counter(name for lessons in students for name in lessons)


def _contents(held: dict[str, Holdings]) -> str:
    worked = _counts(holdings.attempted for holdings in held.values())
    blank = _counts(holdings.blank for holdings in held.values())
    parts = [f"{name} from {count}" for name, count in sorted(worked.items())]
    parts += [f"a blank {name} from {count}" for name, count in sorted(blank.items())]
    parts += [f"{key}: {p}" for key, holdings in held.items() for p in holdings.problems][:5]
    return "; ".join(parts) or "no notebook"
