"""Tells which assignment of an LMS a download is, and which lessons belong to that.

Canvas gives each uploaded file a number of its own, and Moodle numbers the participants anew in
each assignment. So a download that has been seen before is known for certain.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from autograder.errors import GradingError
from autograder.intake.layout import Handin
from autograder.intake.worksheet import Worksheet
from autograder.marking.scope import BatchContents, counts, majority, require_held
from autograder.store.facts import Assignment, Lms, Table, Term

_OVERRIDE = "If that is meant, add --replace"


@dataclass
class Download:
    lms: Lms
    contents: BatchContents
    handins: dict[str, Handin]  # by student
    worksheet: Table  # Moodle's, if it was given

    @property
    def uploads(self) -> set[str]:
        return {upload for each in self.contents.holdings.values() for upload in each.uploads}

    @property
    def participants(self) -> dict[str, str]:
        return {key: handin.moodle_id for key, handin in self.handins.items() if handin.moodle_id}

    @property
    def numbers(self) -> set[str]:
        in_worksheet = Worksheet(self.worksheet).rows if self.worksheet else ()
        return {*self.uploads, *self.participants.values(), *in_worksheet}

    @property
    def groups(self) -> set[str]:
        return {handin.group for handin in self.handins.values() if handin.group}


def find_assignment(
    download: Download, term: Term, named: Sequence[str], replace: bool
) -> Assignment:
    """The term's assignment that this is a download of, with the download's numbers added.

    Raises if the download contradicts a named lesson. `replace` lets it take another's lesson.
    """
    assignment = _recognised(download, term)
    if assignment is None or set(named) != set(assignment.lessons):
        require_held(download.contents, named, term, replace)
    if assignment and named:
        _rename(assignment, download, term, named, replace)
    elif not assignment:
        assignment = _by_lessons(download, term, named, replace)
    assignment.uploads = sorted({*assignment.uploads, *download.uploads})
    numbers = set(download.participants.values())
    others = {
        key: number
        for key, number in assignment.participants.items()
        if number not in numbers and key not in download.groups
    }
    assignment.participants = others | download.participants
    _keep_worksheet(assignment, download, term)
    return assignment


def attach_worksheet(download: Download, term: Term, lessons: list[str]) -> None:
    """For work that did not come from Moodle, though the roster is one of its worksheets."""
    assignment, owners = _sharing_numbers(download, term), _owners(term, Lms.MOODLE, lessons)
    if not assignment and not owners:
        assignment = owners = [_new_assignment(term, Lms.MOODLE, lessons)]
    if assignment and assignment[0] in owners:
        _keep_worksheet(assignment[0], download, term)
    else:
        term.notes.append("The worksheet is another assignment's, so only its names were used.")


def _recognised(download: Download, term: Term) -> Assignment | None:
    candidates = _sharing_numbers(download, term)
    if not candidates:
        return None
    best = max(reversed(candidates), key=lambda each: download.contents.holders(each.lessons))
    holdings = download.contents.holdings.values()
    has_its_lesson = any({*each.attempted, *each.blank} & set(best.lessons) for each in holdings)
    if has_its_lesson or sum(map(bool, download.contents.held)) < 2:
        return best
    # A group keeps its number from week to week, and so a whole class can have the same numbers.
    if download.worksheet and all(handin.group for handin in download.handins.values()):
        raise GradingError(
            f"the worksheet is that of {_name(best)}, but the download holds "
            f"{download.contents.described()}. Pass this assignment's own worksheet"
        )
    return None


def _sharing_numbers(download: Download, term: Term) -> list[Assignment]:
    return [each for each in _in_use(term, download.lms) if download.numbers & _numbers(each)]


def _numbers(assignment: Assignment) -> set[str]:
    in_worksheet = Worksheet(assignment.worksheet).rows if assignment.worksheet else ()
    return {*assignment.uploads, *assignment.participants.values(), *in_worksheet}


def _rename(
    assignment: Assignment, download: Download, term: Term, named: Sequence[str], replace: bool
) -> None:
    """The instructor names lessons for a download that has been graded before."""
    if assignment.is_named and set(named) <= set(assignment.lessons):
        return  # this only grades a part of it again
    is_taken = any(each is not assignment for each in _owners(term, assignment.lms, named))
    holders = download.contents.holders
    is_as_likely = not assignment.is_named and holders(named) >= holders(assignment.lessons)
    is_compatible = bool(set(named) & set(assignment.lessons)) or is_as_likely
    if not replace and (is_taken or not is_compatible):
        raise _refusal(f"this download is {_name(assignment)}, not that for {', '.join(named)}")
    _give(term, assignment, named)
    wrong_guesses = set(assignment.guessed) - {x for each in term.assignments for x in each.lessons}
    term.counted = [name for name in term.counted if name not in wrong_guesses]
    assignment.is_named, assignment.guessed = True, []


def _by_lessons(download: Download, term: Term, named: Sequence[str], replace: bool) -> Assignment:
    """For a download none of whose numbers has been seen before."""
    contents, lms = download.contents, download.lms
    # Students often hand in their whole folder, so work that has been seen says nothing.
    students = contents.new if any(contents.new) else contents.held
    unseen = [name for name in majority(students) if _is_unseen(term, lms, name)]
    # Otherwise earlier marks are at stake. The lesson is one that no other is commoner than.
    lessons = list(named) or unseen or _commonest(contents)
    if named and not replace and not any(_is_unseen(term, lms, name) for name in named):
        for rival in unseen:
            if counts(contents.held)[rival] >= max(contents.holders(named), 2):
                raise _refusal(
                    f"{', '.join(named)} has been graded before, and this download looks like the "
                    f"assignment for {rival}: it holds {contents.described()}"
                )

    owners = _owners(term, lms, lessons)
    possible = [each for each in owners if not _has_other_numbers(each, download)]
    if len(possible) == 1 and (not named or set(named) <= set(possible[0].lessons)):
        return possible[0]
    if owners and named and not replace:
        raise _refusal(f"{', '.join(named)} came in {_name(owners[0])}, and this is another")
    if len(possible) > 1 and not named:
        options = " or ".join(map(_name, possible))
        raise GradingError(f"this download may be {options}. Say which with --lesson (LESSON)")
    if not (named or replace):
        lessons = [name for name in lessons if not _owners(term, lms, [name])]
    for forgotten in (each for each in term.assignments if each.lms == lms):
        if lessons and forgotten.lessons == lessons and download.numbers & _numbers(forgotten):
            return forgotten
    assignment = _new_assignment(term, lms, lessons)
    assignment.is_named = bool(named)
    if not named:
        assignment.guessed = [name for name in lessons if name not in term.counted]
    return assignment


def _commonest(contents: BatchContents) -> list[str]:
    """Blank and damaged notebooks count too, since they also show what was asked for."""
    present = counts(
        {*each.attempted, *each.blank, *filter(None, (p.lesson for p in each.problems))}
        for each in contents.holdings.values()
    )
    commonest = [name for name, count in present.items() if count == max(present.values())]
    # A whole folder holds every lesson of the course, and most of those are still blank.
    return sorted(name for name in commonest if contents.holders([name])) or sorted(commonest)


def _has_other_numbers(assignment: Assignment, download: Download) -> bool:
    """Whether Moodle's numbers prove that the download is not this assignment's."""
    if download.groups & assignment.participants.keys():
        return False  # it was graded without its worksheet, so its numbers are those of groups
    numbered_before = assignment.participants.keys() & download.participants.keys()
    has_whole_list = assignment.worksheet and download.participants
    return bool(numbered_before or has_whole_list or (download.worksheet and _numbers(assignment)))


def _is_unseen(term: Term, lms: Lms, lesson: str) -> bool:
    return lesson not in term.counted and not _owners(term, lms, [lesson])


def _in_use(term: Term, lms: Lms) -> list[Assignment]:
    """Forgetting all the lessons of an assignment frees its numbers and its lessons."""
    forgotten = set(term.forgotten)
    return [each for each in term.assignments if each.lms == lms and set(each.lessons) - forgotten]


def _owners(term: Term, lms: Lms, lessons: Sequence[str]) -> list[Assignment]:
    wanted = set(lessons) - set(term.forgotten)
    return [each for each in _in_use(term, lms) if wanted & set(each.lessons)]


def _new_assignment(term: Term, lms: Lms, lessons: Sequence[str]) -> Assignment:
    assignment = Assignment(1 + max((each.id for each in term.assignments), default=0), lms, [])
    if lessons:
        term.assignments.append(assignment)
        _give(term, assignment, lessons)
    return assignment


def _give(term: Term, assignment: Assignment, lessons: Sequence[str]) -> None:
    for other in term.assignments:
        if other.lms == assignment.lms:
            other.lessons = [name for name in other.lessons if name not in lessons]
    assignment.lessons = list(lessons)


def _keep_worksheet(assignment: Assignment, download: Download, term: Term) -> None:
    if download.worksheet and Worksheet(download.worksheet).grade_column is not None:
        assignment.worksheet, assignment.worksheet_run = download.worksheet, term.runs


def _name(assignment: Assignment) -> str:
    return f"the {assignment.lms} assignment for {', '.join(assignment.lessons)}"


def _refusal(cause: str) -> GradingError:
    return GradingError(f"{cause}, so nothing was graded. {_OVERRIDE}")
