"""Reads a class list as spreadsheets, Canvas and Moodle save it."""

import csv
import io
import re
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from autograder.errors import GradingError
from autograder.intake.text import decode
from autograder.store.records import Person, Table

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
# Moodle's "Participant 7". Only in other scripts is the word as short as the letters of an id.
_PARTICIPANT = re.compile(r"(?:\D{7,}|\D+ |\D*[^\0-\x7f]\D*)\d+")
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


def plain(text: str) -> str:
    """Letters and digits only, without case or accents."""
    return "".join(c for c in unicodedata.normalize("NFKD", text).casefold() if c.isalnum())


def name_words(name: str) -> list[str]:
    return [word for word in map(plain, re.split(r"[\s,._]+", name)) if word]


def read_roster(path: Path) -> Roster:
    originals = _tables(path)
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


def _tables(path: Path) -> list[dict[int, list[str]]]:
    """Each sheet of a workbook, or a text file split at each usual delimiter. Rows by line."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise GradingError(f"cannot read the roster {path}: {error.strerror}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        tables = _sheets(data, path)
    else:
        text = decode(data).replace("\x1a", "").replace("\0", "")
        try:
            tables = [_split(text, delimiter) for delimiter in ",;\t|"]
        except csv.Error as error:
            raise GradingError(f"the roster {path} is not valid CSV: {error}") from error
    return [{line: row for line, row in rows.items() if "".join(row).strip()} for rows in tables]


def _split(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return {reader.line_num: row for row in reader}  # noqa: B035 (it moves on with each row)


def _sheets(data: bytes, path: Path) -> list[dict[int, list[str]]]:
    import openpyxl  # slow to load

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other things unused
            sheets = openpyxl.load_workbook(io.BytesIO(data), data_only=True).worksheets
    except Exception as error:
        raise GradingError(
            f"the roster {path} is not a workbook that I can read; save it as CSV or .xlsx"
        ) from error
    return [
        {
            line: ["" if value is None else str(value) for value in row]
            for line, row in enumerate(sheet.iter_rows(values_only=True), 1)
        }
        for sheet in sheets
    ]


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
        return {k: v for k, v in columns.items() if v > 1} | {"moodle_id": 0, "name": 1}
    return columns


def _is_worksheet(header: list[str], body: list[list[str]]) -> bool:
    """Moodle translates its grading worksheet's headings, so it is known by its shape."""
    if len(header) < 7 or _PARTICIPANT.fullmatch(header[0]):
        return False
    if not body or not all(_PARTICIPANT.fullmatch(row[0]) for row in body):
        return False
    return len({row[0].rstrip("0123456789") for row in body}) == 1


def _is_student(row: list[str], header: list[str], columns: dict[str, int]) -> bool:
    own = [at for key, at in columns.items() if key not in ("section", "group")]
    values = [plain(row[at]) for at in own if at < len(row)]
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
