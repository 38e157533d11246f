"""Decides who is who: ties hand-ins to roster rows and to the students of earlier runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from autograder.intake.layout import Handin
from autograder.intake.roster import Person, Roster, plain
from autograder.records import Student


@dataclass
class Enrolment:
    students: list[Student]
    handins: dict[str, Handin]  # by student key
    dropped: list[Student]  # known only from an earlier roster, and not on this one


def enrol(handins: list[Handin], roster: Roster | None, known: list[Student]) -> Enrolment:
    """A student keeps the key of their first run, whatever roster or layout comes later."""
    matches = _match(handins, roster.people if roster else [])
    register = _Register(known)
    by_key: dict[str, Handin] = {}
    for handin in handins:
        listed = matches.get(handin.handle)
        person = _merged(Person(handin.name, canvas_id=handin.canvas_id), listed or Person())
        student = register.find(handin.handle, person, by_name=bool(handin.moodle_id))
        student = student or register.add(handin.handle)
        register.update(student, person, handin.handle)
        student.attention = ["Is not on the roster."] if roster and not listed else []
        if (first := by_key.setdefault(student.key, handin)) is not handin:
            first.files += handin.files

    current = set(by_key)
    if roster:
        absent = set(roster.people) - set(matches.values())
        earlier = [student for student in known if student.key not in current]
        stand_ins = [_as_handin(student) for student in earlier]
        returning = _match(stand_ins, [person for person in roster.people if person in absent])
        owners = {
            returning.get(handin.handle): student
            for handin, student in zip(stand_ins, earlier, strict=True)
        }
        for person in (person for person in roster.people if person in absent):
            student = owners.get(person) or register.find("", person) or register.add(person.handle)
            register.update(student, person)
            current.add(student.key)
    kept, dropped = [], []
    for student in sorted(register.students, key=lambda s: (s.key.casefold(), s.key)):
        stays = roster is None or student.handles or student.key in current
        (kept if stays else dropped).append(student)
    return Enrolment(kept, by_key, dropped)


def _as_handin(student: Student) -> Handin:
    handle = student.handles[0] if student.handles else student.key
    return Handin(handle, student.person.name, student.person.canvas_id)


class _Register:
    def __init__(self, known: list[Student]) -> None:
        self.students = list(known)
        self._by_handle = {handle: student for student in known for handle in student.handles}
        self._by_id = {alias: student for student in known for alias in _ids(student.person)}
        self._keys = {student.key.casefold() for student in known}

    def find(self, handle: str, person: Person, by_name: bool = False) -> Student | None:
        """`by_name`: the handle is only a name, which a namesake may have had last week."""
        same_id = next((self._by_id[alias] for alias in _ids(person) if alias in self._by_id), None)
        student = self._by_handle.get(handle)
        if student and by_name and person.email and student.person.email not in ("", person.email):
            return same_id
        unclaimed = (s for s in self.students if not s.handles and _is_awaited(s, handle, person))
        return student or same_id or _only(list(unclaimed))

    def add(self, handle: str) -> Student:
        key, number = handle, 1
        while key.casefold() in self._keys:
            number += 1
            key = f"{handle} ({number})"
        self._keys.add(key.casefold())
        self.students.append(Student(key))
        return self.students[-1]

    def update(self, student: Student, person: Person, handle: str = "") -> None:
        student.person = _merged(student.person, replace(person, moodle_id=""))
        self._by_id |= dict.fromkeys(_ids(person), student)
        if handle and handle not in student.handles:
            student.handles.append(handle)


def _only(students: list[Student]) -> Student | None:
    return students[0] if len(students) == 1 else None


def _is_awaited(student: Student, handle: str, person: Person) -> bool:
    """Whether this is late work from someone whom an earlier run's roster listed."""
    same_name = bool(person.name) and person.name == student.person.name
    return same_name or _code(handle) in set(_codes(student.person))


def _merged(old: Person, new: Person) -> Person:
    return replace(old, **{column: value for column, value in asdict(new).items() if value})


def _ids(person: Person) -> list[tuple[str, str]]:
    columns = ("canvas_id", "email", "login", "id")
    return [(column, value) for column in columns if (value := getattr(person, column).casefold())]


def _match(handins: list[Handin], people: list[Person]) -> dict[str, Person]:
    """Roster rows by hand-in. Ids decide first, then a name that is unique on both sides."""
    index: dict[str, set[Person]] = defaultdict(set)
    for person in people:
        keys = [*_codes(person), f"canvas:{person.canvas_id or person.id}"]
        for key in [*keys, f"moodle:{person.moodle_id}", *_spellings(person.name)]:
            index[key].add(person)

    def unique(*keys: str) -> Person | None:
        found = (index[key] for key in keys if key and not key.endswith(":") and key in index)
        return next((next(iter(group)) for group in found if len(group) == 1), None)

    matches = {}
    for handin in handins:
        keys = [f"canvas:{handin.canvas_id}", f"moodle:{handin.moodle_id}", _code(handin.handle)]
        if listed := unique(*keys):
            matches[handin.handle] = listed
    guesses = {
        handin.handle: unique(*_spellings(handin.name or handin.handle.rstrip("0123456789")))
        for handin in handins
        if handin.handle not in matches
    }
    counts = Counter([*matches.values(), *guesses.values()])
    return matches | {h: person for h, person in guesses.items() if person and counts[person] == 1}


def _code(text: str) -> str:
    """Spreadsheets drop an id's leading zeros."""
    return "code:" + (text.lstrip("0") if text.isdigit() else text.casefold())


def _codes(person: Person) -> Iterator[str]:
    for value in (person.login, person.id, person.email, person.email.partition("@")[0]):
        if value:
            yield _code(value)


def _spellings(name: str) -> list[str]:
    """A name's letters, starting from each word in turn: "adalovelace", "lovelaceada"."""
    words = [word for word in map(plain, re.split(r"[\s,._]+", name)) if word]
    return ["name:" + "".join(words[at:] + words[:at]) for at in range(len(words))]
