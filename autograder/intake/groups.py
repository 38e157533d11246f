"""Ties an LMS's download to its roster: who is in each group, and whose each number is."""

from collections import Counter, defaultdict
from dataclasses import replace

from autograder.errors import GradingError
from autograder.intake.layout import Batch, Handin
from autograder.intake.roster import Roster
from autograder.intake.words import name_words, plain
from autograder.store.facts import Person


def share_group_work(batch: Batch, roster: Roster | None, layout_named: bool) -> None:
    if batch.layout == "canvas-groups" and not (roster and roster.groups):
        raise GradingError("--layout canvas-groups needs a roster with a column headed `group`")
    if roster and batch.layout == "moodle":
        batch.handins = [own for handin in batch.handins for own in _moodle(handin, roster)]
    elif roster and roster.groups and batch.layout.startswith("canvas"):
        _canvas(batch, roster, layout_named)


def drop_mismatched_moodle_ids(batch: Batch, roster: Roster | None) -> Roster | None:
    """Keep a participant number from matching a row of the worksheet that is somebody else's."""
    numbers = {person.moodle_id for person in roster.people} - {""} if roster else set()
    if not (roster and numbers and batch.layout == "moodle"):
        return roster
    strangers = [handin for handin in batch.handins if not _is_participant(handin, roster)]
    if len(strangers) < len(batch.handins):
        for handin in (handin for handin in strangers if handin.moodle_id in numbers):
            handin.moodle_id = ""
        return roster
    batch.notes.append("The worksheet is another assignment's, so only its names were used.")
    return Roster([replace(person, moodle_id="") for person in roster.people])


def _is_participant(handin: Handin, roster: Roster) -> bool:
    """Whether the worksheet has the folder's number under the folder's name.

    The number alone proves nothing: a group's number may be somebody's participant number.
    """
    for person, row in roster.rows.items():
        if handin.moodle_id and person.moodle_id == handin.moodle_id:
            mine, listed = set(name_words(handin.name)), set(name_words(person.name))
            blind = plain(row[0]) in (plain(handin.name), plain(handin.name + handin.moodle_id))
            return mine <= listed or plain(handin.name).endswith(plain(person.name)) or blind
    return False


def _moodle(handin: Handin, roster: Roster) -> list[Handin]:
    """The worksheet's headings are translated, so a group is found by its name, in any column."""
    if not handin.is_from_lms or _is_participant(handin, roster):
        return [handin]
    group = plain(handin.name)
    members = [p for p, row in roster.rows.items() if group in map(plain, row[2:]) and p.moodle_id]
    members = members or [p for p, name in roster.groups.items() if plain(name) == group]
    return [_member(handin, person, handin.name) for person in members] or [handin]


def _canvas(batch: Batch, roster: Roster, layout_named: bool) -> None:
    members = defaultdict(list)
    for person, group in roster.groups.items():
        members[group].append(person)
    by_id = {person.canvas_id or person.id: group for person, group in roster.groups.items()}
    groups = [by_id.get(handin.canvas_id, "") for handin in batch.handins]
    named = (
        plain(handin.handle) == plain(group + handin.canvas_id)
        for handin, group in zip(batch.handins, groups, strict=True)
    )
    if not layout_named and any(named):
        batch.layout = "canvas-groups"
    senders = Counter(filter(None, groups))
    if batch.layout == "canvas":
        one_each = set(senders.values()) == {1} and any(len(members[g]) > 1 for g in senders)
        if one_each and not layout_named:
            raise GradingError(
                "the roster has groups, and no more than one member of each has handed in. Pass "
                "--layout canvas-groups if that work is the group's, or --layout canvas if not"
            )
        return
    batch.handins = [
        own
        for handin, group in zip(batch.handins, groups, strict=True)
        for own in [_member(handin, person, group) for person in members[group]] or [handin]
    ]


def _member(handin: Handin, person: Person, group: str) -> Handin:
    canvas_id = (person.canvas_id or person.id) if handin.canvas_id else ""
    handle = f"{plain(person.name)}_{canvas_id}" if canvas_id else person.name or person.handle
    files = list(handin.files)
    return Handin(
        handle,
        person.name,
        canvas_id,
        person.moodle_id,
        handin.late,
        files,
        group,
        is_from_lms=True,
    )
