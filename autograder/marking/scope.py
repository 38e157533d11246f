"""Which lessons a batch is for, and which of them count for the whole class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from autograder.errors import LessonAbsent
from autograder.intake.choice import Holdings
from autograder.policy.history import counted_work
from autograder.store.facts import Student, Term


@dataclass(frozen=True)
class Scope:
    named: Sequence[str]  # if there are any, no other lesson is graded
    lessons: list[str]  # those that the batch is for
    counted: list[str]  # for the whole class, from now on
    revived: list[str]  # forgotten lessons that this batch brings back
    is_download: bool  # then work on any other lesson is stray


@dataclass
class BatchContents:
    """Who handed in what. Each list has one set of lessons for each student."""

    holdings: dict[str, Holdings]  # by student
    students: list[Student]
    held: list[set[str]] = field(init=False)  # attempted, or blank if nobody attempted anything
    new: list[set[str]] = field(init=False)  # attempted, and unlike any work seen before

    def __post_init__(self) -> None:
        attempted = [each.attempted for each in self.holdings.values()]
        self.held = attempted if any(attempted) else [h.blank for h in self.holdings.values()]
        self.new = [self._new_work(each) for each in self.students if each.key in self.holdings]

    def holders(self, lessons: Iterable[str]) -> int:
        wanted = set(lessons)
        return sum(not wanted.isdisjoint(each) for each in self.held)

    def described(self) -> str:
        worked = counts(each.attempted for each in self.holdings.values())
        blank = counts(each.blank for each in self.holdings.values())
        parts = [f"{name} from {count}" for name, count in sorted(worked.items())]
        parts += [f"a blank {name} from {count}" for name, count in sorted(blank.items())]
        parts += [f"{key}: {p}" for key, each in self.holdings.items() for p in each.problems][:5]
        return "; ".join(parts) or "no notebook"

    def _new_work(self, student: Student) -> set[str]:
        holdings = self.holdings[student.key]
        return {
            name
            for name in holdings.attempted
            if all(work.digest != holdings.digests[name] for work in student.history.get(name, []))
        }


def require_held(contents: BatchContents, named: Sequence[str], term: Term, replace: bool) -> None:
    """Raises if the named lessons are not what the batch holds."""
    is_empty = not any(each.attempted for each in contents.holdings.values())
    if not named or (replace and is_empty and set(named) <= set(term.counted)):
        return
    holders, total = contents.holders(named), sum(map(bool, contents.held))
    for name in named:
        # One student alone may well leave one of several lessons out.
        if not contents.holders([name]) and (len(contents.holdings) > 1 or not holders):
            raise LessonAbsent("nobody", name, contents.described())
    if 2 * holders < total:
        advice = ". If that is meant, name the lesson that the others handed in as well"
        who = f"only {holders} of {total} students"
        raise LessonAbsent(who, ", ".join(named), contents.described() + advice)


def decide_scope(
    contents: BatchContents, named: Sequence[str], term: Term, of_download: list[str] | None
) -> Scope:
    """`of_download` are the lessons of the LMS's assignment, if the batch is a download."""
    lessons = list(named) or majority(contents.held)
    if of_download is not None:
        lessons = list(named) or of_download
    has_new_work = set().union(*contents.new)
    revived = [x for x in lessons if x in term.forgotten and (named or x in has_new_work)]
    if named or of_download is not None:
        newly_counted = lessons
    else:
        newly_counted = _common_in_class(contents) or ([] if term.counted else lessons)
    still_forgotten = set(term.forgotten) - set(revived)
    counted = sorted({*term.counted, *newly_counted} - still_forgotten)
    return Scope(named, lessons, counted, revived, is_download=of_download is not None)


def majority(students: list[set[str]]) -> list[str]:
    """The lessons that more than half of these students have, or else the commonest."""
    tally, total = counts(students), sum(map(bool, students))
    most = [name for name, count in tally.items() if 2 * count > total]
    return sorted(most or (name for name, count in tally.items() if count == max(tally.values())))


def counts(students: Iterable[set[str]]) -> Counter[str]:
    return Counter(name for lessons in students for name in lessons)


def _common_in_class(contents: BatchContents) -> list[str]:
    """Lessons attempted by more than a third of those who attempted any, and not by one alone."""
    students = []
    for student in (each for each in contents.students if not each.forgotten):
        works = {name: counted_work(history) for name, history in student.history.items()}
        earlier = {name for name, x in works.items() if x and x.attempted and not x.is_stray}
        students.append(earlier | contents.holdings.get(student.key, Holdings()).attempted)
    total = sum(map(bool, students))
    tally = counts(students).items()
    return sorted(name for name, count in tally if 3 * count > total and count >= min(total, 2))
