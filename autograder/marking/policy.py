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
    main = _common(in_batch) or _commonest(in_batch) or _commonest(blank)
    others = [name for name in main if name not in named and name not in due]
    some_held = any(name in lessons for name in named for lessons in in_batch)
    for name in named:
        holders = sum(name in lessons for lessons in (in_batch if any(in_batch) else blank))
        withdrawal = replace and name in due and not any(in_batch)
        beside_others = some_held and len(held) == 1  # one student may leave a lesson out
        if not (holders or withdrawal or beside_others) or (
            others and name not in main and name not in due
        ):
            who = f"only {holders} of {len(held)} students" if holders else "nobody"
            raise LessonAbsent(who, name, _contents(held))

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
