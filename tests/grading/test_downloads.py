"""A download from Canvas or Moodle is one assignment."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.grading.handins import COURSE, Book, solving
from tests.grading.lms_models import Canvas, Moodle

pytestmark = pytest.mark.xdist_group("grading-term")

FIRST, SECOND, FINAL = (COURSE[x] for x in ("01_unmoved_attributes", "02_lost_buffers", "18_final"))
CLASS = ["ada", "bob", "cy"]
ON_TIME = datetime(2027, 1, 25, 18, tzinfo=UTC)
DUE = "late_penalty_per_day = 0.1\n[lessons.01]\ndue = 2027-01-25T23:59:00\n[lessons.02]"
each_system = pytest.mark.parametrize("system", [Canvas, Moodle])


@pytest.fixture(autouse=True)
def rules(term, monkeypatch):
    monkeypatch.chdir(term.home)
    (term.home / "course.toml").write_text(DUE)


def folder(first=None, second=None):
    counts = {FIRST: first, SECOND: second}
    return {f"{x.name}.ipynb": solving(n, x) for x, n in counts.items() if n is not None}


def week(term, lms, lesson, folders, *flags, days=0, status=0):
    for student, files in zip(CLASS, folders, strict=False):
        lms.submit(student, lesson, files, ON_TIME + timedelta(days=days))
    return term.grade(lms.download(lesson), *flags, roster=lms.roster(lesson), status=status)


def points(term, lesson):
    return list(term.totals(lesson.name).values())


@each_system
@pytest.mark.parametrize("flags", [(), ("--lesson", "02")])
def test_work_on_another_lesson_is_listed_and_replaces_no_mark_or_time(term, system, flags):
    lms = system(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, [folder(2)] * 3)
    week(term, lms, SECOND, [folder(2, 4), folder(1, 4), folder(5, 4)], *flags, days=7)
    assert points(term, FIRST) == [3, 3, 3] and points(term, SECOND) == [10, 10, 10]
    assert f"Unchanged work on {FIRST.name} came too, from ada" in term.said
    assert term.said.count("belongs to another assignment. It does not replace") == 2
    assert "Needing a person: 2." in term.said and "Lowered" not in term.said
    lms.import_uploads(term.out)
    assert {lesson for _, lesson in lms.grades} == {SECOND.name}


@each_system
def test_a_draft_of_next_weeks_lesson_counts_for_nobody_yet_and_gives_way(term, system):
    lms = system(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, [folder(2, 3), folder(2), folder(2)])
    assert "Lessons: 01." in term.said
    week(term, lms, SECOND, [folder(None, 2)] * 3)
    assert points(term, SECOND) == [3, 3, 3]


@each_system
@pytest.mark.parametrize("graded_before", [False, True])
@pytest.mark.slow
def test_a_lesson_that_the_download_contradicts_is_refused(term, system, graded_before):
    lms, folders = system(CLASS, [FIRST, SECOND]), [folder(5, 4)] * 3
    week(term, lms, FIRST, [folder(2)] * 3)
    if graded_before:
        week(term, lms, SECOND, folders)
    week(term, lms, SECOND, [] if graded_before else folders, "--lesson", "01", status=2)
    assert "so nothing was graded" in term.said and "--replace" in term.said
    assert points(term.run("report"), FIRST) == [3, 3, 3]
    assert points(week(term, lms, SECOND, [], "--lesson", "01", "--replace"), FIRST) == [11] * 3


@each_system
def test_a_later_download_of_an_earlier_week_is_that_weeks_assignment(term, system):
    lms = system(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, [folder(2)] * 3)
    week(term, lms, SECOND, [folder(None, 2)] * 3)
    week(term, lms, FIRST, [folder(5, 1)])
    assert f"assignment for {FIRST.name}." in term.said
    assert points(term, FIRST) == [11, 3, 3] and points(term, SECOND) == [3, 3, 3]


def test_a_canvas_download_that_could_be_either_assignment_is_refused(term):
    lms = Canvas(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, [folder(2)] * 3)
    week(term, lms, SECOND, [folder(None, 2)] * 3)
    week(term, lms, FIRST, [folder(2, 1)] * 3, status=2)
    assert "Say which with --lesson" in term.said
    assert points(week(term, lms, FIRST, [], "--lesson", "01"), SECOND) == [3, 3, 3]


@pytest.mark.slow
def test_unchanged_work_keeps_its_time_and_changed_work_does_not(term):
    lms = Moodle(CLASS, [FIRST])
    with_helper = Book(*FIRST.exercises[:2], lesson=FIRST).before(FIRST.exercises[0], "import mine")
    week(term, lms, FIRST, [folder(2), folder(1), {"w.ipynb": with_helper, "mine.py": "x = 1"}])
    renamed = {"final version.ipynb": solving(2, FIRST), "notes.pdf": "%PDF"}
    again = [renamed, folder(2), {"w.ipynb": with_helper, "mine.py": "x = 2"}]
    assert points(week(term, lms, FIRST, again, days=2), FIRST) == [3, 2.4, 2.4]


def test_an_older_moodle_download_lowers_nothing(term):
    lms = Moodle(CLASS, [FIRST])
    week(term, lms, FIRST, [folder(2)])
    assert points(week(term, lms, FIRST, [folder(1)], days=-1), FIRST)[0] == 3
    assert "is older than" in term.said


def test_an_assignment_for_two_lessons_has_one_grade(term):
    lms = Moodle(CLASS, [FIRST])
    lms.import_uploads(week(term, lms, FIRST, [folder(5, 2), folder(2, 4)]).out)
    assert list(lms.grades.values()) == [33.33, 30.95]  # 14 and 13 of 21
    lms.import_uploads(week(term, lms, FIRST, [], "--lesson", "01").out)
    assert list(lms.grades.values()) == [50, 13.64]


@pytest.mark.parametrize(
    ("title", "is_chosen"),
    [
        *((title, True) for title in ("Final", "Week 12: final", "18_final", "HW 9 - Final")),
        *((title, False) for title in ("Final Exam", "Semifinal", "Exam 2: Final", "Final grade")),
    ],
)
def test_a_canvas_column_is_chosen_only_by_the_whole_title(term, title, is_chosen):
    (term.home / "course.toml").unlink()
    export = [["Student", "ID", "Section", f"{title} (72)"], ["Points Possible", "", "", "100"]]
    term.grade({"ada_101_900_w.ipynb": Book(lesson=FINAL)}, roster=[*export, ["Ada", 101, "", ""]])
    assert term.upload("canvas.csv")[0][5] == (f"{title} (72)" if is_chosen else FINAL.name)
    assert (f"goes into Canvas's {title} (72), out of 100" in term.said) == is_chosen


def test_a_canvas_column_is_remembered_by_its_id_with_its_maximum(term):
    files = {"ada_101_900_w.ipynb": solving(2, SECOND), "bob_102_901_w.ipynb": solving(2, SECOND)}
    students = [["Ada", 101, "", "", ""], ["Bob", 102, "", "N/A", ""]]
    header = ["Student ", "ID ", "Section ", "Homework (5) ", "Essay (6) "]
    maxima = ["    Points Possible", "", "", "1,000.00", "10"]
    term.grade(files, "--assignment", "Homework", roster=[header, maxima, *students])
    header[3:] = "Renamed (5)", f"{SECOND.title} (6)"
    term.grade(files, roster=[header, *students])
    assert [row[5:] for row in term.upload("canvas.csv")] == [["Renamed (5)"], ["1000"], ["300"]]
    assert "bob_102 is not assigned" in term.said


SHEET = ["Status", "Grade", "Maximum Grade", "Last modified (submission)", "Last modified (grade)"]
LATE = "Wednesday, 27 January 2027, 6:00 PM"


def test_an_anonymous_worksheet_and_the_names_that_come_later(term):
    def sheet(*names):
        rows = [[f"Participant {7 + at}", *names[at : at + 1]] for at in range(2)]
        rest = ["Submitted for grading", "", "100.00", LATE, "-", ""]
        return [
            ["Identifier", *["Full name"] * bool(names), *SHEET, "x"],
            *(r + rest for r in rows),
        ]

    def download(*names):
        folders = (f"{name}_{7 + at}_assignsubmission_file" for at, name in enumerate(names))
        return {f"{name}/w.ipynb": solving(2 + at, FIRST) for at, name in enumerate(folders)}

    term.grade(download("Participant", "Participant"), roster=sheet())
    totals = term.totals()
    assert list(totals) == ["Participant 7", "Participant 8"] and totals["Participant 7"] == 2.4
    assert term.upload(f"moodle-{FIRST.name}.csv")[1][2] == "21.82"
    assert "Needing a person: 0" in term.said
    assert term.grade(download("Ada", "Bob"), roster=sheet("Ada", "Bob")).totals() == totals


def test_the_default_groups_folder_has_no_number(term):
    rows = [
        [f"Participant {at}", name, "", group, "", "100.00", "-", "-"]
        for at, (name, group) in enumerate(zip(CLASS, ["Default group"] * 2 + ["Red"], strict=True))
    ]
    files = {"Default group_assignsubmission_file/w.ipynb": solving(2, FIRST)}
    term.grade(files, roster=[["Identifier", "Full name", "Status", "Group", *SHEET[1:]], *rows])
    assert term.totals() == {"ada": 3, "bob": 3, "cy": 0}


@pytest.mark.parametrize(
    "headings", [["Due date"], ["Abgabebeginn", "Fälligkeitsdatum", "Letzte Abgabemöglichkeit"]]
)
def test_overrides_and_extensions_in_the_worksheet_are_due_times(term, headings):
    usual, later = "Monday, 25 January 2027, 11:59 PM", "Friday, 29 January 2027, 11:59 PM"
    extended = f"Submitted for grading - Extension granted until: {later}"
    rows = [["Identifier", "Full name", SHEET[0], *headings, *SHEET[1:]]]
    for at, (status, due) in enumerate([("Submitted", later), (extended, usual), ("Late", usual)]):
        times = [due] if len(headings) == 1 else ["Friday, 1 January 2027, 1:00 AM", due, ""]
        rows.append([f"Participant {at}", CLASS[at], status, *times, "", "100.00", LATE, "-"])
    files = {
        f"{x}_{at}_assignsubmission_file/w.ipynb": solving(2, FIRST) for at, x in enumerate(CLASS)
    }
    assert term.grade(files, roster=rows).totals() == {"ada": 3, "bob": 3, "cy": 2.4}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [*rows, ["Total", *[""] * 8]],
        lambda rows: [*rows, ["Mittelwert", "", "", "", "12", "", "", "", ""]],
        lambda rows: [[f"{heading} " for heading in rows[0]], *rows[1:]],
        lambda rows: [rows[0], [*rows[1][:5], "50", *rows[1][6:]], *reversed(rows[2:])],
        lambda rows: [[*rows[0], "Tutor"], *([*row, "3"] for row in rows[1:])],
    ],
)
def test_a_lightly_edited_worksheet_keeps_its_scale(term, edit):
    lms = Moodle(CLASS, [SECOND])
    lms.submit("ada", SECOND, folder(None, 2), ON_TIME)
    lms.import_uploads(term.grade(lms.download(SECOND), roster=edit(lms.roster(SECOND))).out)
    assert lms.grades == {("ada", SECOND.name): 15} and list(term.totals()) == CLASS
