"""Decides who is who: ties hand-ins to roster rows and to the students of earlier runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from autograder.intake.layout import Handin
from autograder.intake.roster import Roster
from autograder.intake.words import name_words, plain
from autograder.store.facts import Assignment, Person, Student


@dataclass
class Enrolment:
    students: list[Student]
    handins: dict[str, Handin]  # by student key
    dropped: list[Student]  # known only from an earlier roster, and not on this one


def enrol(
    handins: list[Handin],
    roster: Roster | None,
    known: list[Student],
    assignments: Sequence[Assignment] = (),
) -> Enrolment:
    """A student keeps the key of their first run, whatever roster or layout comes later."""
    by_key = {student.key: student for student in known}
    participants = {
        number: by_key[key]
        for assignment in assignments
        for key, number in assignment.participants.items()
        if key in by_key
    }
    _reveal_identities(handins, participants, known)
    matches = _match(handins, roster.people if roster else _as_roster(known, handins))
    _keep_namesakes(handins, matches, known, participants)
    register = _Register(known)
    handins_by_key: dict[str, Handin] = {}
    for handin, listed in zip(handins, matches, strict=True):
        student = register.place(handin, listed)
        if (taken_for := by_key.get(handin.group)) and not taken_for.forgotten:
            handin.attention.append(
                f"Their group, {handin.group}, was earlier taken for a student. Take that student "
                "out with `dp-grade forget --student`."
            )
        if roster and not listed:
            handin.attention.append(_unlisted(handin, roster))
        if (first := handins_by_key.setdefault(student.key, handin)) is not handin:
            first.files += handin.files

    if roster:
        present = set(matches)
        absent = [person for person in roster.people if person not in present]
        earlier = [_as_handin(s) for s in known if s.handles and s.key not in handins_by_key]
        handins_of = dict(zip(_match(earlier, absent), earlier, strict=True))
        for person in absent:
            register.place(handins_of.get(person), person)
    kept: list[Student] = []
    dropped: list[Student] = []
    for student in sorted(register.students, key=lambda s: (s.key.casefold(), s.key)):
        stays = roster is None or student.handles or student.key in register.listed_as
        stays = stays or student.forgotten
        (kept if stays else dropped).append(student)
    return Enrolment(kept, handins_by_key, dropped)


def _as_roster(known: list[Student], handins: list[Handin]) -> list[Person]:
    """Those whom a hand-in may name although it is not called what their earlier ones were."""
    if any(handin.is_from_lms for handin in handins):
        return [student.person for student in known if not student.handles]
    return [student.person for student in known if not student.handles or _ids(student.person)]


def _unlisted(handin: Handin, roster: Roster) -> str:
    names = set(_spellings(handin.name or handin.handle))
    count = sum(bool(names.intersection(_spellings(person.name))) for person in roster.people)
    if count > 1:
        return f"The roster has {count} students of this name, and nothing says which this is."
    return "Is not on the roster."


def _reveal_identities(
    handins: list[Handin], participants: dict[str, Student], known: list[Student]
) -> None:
    """Once Moodle shows the names, a hand-in is still that of the same "Participant 7"."""
    handles = {handle for student in known for handle in student.handles}
    for handin in handins:
        student = participants.get(handin.moodle_id)
        if not student or student.handles != [student.key] or handin.handle == student.key:
            continue
        if not student.key.endswith(f" {handin.moodle_id}"):
            continue
        if handin.handle in handles:
            handin.attention.append(
                f"Was marked anonymously as {student.key}. Take that student out with "
                "`dp-grade forget --student`, once you have entered their manual marks here."
            )
        else:
            student.handles.append(handin.handle)


def _keep_namesakes(
    handins: list[Handin],
    rows: list[Person | None],
    known: list[Student],
    participants: dict[str, Student],
) -> None:
    """Moodle renumbers participants each week, which must not make new students of namesakes."""
    addresses = {student.person.email for student in known} - {""}
    namesakes = defaultdict(list)
    for handin, row in zip(handins, rows, strict=True):
        if handin.moodle_id and not (row and row.email in addresses):
            namesakes[plain(handin.name)].append((handin, row))
    for name, group in namesakes.items():
        pool = [s for s in known if s.handles and plain(s.person.name) == name]
        if len(group) < 2 and len(pool) < 2:
            continue
        pool = [s for s in pool if not (s.person.email and all(row for _, row in group))]
        numbers = {number: s for number, s in participants.items() if s in pool}
        taken = [numbers.get(handin.moodle_id) for handin, _ in group]
        free = (student for student in pool if student not in taken)
        for (handin, row), sure in zip(group, taken, strict=True):
            student = sure or next(free, None)
            handin.handle = student.handles[0] if student else handin.handle
            if not row or (student and not sure):
                handin.attention.append(
                    "Has a namesake, and only Moodle's worksheet tells them apart from week to "
                    "week. Each upload is right, but their totals here may mix the two."
                )


def _as_handin(student: Student) -> Handin:
    return Handin(student.handles[0], student.person.name, student.person.canvas_id)


class _Register:
    def __init__(self, known: list[Student]) -> None:
        self.students = list(known)
        self.listed_as: dict[str, Person] = {}  # each student's roster row in this run
        self._by_handle = {handle: student for student in known for handle in student.handles}
        self._by_id = {alias: student for student in known for alias in _ids(student.person)}
        self._awaited = {student.person: student for student in known if not student.handles}
        self._keys = {student.key.casefold() for student in known}

    def place(self, handin: Handin | None, listed: Person | None) -> Student:
        """Find or add the student behind a hand-in, a roster row, or both."""
        own = Person(handin.name, canvas_id=handin.canvas_id) if handin else Person()
        person = replace(_merged(own, listed or Person()), moodle_id="")  # that changes each week
        named, numbered = self._with_handle(handin, person), [*map(self._by_id.get, _ids(person))]
        if named and handin and any(numbered) and not _ids(named.person):
            # An earlier run could not match this name, and made a second student of it.
            if named.history and not named.forgotten:
                handin.attention.append(
                    f"Was earlier taken for another student, {named.key}. Once that work is graded "
                    "again, take them out with `dp-grade forget --student`."
                )
            named = None
        candidates = [
            named,
            *numbered,
            self._awaited.get(replace(listed, moodle_id="")) if listed else None,
        ]
        free = (s for s in candidates if s and self.listed_as.get(s.key, listed) == listed)
        student = next(free, None) or self._add(handin.handle if handin else person.handle)

        student.person = _merged(student.person, person)
        self._by_id |= dict.fromkeys(_ids(person), student)
        if listed:
            self.listed_as[student.key] = listed
        if handin and handin.handle not in student.handles:
            student.handles.append(handin.handle)
        return student

    def _with_handle(self, handin: Handin | None, person: Person) -> Student | None:
        student = self._by_handle.get(handin.handle) if handin else None
        if student and handin and handin.moodle_id and person.email:
            # Moodle's handle is only a name, which a namesake may have had last week.
            return student if student.person.email in ("", person.email) else None
        return student

    def _add(self, handle: str) -> Student:
        key, number = handle, 1
        while key.casefold() in self._keys:
            number += 1
            key = f"{handle} ({number})"
        self._keys.add(key.casefold())
        self.students.append(Student(key))
        return self.students[-1]


def _merged(old: Person, new: Person) -> Person:
    return replace(old, **{column: value for column, value in asdict(new).items() if value})


def _ids(person: Person) -> list[tuple[str, str]]:
    columns = ("canvas_id", "email", "login", "id")
    return [(column, value) for column in columns if (value := getattr(person, column).casefold())]


def _match(handins: list[Handin], people: list[Person]) -> list[Person | None]:
    """Each hand-in's roster row. Ids decide first, then a name that is unique on both sides."""
    index: dict[str, set[Person]] = defaultdict(set)
    for person in people:
        keys = [*_codes(person), f"canvas:{person.canvas_id or person.id}"]
        for key in [*keys, f"moodle:{person.moodle_id}", *_spellings(person.name)]:
            index[key].add(person)

    def unique(*keys: str) -> Person | None:
        found = (index[key] for key in keys if key and not key.endswith(":") and key in index)
        return next((next(iter(group)) for group in found if len(group) == 1), None)

    def by_id(handin: Handin) -> Person | None:
        keys = [f"canvas:{handin.canvas_id}", f"moodle:{handin.moodle_id}", _code(handin.handle)]
        if (listed := unique(*keys)) or handin.canvas_id or handin.moodle_id:
            return listed
        # An id of some length may be one part of a file's name, as in 20261234_ada.
        parts = re.findall(r"(?<![^-_ ])\w*?\d{4,}(?![^-_ ])", handin.handle.replace("_", " "))
        found = {unique(_code(part)) for part in parts} - {None}
        return found.pop() if len(found) == 1 else None

    def by_name(handin: Handin) -> Person | None:
        listed = unique(*_spellings(handin.name or handin.handle.rstrip("0123456789")))
        if handin.moodle_id and not listed:  # in group work, Moodle writes "Group-Full Name"
            listed = unique(*_spellings(handin.name.partition("-")[2]))
        other_id = listed and handin.canvas_id and listed.canvas_id not in ("", handin.canvas_id)
        return None if other_id else listed

    sure = list(map(by_id, handins))
    found = [listed or by_name(handin) for handin, listed in zip(handins, sure, strict=True)]
    counts = Counter(found)
    return [a or (b if counts[b] == 1 else None) for a, b in zip(sure, found, strict=True)]


def _code(text: str) -> str:
    """Spreadsheets drop an id's leading zeros."""
    return "code:" + (text.lstrip("0") if text.isdigit() else text.casefold())


def _codes(person: Person) -> Iterator[str]:
    for value in (person.login, person.id, person.email, person.email.partition("@")[0]):
        if value:
            yield _code(value)


def _spellings(name: str) -> list[str]:
    """A name's letters, starting from each word in turn: "adalovelace", "lovelaceada"."""
    words = name_words(name)
    return ["name:" + "".join(words[at:] + words[:at]) for at in range(len(words))]
