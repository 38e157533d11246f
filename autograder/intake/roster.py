"""Reads a class list as spreadsheets, Canvas and Moodle save it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from autograder.errors import GradingError
from autograder.intake.spreadsheets import read_tables
from autograder.intake.words import plain
from autograder.intake.worksheet import PARTICIPANT, Worksheet
from autograder.store.facts import Person, Table

# Headings for each column, in order of preference, without case, spaces or punctuation.
_HEADINGS = {
    "id": "id studentid idnumber studentnumber studentno sid userid matriculationnumber "
    "matrikelnummer idnummer",
    "login": "username login loginid user netid folder",
    "name": "name fullname studentname student vollstandigername nomcomplet nombrecompleto",
    "first": "firstname first givenname forename vorname prenom",
    "last": "lastname last surname familyname nachname nom",
    "email": "email emailaddress mail studentemail emailadresse",
    "canvas_id": "canvasid canvasuserid lmsuserid",
    "moodle_id": "identifier participant",
    "section": "section",
    "group": "group groupname team",
}
_CANVAS_HEADINGS = {"id": "sisuserid", "login": "sisloginid", "canvas_id": "id"}
_MANGLED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")
_MAX_TITLE_ROWS = 20
_NOT_STUDENTS = {"pointspossible", "studenttest", "total", "totals"}


@dataclass(frozen=True)
class Roster:
    """The cells are kept as they were, because an upload file must repeat an LMS's own."""

    people: list[Person] = field(default_factory=list)
    table: Table = field(default_factory=list)  # from the headings down
    rows: dict[Person, list[str]] = field(default_factory=dict)
    groups: dict[Person, str] = field(default_factory=dict)

    @cached_property
    def worksheet(self) -> Worksheet | None:
        """If the roster is Moodle's grading worksheet."""
        return Worksheet(self.table) if any(person.moodle_id for person in self.people) else None


def read_roster(path: Path) -> Roster:
    originals = read_tables(path)
    tables = [
        [(line, [" ".join(value.split()) for value in row]) for line, row in table.items()]
        for table in originals
    ]
    starts = [
        (_columns(rows[start][1], [row for _, row in rows[start + 1 :]]), rows[start:], original)
        for rows, original in zip(tables, originals, strict=True)
        for start in range(min(len(rows), _MAX_TITLE_ROWS))
    ]
    columns, rows, original = max(starts, key=lambda found: len(found[0]), default=({}, [], {}))
    if not columns.keys() - {"section", "group"}:
        raise GradingError(
            f"the roster {path} has no heading that I know; it needs a header row with some of "
            "id, name, first name, last name, username and email"
        )
    header = rows[0][1]
    body = [(line, row) for line, row in rows[1:] if _is_student(row, header, columns)]
    people = {line: _person(row, header, columns, f"{path}, line {line}") for line, row in body}
    if not people:
        raise GradingError(f"the roster {path} lists no students")
    _refuse_clashes(people, path)
    at = columns.get("group", len(header))
    return Roster(
        list(dict.fromkeys(people.values())),
        [original[line] for line, _ in rows],
        {people[line]: row for line, row in body},
        {people[line]: row[at] for line, row in body if any(row[at : at + 1])},
    )


def _columns(header: list[str], body: Table) -> dict[str, int]:
    found = [plain(heading) for heading in header]
    headings = _HEADINGS
    if "sisuserid" in found or "sisloginid" in found or found[:3] == ["student", "id", "section"]:
        headings = _HEADINGS | _CANVAS_HEADINGS
    columns = {}
    for column, words in headings.items():
        if word := next((word for word in words.split() if word in found), None):
            columns[column] = found.index(word)
    if "student" in found and found.index("student") not in columns.values():
        columns.setdefault("login", found.index("student"))
    if _is_worksheet(header, body):
        # An anonymous student is called "Participant 7", as Moodle calls them.
        name = 0 if Worksheet([header, *body]).is_anonymous else 1
        return {k: v for k, v in columns.items() if v > 1} | {"moodle_id": 0, "name": name}
    return columns


def _is_worksheet(header: list[str], body: list[list[str]]) -> bool:
    """Moodle translates its grading worksheet's headings, so it is known by its shape."""
    if len(header) < 7 or PARTICIPANT.fullmatch(header[0]):
        return False
    # A row that somebody has added, such as one of totals, has no number in its first cell.
    numbered = [row[0] for row in body if row[0][-1:].isdigit()]
    if 2 * len(numbered) < len(body) or not all(map(PARTICIPANT.fullmatch, numbered)):
        return False
    return len({identifier.rstrip("0123456789") for identifier in numbered}) == 1


def _is_student(row: list[str], header: list[str], columns: dict[str, int]) -> bool:
    own = [at for key, at in columns.items() if key not in ("section", "group")]
    values = [plain(row[at]) for at in own if at < len(row)]
    comment = row[0].startswith("#") and not any(row[1:])
    if columns.get("moodle_id") == 0 and not row[0][-1:].isdigit():
        return False
    return any(values) and row != header and not comment and _NOT_STUDENTS.isdisjoint(values)


def _person(row: list[str], header: list[str], columns: dict[str, int], where: str) -> Person:
    if any(row[len(header) :]):
        raise GradingError(f"{where}: more values than headings; put a name with a comma in quotes")
    values = {column: row[at] if at < len(row) else "" for column, at in columns.items()}
    for column in values.keys() & {"id", "canvas_id", "login"}:
        if _MANGLED_NUMBER.fullmatch(values[column]):
            raise GradingError(
                f"{where}: a spreadsheet has rounded the id to {values[column]}; format the "
                "column as text and save it again"
            )
        values[column] = _as_typed(values[column])
    values.pop("group", None)
    first, last = values.pop("first", ""), values.pop("last", "")
    name = values.get("name", "")
    if first and not last and first not in name:  # "Name, Vorname": Name is the surname
        last = name
    values["name"] = f"{first} {last}" if first and last else name or first or last
    values["moodle_id"] = re.sub(r"^\D+", "", values.get("moodle_id", ""))
    addresses = (value for value in row if re.fullmatch(r"\S+@\S+", value))
    values["email"] = values.get("email") or next(addresses, "")
    return Person(**values)


def _as_typed(value: str) -> str:
    """Undo what spreadsheets do to long numbers: ="0012", '0012, 1234.0 and 1,234."""
    value = re.sub(r"""^="(.*)"$|^'(\d+)$""", r"\1\2", value)
    value = re.sub(r"^(\d[\d,. ']*)[.,]00?$", r"\1", value)
    if re.fullmatch(r"\d{1,3}([,. ']\d{3})+", value):
        return re.sub(r"\D", "", value)
    return value


def _refuse_clashes(people: dict[int, Person], path: Path) -> None:
    for column in ("id", "login", "canvas_id", "moodle_id"):
        counts = Counter(getattr(person, column) for person in set(people.values()))
        for value in (value for value, count in counts.items() if value and count > 1):
            lines = [str(n) for n, person in people.items() if getattr(person, column) == value]
            raise GradingError(
                f"{path}, lines {' and '.join(lines)}: different students share the "
                f"{column.replace('_', ' ')} {value}"
            )
