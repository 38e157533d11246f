"""Downloads and rosters of different ages, and decisions that are taken back, lose nothing."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.grading.handins import COURSE, mark_by_hand, solving
from tests.grading.lms_models import Canvas, Moodle

pytestmark = pytest.mark.xdist_group("grading-term")

FIRST, SECOND = COURSE["01_unmoved_attributes"], COURSE["02_lost_buffers"]
CLASS = ["ada", "bob", "cy"]
ON_TIME = datetime(2027, 1, 25, 18, tzinfo=UTC)
LATE = ON_TIME + timedelta(days=4)
RULES = "late_penalty_per_day = 0.1\n[lessons.01]\n[lessons.02]\ndue = 2027-01-25T23:59:00"
ADAS = "ada", SECOND.name
each_system = pytest.mark.parametrize("system", [Canvas, Moodle])


@pytest.fixture(autouse=True)
def rules(term, monkeypatch):
    monkeypatch.chdir(term.home)
    (term.home / "course.toml").write_text(RULES)


def regrade(term, lms, *flags, download=None, roster=None):
    term.grade(download or lms.download(SECOND), *flags, roster=roster or lms.roster(SECOND))
    lms.import_uploads(term.out)


def graded_week(term, system):
    """Everybody has earned 3 of 10 points, which is 15 in the LMS."""
    lms = system(CLASS, [FIRST, SECOND])
    for student in CLASS:
        lms.submit(student, SECOND, {"w.ipynb": solving(2, SECOND)}, ON_TIME)
    regrade(term, lms)
    assert lms.grades[ADAS] == 15
    return lms


def test_an_old_worksheet_does_not_make_late_work_punctual(term):
    lms = graded_week(term, Moodle)
    old_worksheet = lms.roster(SECOND)
    lms.submit("ada", SECOND, {"w.ipynb": solving(4, SECOND)}, LATE)
    regrade(term, lms, roster=old_worksheet)
    assert "Needing a person: 1" in term.said and "older than the download" in term.page()
    regrade(term, lms)
    assert term.totals()["ada"] == 6 and "older than the download" not in term.page()


def test_an_old_download_with_a_new_worksheet_replaces_nothing(term):
    lms = graded_week(term, Moodle)
    old_download = lms.download(SECOND)
    lms.submit("ada", SECOND, {"w.ipynb": solving(4, SECOND)}, LATE)
    regrade(term, lms)
    regrade(term, lms, download=old_download)
    assert term.totals()["ada"] == 6 and "whose marks were kept" in term.said
    regrade(term, lms, "--replace", download=old_download)
    assert term.totals()["ada"] == 3


@each_system
@pytest.mark.parametrize("path", ["ada", "ada/homework.ipynb"])
def test_work_that_came_by_mail_outlasts_a_regrade_of_the_download(term, system, path):
    lms = graded_week(term, system)
    (term.home / "ada").mkdir()
    (term.home / "ada/homework.ipynb").write_text(solving(4, SECOND).text())
    lms.import_uploads(term.run("grade", path).out)
    assert sorted(term.totals().values()) == [3, 3, 10] and lms.grades[ADAS] == 50
    regrade(term, lms)
    assert lms.grades[ADAS] == 50


@each_system
@pytest.mark.parametrize("what", [("--student", "ada"), ("--lesson", "02")])
def test_forgetting_and_undoing_leaves_an_edit_and_no_stale_advice(term, system, what):
    lms = graded_week(term, system)
    lms.grades[ADAS] = 44
    regrade(term, lms)
    assert "remove it there" in term.run("forget", *what).page()
    regrade(term, lms)
    lms.import_uploads(term.run("forget", *what, "--undo").out)
    assert lms.grades[ADAS] == 44
    assert "remove it there" not in term.page() and "forgotten" not in term.page()


@each_system
def test_a_grade_that_was_removed_as_advised_comes_back_with_the_undo(term, system):
    lms = graded_week(term, system)
    term.run("forget", "--student", "ada")
    del lms.grades[ADAS]
    lms.graded_at = {}
    lms.import_uploads(term.run("forget", "--student", "ada", "--undo").out)
    assert lms.grades[ADAS] == 15


@each_system
def test_an_old_roster_does_not_undo_an_edit(term, system):
    lms = graded_week(term, system)
    old_roster = lms.roster(SECOND)
    lms.grades[ADAS] = 44
    lms.graded_at = {ADAS: time.time() + 3600}
    regrade(term, lms)
    for _ in range(2):
        regrade(term, lms, roster=old_roster)
        assert lms.grades[ADAS] == 44


@each_system
def test_an_edit_back_to_an_earlier_grade_of_ours_stands(term, system):
    lms = graded_week(term, system)
    (key,) = (key for key in term.totals() if key.startswith("ada"))
    mark_by_hand(term.out, key, SECOND, SECOND.exercises[1], 0)
    lms.import_uploads(term.run("report").out)
    regrade(term, lms)
    assert lms.grades[ADAS] == 5
    lms.grades[ADAS] = 15
    regrade(term, lms)
    assert lms.grades[ADAS] == 15 and "That stands" in term.said


def test_correcting_a_guess_takes_the_wrong_lesson_out(term):
    lms = Moodle(CLASS, [FIRST, SECOND])
    for student in CLASS:
        lms.submit(student, FIRST, {"a.ipynb": solving(4, FIRST), "b.ipynb": solving(1, SECOND)}, 0)
    assert "Lessons: 01, 02" in term.grade(lms.download(FIRST), roster=lms.roster(FIRST)).said
    term.grade(lms.download(FIRST), "--lesson", "01", roster=lms.roster(FIRST))
    assert "Lessons: 01." in term.said and "no longer counting, by --lesson" in term.said
    assert [path.name for path in term.out.glob("upload/*.csv")] == [f"moodle-{FIRST.name}.csv"]


def test_group_work_that_was_graded_without_its_worksheet_is_put_right_with_it(term):
    groups = {"ada": "Red", "bob": "Red", "cy": "Blue"}
    download = {
        "Red_7_assignsubmission_file/w.ipynb": solving(4, SECOND),
        "Blue_8_assignsubmission_file/w.ipynb": solving(2, SECOND),
    }
    worksheet = [["Identifier", "Full name", "Status", "Group", "Grade", "Maximum Grade"]]
    for number, (name, group) in enumerate(groups.items(), 100):
        worksheet.append([f"Participant {number}", name, "", group, "", "100.00"])
    assert "Pass it as --roster" in term.grade(download).said
    term.grade(download, roster=worksheet)
    grades = {row[1]: row[4] for row in term.upload(f"moodle-{SECOND.name}.csv")[1:]}
    assert grades == {"ada": "100", "bob": "100", "cy": "30"}
    assert "Red, was earlier taken for a student" in term.page()
