"""Canvas and Moodle: groups, namesakes, and files that change only what was graded."""

import pytest

from tests.grading.handins import (
    FIRST,
    LESSON,
    OTHER,
    mark_by_hand,
    solving,
    worth,
)

pytestmark = pytest.mark.xdist_group("grading-term")

GOOD, WORSE, NEXT = solving(2), solving(1), solving(1, OTHER)
HIGH, LOW = (f"{round(100 * worth(count) / LESSON.points, 2):g}" for count in (2, 1))
COLUMN = f"Week 2: {LESSON.title} (345)"
WORKSHEET = f"moodle-{LESSON.name}.csv"
HEADINGS = "Identifier,Full name,Email address,Status,Group,Grade,Maximum Grade,Modified,Comments"


def export(*grades, column=COLUMN):
    rows = [
        [f"{name}, A", 11 + at, f"s{at}", name.lower(), "One", grade, "5"]
        for at, (name, grade) in enumerate(zip(("Ada", "Bob", "Cy", "Dee"), grades, strict=False))
    ]
    header = ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", column, "Essay (9)"]
    return [header, ["    Points Possible", "", "", "", "", "100.00", "10.00"], *rows]


def from_canvas(*books):
    names = ("adaa", "boba", "cya", "deea")
    return {f"{names[at]}_{11 + at}_{900 + at}_w.ipynb": x for at, x in enumerate(books) if x}


def canvas_grades(term, name="canvas.csv"):
    return {row[1]: row[5:] for row in term.upload(name)[2:]}


def row(number, name, group="", grade="", comment="", word="Participant "):
    email = f"{name.split()[0].lower()}@example.org"
    return [f"{word}{number}", name, email, "Submitted", group, grade, "100.00", "-", comment]


def worksheet(*rows):
    return [HEADINGS.split(","), *rows]


def from_moodle(*entries):
    return {f"{name}_{number}_assignsubmission_file/w.ipynb": x for name, number, x in entries}


def moodle_grades(term, name=WORKSHEET):
    return {line[0]: line[5] for line in term.upload(name)[1:]}


def test_canvas_is_scaled_and_keeps_excusals_and_absentees(term):
    term.grade(from_canvas(GOOD, WORSE, GOOD), roster=export("", "55.00", "EX", "70"))
    assert term.upload("canvas.csv")[0][5:] == [COLUMN]
    assert canvas_grades(term) == {"11": [HIGH], "12": [LOW]}
    for text in (term.said, term.page()):
        assert f"boba_12's 55.00 for {COLUMN} becomes {LOW}" in text and "cya_13 is excused" in text


def test_canvas_files_hold_only_this_run_and_no_blank_cell(term):
    term.grade(from_canvas(GOOD, GOOD, GOOD), roster=export("", "", "", ""))
    term.grade(from_canvas(NEXT, NEXT, NEXT, GOOD))
    assert term.upload("canvas.csv")[0][5:] == [OTHER.name]
    assert list(canvas_grades(term)) == ["11", "12", "13"]
    assert canvas_grades(term, f"canvas-{LESSON.name}.csv") == {"14": [HIGH]}
    assert "an earlier export" in term.said and "makes a new assignment" in term.said
    assert list(canvas_grades(term, "earlier/run-1/canvas.csv")) == ["11", "12", "13"]

    mark_by_hand(term.out, "adaa_11", LESSON, FIRST, 0)
    term.run("report")
    assert canvas_grades(term, f"canvas-{LESSON.name}.csv") == {"11": [LOW], "14": [HIGH]}


def test_a_canvas_assignment_of_another_name(term):
    files, roster = from_canvas(GOOD), export("", column="Homework 2 (345)")
    assert "--assignment" in term.grade(files, roster=roster).said
    assert "Homework 2 (345), Essay (9)" in term.grade(files, "--assignment", "x", status=2).said
    assert canvas_grades(term.grade(files, "--assignment", "Homework 2")) == {"11": [HIGH]}


GROUPS = [["name", "canvas_user_id", "group_name"], ["Ada", 11, "Team 1"], ["Bob", 12, "Team 1"]]
GROUPS += [["Cy", 13, "Team 2"], ["Dee", 14, "Team 2"]]


def test_canvas_groups(term):
    term.grade({"team1_12_900_w.ipynb": GOOD, "team2_13_901_w.ipynb": WORSE}, roster=GROUPS)
    assert sorted(term.totals().values()) == [worth(1)] * 2 + [worth(2)] * 2
    assert "canvas-groups" in term.said


def test_canvas_groups_named_after_a_member_need_to_be_confirmed(term):
    files = {"bob_12_900_w.ipynb": GOOD}
    assert "--layout canvas-groups" in term.grade(files, roster=GROUPS, status=2).said
    term.grade(files, "--layout", "canvas-groups", roster=GROUPS)
    assert sorted(canvas_grades(term)) == ["11", "12"]


def test_a_moodle_groups_number_is_not_a_participants(term):
    roster = worksheet(row(7, "Ada", "Red"), row(8, "Bob", "Red"), row(9, "Cy", "Blue"))
    term.grade(from_moodle(("Red", 9, GOOD)), roster=roster)
    assert list(moodle_grades(term).values()) == [HIGH, HIGH, ""]
    assert "The work of Red." in term.page("Bob")


def test_moodle_gets_its_own_cells_back_and_no_grade_above_the_maximum(term):
    roster = worksheet(
        row(7, "Ada", grade="12.00", comment="- good\n\n=  see me"), row(8, "Bob", grade="40.00")
    )
    term.grade(from_moodle(("Ada", 7, GOOD)), roster=roster)
    assert f"Ada's 12.00 for {LESSON.name} becomes {HIGH}" in term.said
    roster[1][5] = HIGH
    assert term.upload(WORKSHEET) == roster
    mark_by_hand(term.out, "Ada", LESSON, FIRST, None, extra_credit=20)
    roster[1][5] = "100"
    assert term.run("report").upload(WORKSHEET) == roster[:2] and "is cut to" in term.said


@pytest.mark.parametrize("word", ["参加者", "Участник ", "مشارك ", "ผู้เข้าร่วม", "Teilnehmer/in"])
def test_a_worksheet_in_any_script(term, word):
    roster = [["ID", *"甲乙丙丁戊己庚辛"], row(7, "Ada", word=word), row(8, "Bob", word=word)]
    term.grade(from_moodle(("Ada", 7, GOOD)), roster=roster)
    assert moodle_grades(term) == {f"{word}7": HIGH, f"{word}8": ""}


def test_a_worksheet_is_never_returned_for_another_weeks_lesson(term):
    def week(tens):
        return worksheet(*(row(tens + at, name) for at, name in enumerate(("Ada", "Bob", "Cy"))))

    def files():
        return sorted(path.name for path in term.out.glob("upload/moodle*"))

    term.grade(from_moodle(("Ada", 10, GOOD), ("Bob", 11, GOOD)), roster=week(10))
    batch = from_moodle(("Ada", 20, NEXT), ("Bob", 21, NEXT), ("Cy", 22, GOOD))
    assert "another assignment's" in term.grade(batch, roster=week(10)).said
    assert [x[0] for x in term.upload(f"moodle-{OTHER.name}.csv")[1:]] == [
        "Participant 20",
        "Participant 21",
    ]
    for download in (batch, from_moodle(("Cy", 22, GOOD))):
        term.grade(download, roster=week(20))
        assert moodle_grades(term) == {"Participant 12": HIGH}
    term.grade({"Ada/w.ipynb": solving(2, OTHER)}, roster=week(10))
    assert files() == [f"moodle-{OTHER.name}.csv"]
    assert list(moodle_grades(term, files()[0])) == ["Participant 20"]


def test_namesakes_are_flagged_and_not_split(term):
    term.grade(from_moodle(("Al B", 7, GOOD), ("Al B", 8, WORSE)))
    term.grade(from_moodle(("Al B", 17, NEXT), ("Al B", 18, NEXT)))
    assert len(term.totals()) == 2 and "Has a namesake" in term.page()
    term.grade(from_moodle(("Al B", 8, GOOD)))
    assert set(term.totals().values()) == {worth(2) + worth(1, OTHER)}


def test_an_older_canvas_download_lowers_nothing(term):
    term.grade({"adaa_11_950_w.ipynb": GOOD}).grade(from_canvas(WORSE))
    assert term.totals() == {"adaa_11": worth(2)} and "is older than" in term.said


def test_an_assignment_is_not_given_to_a_second_lesson(term):
    term.grade(from_canvas(GOOD), roster=export(""))
    term.grade(from_canvas(NEXT), "--assignment", "345", status=2)
    assert f"is the assignment for {LESSON.name}" in term.said


def test_a_student_whom_one_run_did_not_recognise_comes_together_again(term):
    term.grade(from_moodle(("Ada L", 7, GOOD)), roster=worksheet(row(7, "Ada L")))
    term.grade(download := from_moodle(("Red-Ada L", 17, NEXT)))
    term.grade(download, roster=worksheet(row(17, "Ada L")))
    assert "earlier taken for another student, Red-Ada L" in term.page()
    term.run("forget", "--student", "Red-Ada L").grade(download, roster=worksheet(row(17, "Ada L")))
    assert term.totals() == {"Ada L": worth(2) + worth(1, OTHER)}
