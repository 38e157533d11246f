"""Reads a class list as spreadsheets, Canvas and Moodle save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from autograder.errors import GradingError
from autograder.intake.text import decode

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
}
_CANVAS_HEADINGS = {"id": "sisuserid", "login": "sisloginid", "canvas_id": "id"}
_PARTICIPANT = re.compile(r"[^\W\d][^\d]{6,}(\d+)")  # Moodle's "Participant 7", in any language
_MANGLED_NUMBER = re.compile(r"\d[.,]\d+E\+\d+")
_MAX_TITLE_ROWS = 20
_NOT_STUDENTS = {"pointspossible", "studenttest", "total", "totals"}


@dataclass(frozen=True)
class Person:
    name: str = ""
    id: str = ""
    login: str = ""
    email: str = ""
    section: str = ""
    canvas_id: str = ""
    moodle_id: str = ""

    @property
    def handle(self) -> str:
        """What to call them until they hand something in."""
        return self.login or self.id or self.name or self.email or self.canvas_id or self.moodle_id


@dataclass(frozen=True)
class Roster:
    """`header` and `rows` are kept because the upload files must repeat an LMS's own columns."""

    people: list[Person] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)


def plain(text: str) -> str:
    """Letters and digits only, without case or accents."""
    return "".join(c for c in unicodedata.normalize("NFKD", text).casefold() if c.isalnum())


def read_roster(path: Path) -> Roster:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GradingError(f"cannot read the roster {path}: {error.strerror}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise GradingError(f"the roster {path} is a workbook; save it as CSV")
    text = decode(data).replace("\x1a", "").replace("\0", "")
    try:
        tables = [_rows(text, delimiter) for delimiter in ",;\t|"]
    except csv.Error as error:
        raise GradingError(f"the roster {path} is not valid CSV: {error}") from error
    rows, start = max(
        ((rows, start) for rows in tables for start in range(min(len(rows), _MAX_TITLE_ROWS))),
        key=lambda found: len(_columns(found[0][found[1]][1])),
        default=([(1, [""])], 0),
    )
    header, body = rows[start][1], rows[start + 1 :]
    columns = _columns(header)
    if _is_worksheet(header, [row for _, row in body]):
        columns = {k: v for k, v in columns.items() if v > 1} | {"moodle_id": 0, "name": 1}
    if not columns.keys() - {"section"}:
        raise GradingError(
            f"the roster {path} has no heading that I know; it needs a header row with some of "
            "id, name, first name, last name, username and email"
        )
    body = [(line, row) for line, row in body if _is_student(row, header, columns)]
    people = {line: _person(row, header, columns, f"{path}, line {line}") for line, row in body}
    if not people:
        raise GradingError(f"the roster {path} lists no students")
    _refuse_clashes(people, path)
    return Roster(list(dict.fromkeys(people.values())), header, [row for _, row in body])


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [" ".join(value.split()) for value in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row)]


def _columns(header: list[str]) -> dict[str, int]:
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
    return columns


def _is_worksheet(header: list[str], body: list[list[str]]) -> bool:
    """Moodle translates its grading worksheet's headings, so it is known by its shape."""
    if len(header) < 7 or not body or not all(_PARTICIPANT.fullmatch(row[0]) for row in body):
        return False
    return len({row[0].rstrip("0123456789") for row in body}) == 1


def _is_student(row: list[str], header: list[str], columns: dict[str, int]) -> bool:
    values = [plain(row[at]) for key, at in columns.items() if at < len(row) and key != "section"]
    comment = row[0].startswith("#") and not any(row[1:])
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
    first, last = values.pop("first", ""), values.pop("last", "")
    name = values.get("name", "")
    if first and not last and first not in name:  # "Name, Vorname": Name is the surname
        last = name
    values["name"] = f"{first} {last}" if first and last else name or first or last
    values["moodle_id"] = re.sub(r"^\D+", "", values.get("moodle_id", ""))
    values["email"] = values.get("email") or next((v for v in row if "@" in v[1:]), "")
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
