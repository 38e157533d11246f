"""Rosters as spreadsheets save them, and who is who."""

import io

import openpyxl
import pytest

from autograder.errors import GradingError
from autograder.intake.canvas_export import CanvasExport
from autograder.intake.enrolment import enrol
from autograder.intake.layout import Handin
from autograder.intake.roster import Roster, read_roster
from autograder.store.facts import Person

CLEAN = 'id,name,email\n0012,"Núñez, Zoë",zoe@example.org\n3456,Al B,al@example.org\n'
PEOPLE = [
    Person("Núñez, Zoë", "0012", email="zoe@example.org"),
    Person("Al B", "3456", email="al@example.org"),
]
SAVED = {
    **{
        code: CLEAN.encode(code)
        for code in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "a mark that lies": b"\xef\xbb\xbf" + CLEAN.encode("cp1252"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace("z; Z", "z, Z"),
    "tabs": CLEAN.replace(",", "\t").replace("z\t Z", "z, Z"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title and blank rows": "Class list,,\n\n" + CLEAN.replace("\n", ",\r\n,,,\r\n"),
    "other headings": CLEAN.replace("id,name,email", " Student ID ,Full Name,E-mail"),
    "numbers": CLEAN.replace("0012", '="0012"').replace("3456", '"3,456.00"'),
    "rules and a total": CLEAN + "---,---,---\n,Total,\n",
    "a repeated row": CLEAN + CLEAN,
}


def read(tmp_path, content):
    (tmp_path / "r.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_roster(tmp_path / "r.csv")


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms(tmp_path, form):
    assert read(tmp_path, SAVED[form]).people == PEOPLE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no heading"),
        ("1,Al B\n", "no heading"),
        ("id,name\n", "lists no students"),
        (b"PK\x03\x04", "save it as CSV"),
        ("id,name\n1,Al\n1,Bo\n", "lines 2 and 3: different students share the id 1"),
        ("id,name\n1.23E+11,Al\n", "line 2: a spreadsheet has rounded"),
        ("id,name\n1,Smith, Jr.\n", "line 2: more values than headings"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    with pytest.raises(GradingError, match=cause):
        read(tmp_path, content)


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Winter term"])
    sheet = book.create_sheet()
    rows = [["0012", "Núñez, Zoë", "zoe@example.org"], [3456, "Al B", "al@example.org"]]
    for row in (["Class list"], [], ["id", "name", "email"], *rows):
        sheet.append(row)
    book.save(data := io.BytesIO())
    assert read(tmp_path, data.getvalue()).people == PEOPLE


def test_ids_with_a_common_start_are_not_moodles_participants(tmp_path):
    text = "id,a,b,c,d,e,name\nstu01,,,,,,Al\nstu02,,,,,,Bo\n"
    assert read(tmp_path, text).people == [Person("Al", "stu01"), Person("Bo", "stu02")]


def test_a_canvas_export(tmp_path):
    text = (
        'Student,ID,SIS User ID,SIS Login ID,Section\n  Points Possible,,,,\n"B, Al",11,s1,al,A\n'
    )
    assert read(tmp_path, text).people == [Person("B, Al", "s1", "al", "", "A", "11")]


@pytest.mark.parametrize(
    "handin",
    [
        Handin("12"),
        Handin("ZOE"),
        Handin("hw_0012_final"),
        Handin("zoe_nunez"),
        Handin("nunezzoe_77", canvas_id="77"),
        Handin("Zoë Núñez", "Zoë Núñez", moodle_id="5"),
    ],
    ids=lambda handin: handin.handle,
)
def test_a_hand_in_finds_its_row(handin):
    students = enrol([handin], Roster(PEOPLE), []).students
    assert {s.key: s.person.id for s in students} == {handin.handle: "0012", "3456": "3456"}


def test_namesakes_are_not_guessed_at():
    people = [Person("Al B", "1"), Person("Al B", "2")]
    students = enrol([handin := Handin("al b")], Roster(people), []).students
    assert [s.key for s in students] == ["1", "2", "al b"]
    assert "The roster has 2 students of this name" in handin.attention[0]


def test_keys_outlast_a_roster_coming_and_going():
    first = enrol([Handin("zoe")], None, []).students
    second = enrol([Handin("someone")], Roster(PEOPLE), first).students
    third = enrol([Handin("al")], None, second)
    assert {s.key: s.person.id for s in third.students} == {
        "zoe": "0012",
        "3456": "3456",
        "someone": "",
    }
    assert list(third.handins) == ["3456"]


def test_a_new_roster_drops_only_those_who_never_handed_in():
    known = enrol([Handin("zoe")], Roster(PEOPLE), []).students
    later = enrol([], Roster([Person("Cy", "9")]), known)
    assert [s.key for s in later.students] == ["9", "zoe"]
    assert [s.key for s in later.dropped] == ["3456"]


def test_rows_that_share_an_address_stay_two_students():
    people = [Person(id=number, email="office@example.org") for number in "12"]
    known = enrol([Handin("1"), Handin("2")], Roster(people), []).students
    assert list(enrol([Handin("2")], Roster(people), known).handins) == ["2"]
    assert [student.person.id for student in known] == ["1", "2"]


def test_moodle_namesakes_in_different_weeks_are_told_apart():
    known = []
    for present in ("1", "2"):
        people = [Person("Al B", email=f"{n}@example.org", moodle_id=present + n) for n in "12"]
        week = enrol([Handin("Al B", "Al B", moodle_id=2 * present)], Roster(people), known)
        known = week.students
        (key,) = week.handins
        assert {s.key: s.person.email for s in known}[key] == f"{present}@example.org"
        assert len(known) == 2


@pytest.mark.parametrize(("rows", "limit"), [(30_000, "20,000 rows"), (1_000_000, "8 MB")])
def test_an_oversized_roster_is_refused(tmp_path, rows, limit):
    (tmp_path / "log.csv").write_text("id,name\n" + "12,page view\n" * rows)
    with pytest.raises(GradingError, match=f"over the limit of {limit}"):
        read_roster(tmp_path / "log.csv")


def test_a_stray_format_in_a_workbooks_last_row_does_no_harm(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "name"], [1, "Ada"]):
        book.active.append(row)
    book.active["Z1048576"].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "roster.xlsx")
    assert read_roster(tmp_path / "roster.xlsx").people == [Person("Ada", "1")]


def test_an_export_keeps_its_scale_when_its_columns_are_reordered():
    export = CanvasExport([["Week 2 (72)", "ID", "Student"], ["50.00", "", "Points Possible"]])
    assert export.maximum("72") == 50
