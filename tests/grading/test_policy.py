"""Each key of course.toml, against totals that are worked out by hand.

Lesson 02's exercises have 1, 2, 3 and 4 points. Berlin's clocks go from 02:00 to 03:00 on
28 March 2027, so 23:59 on the 27th is 22:59 UTC, and 23:59 on the 28th is 21:59 UTC.
"""

import json
import os
import subprocess
import sys
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from nbgrader.api import Gradebook

from autograder import cli, gradescope
from autograder.gradescope import run_autograder
from autograder.policy.applying import with_policy
from autograder.policy.file import read_policy
from autograder.policy.lateness import read_time
from tests.grading.handins import COURSE, Book, gradebook_of, mark_by_hand, solving, write

pytestmark = pytest.mark.xdist_group("grading-term")

BUFFERS, BASICS, CAPSTONE = (
    COURSE[name] for name in ("02_lost_buffers", "00_how_dataparallel_works", "10_capstone")
)
SIX = solving(3, BUFFERS)
DUE = """
timezone = "Europe/Berlin"
late_penalty_per_day = 0.1
[lessons.02]
due = 2027-03-27T23:59:00
"""


@pytest.fixture
def rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return (tmp_path / "course.toml").write_text


def submitted(book=SIX, **times):
    files = {f"submitted/{name}/02/x.ipynb": book for name in times}
    return files | {f"submitted/{n}/02/timestamp.txt": time for n, time in times.items() if time}


@pytest.mark.slow
def test_days_begun_are_counted_across_the_change_of_clocks(term, rules):
    rules(DUE + "extensions = { extended = 2027-03-29T12:00:00 }")
    times = {
        "punctual": "2027-03-27 22:59:00.000000 UTC",
        "second": "2027-03-27 22:59:01.000000 UTC",
        "summer": "2027-03-29 00:30:00.000000 CEST",  # 23.5 hours later, on a third date
        "two": "2027-03-28 22:59:01",
        "extended": "2027-03-29 10:00:01 UTC",
        "month": "2027-04-30T10:00:00+02:00",
        "untimed": "",
        "garbled": "2027-03-30 10:00:00 EST",
    }
    term.grade(submitted(**times))
    assert list(map(term.totals().get, times)) == [6, 5.4, 5.4, 4.8, 5.4, 0, 6, 6]
    assert "for untimed: there is no hand-in time" in term.said
    assert "for garbled: the hand-in time '2027-03-30 10:00:00 EST' cannot" in term.page()
    assert "2 days late. Earned 6, less a penalty of 1.2 (20%), gives 4.8." in term.page("two")
    assert "Due 2027-03-29 12:00 CEST with your extension" in term.page("extended")
    assert [row[5] for row in term.upload("canvas.csv") if row[0] == "two"] == ["4.8"]
    with gradebook_of(term.out) as book:
        two, extended = (book.find_submission(BUFFERS.name, name) for name in ("two", "extended"))
        assert two.duedate == datetime(2027, 3, 27, 22, 59)
        assert (two.score, two.late_submission_penalty, two.total_seconds_late) == (6, 1.2, 86401)
        assert extended.extension == timedelta(hours=35, minutes=1)
        assert extended.total_seconds_late == 1


@pytest.mark.slow
def test_new_rules_run_no_code_keep_manual_marks_and_list_what_they_lower(term, rules):
    term.grade(submitted(late="2027-03-28 12:00:00 UTC"))
    mark_by_hand(term.out, "late", BUFFERS, BUFFERS.exercises[3], 2, "Half right.")
    assert term.run("report").totals() == {"late": 8}
    rules(DUE + "weight = 2")
    assert term.run("report").totals() == {"late": 14.4}  # (6 + 2) * 0.9 * 2
    assert term.totals("max_score") == {"late": 20}
    assert "Lowered for late: 02_lost_buffers from 8 of 10 to 14.4 of 20" in term.said
    assert "adds 14.4 of 20 points" in " ".join(term.page("late").split())
    assert "Ran 0 notebooks" in term.run("grade", term.home / "in").said

    Path("course.toml").unlink()
    assert term.run("report").totals() == {"late": 8}
    assert "Half right." in term.page("late")
    with gradebook_of(term.out) as book:
        submission = book.find_submission(BUFFERS.name, "late")
        assert (submission.duedate, submission.late_submission_penalty) == (None, 0)


@pytest.mark.slow
def test_a_late_resubmission_that_costs_points_is_listed(term, rules):
    rules(DUE)
    term.grade(submitted(again="2027-03-27 12:00:00 UTC"))
    assert term.grade(submitted(again="2027-03-28 12:00:00 UTC")).totals() == {"again": 6}
    edited = solving(3, BUFFERS).before(BUFFERS.exercises[0], "x = 1")
    term.grade(submitted(edited, again="2027-03-28 12:00:00 UTC"))
    assert "02_lost_buffers from 6 to 5.4, by 02/x.ipynb and a late penalty" in term.said


def test_a_named_file_is_remembered_even_once_it_is_gone(term, tmp_path):
    (file := tmp_path / "spring.toml").write_text(DUE)
    term.grade(submitted(late="2027-03-28 12:00:00 UTC"), "--course", file)
    assert term.run("report").totals() == {"late": 5.4}
    file.unlink()
    assert term.run("report").totals() == {"late": 5.4} and "a copy is used" in term.said


def test_listed_lessons_weights_and_optional_exercises(term, rules):
    rules('[lessons.lost-buffers]\nweight = 0.5\noptional = ["in-place", "whole-batch"]')
    term.grade({"both/a.ipynb": SIX, "both/b.ipynb": solving(1, BASICS)})
    assert (term.totals(), term.totals("max_score")) == ({"both": 2}, {"both": 2})  # (1 + 3) / 2
    assert f"{BASICS.name} has been handed in, but the course file leaves it out" in term.said
    assert term.page("both").count("is optional, and does not count") == 2
    with gradebook_of(term.out) as book:
        submission = book.find_submission(BUFFERS.name, "both")
        assert (submission.score, submission.max_score) == (4, 4)
    assert "not among the lessons" in term.run("grade", "in", "--lesson", "00", status=2).said


@pytest.mark.slow
def test_partial_credit_is_by_the_item_and_by_the_fault(term, rules):
    triage, repair = CAPSTONE.exercises[:2]
    reference = Book(triage, repair, lesson=CAPSTONE)
    some = Book(lesson=CAPSTONE).answer(triage, triage.starter.replace("...", "True"))
    some.answer(repair, reference.cell(repair)["source"].replace(" + self.penalty()", ""))
    touched = Book(lesson=CAPSTONE).answer(repair, repair.starter.replace(".mean()", ".mean() * 1"))
    term.grade({"some.ipynb": some, "touched.ipynb": touched, "blank.ipynb": Book(lesson=CAPSTONE)})
    assert term.totals() == {"blank": 0, "some": 0, "touched": 0}
    rules("partial_credit = true")
    assert term.run("report").totals() == {"blank": 0, "some": 8, "touched": 0}  # 3 * 4/6 + 8 * 3/4
    with gradebook_of(term.out) as book:
        assert book.find_submission(CAPSTONE.name, "some").score == 8


@pytest.mark.slow
def test_unchanged_work_keeps_its_time_when_a_later_batch_has_none(term, rules, caplog):
    rules(DUE)
    term.grade(submitted(late="2027-03-28 10:00:00 UTC"))
    term.grade(submitted(late="") | {"submitted/late/02/timestamp.txt": b""})
    assert term.totals() == {"late": 5.4} and "decoded" not in caplog.text


def test_canvas_work_is_never_penalised_even_with_a_timestamp_of_its_own(term, rules):
    rules(DUE)
    term.grade(
        {"adaa_LATE_11_900_x.ipynb": SIX, "adaa_LATE_11_901_timestamp.txt": "2028-01-01 1:00"}
    )
    assert term.totals() == {"adaa_11": 6} and "applies its own late policy" in term.said


def test_moodles_worksheet_gives_the_time_in_any_language(term, rules):
    rules(DUE + 'extensions = { "b@x.org" = 2027-03-30T00:00:00 }')
    header = "ID,Name,E-Mail,Status,Bewertung,Bestwertung,Geändert (Abgabe),Geändert (Bewertung)"
    late = "Montag, 29. März 2027, 01:00"
    rows = [
        [f"Teilnehmer/in{n}", x, f"{x}@x.org", "", "", "100,00", late, "-"]
        for n, x in enumerate("ab", 1)
    ]
    files = {f"{x}_{n}_assignsubmission_file/x.ipynb": SIX for n, x in enumerate("ab", 1)}
    term.grade(files, roster=[header.split(","), *rows])
    assert term.totals() == {"a": 4.8, "b": 6}
    assert [row[4] for row in term.upload(f"moodle-{BUFFERS.name}.csv")[1:]] == ["48", "60"]


@pytest.mark.parametrize(
    ("written", "hour"),
    [
        ("Monday, 1 February 2027, 11:59 PM", 22),
        ("Monday, February 1, 2027, 11:59 PM", 22),
        ("lundi 1 février 2027, 23:59", 22),
        ("lunes, 1 de febrero de 2027, 23:59", 22),
        ("2027-02-01T23:59:00.5-08:00", 7),
        ("01/02/2027 23:59", None),
        ("2027-02-01", None),
        ("soon", None),
    ],
)
@pytest.mark.slow
def test_a_time_is_read_only_if_it_is_certain(written, hour):
    found = read_time(written, ZoneInfo("Europe/Berlin"))
    assert (found and found.astimezone(UTC).hour) == hour


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("late_penalty = 0.1", "late_penalty is not a key"),
        ("[lessons.02]\nwieght = 2", "lessons.02.wieght is not a key"),
        ("late_penalty_per_day = 10", "late_penalty_per_day must be less than or equal to 1"),
        ('timezone = "Europe/Berlni"', 'not the text "Europe/Berlni"'),
        ("[lessons.02]\npartial_credit = true", "move it above"),
        ("[lessons.02]\ndue = 2027-02-01T23:59", "needs seconds"),
        ("[lessons.42]", "there is no lesson '42'"),
        ("[lessons.2]\n[lessons.lost-buffers]", "are both 02_lost_buffers"),
        ('[lessons.02]\noptional = ["hole-batch"]', "'hole-batch'"),
        ("[lessons.02]\ndue = 2027-02-30T23:59:00", "due = 2027-02-30T23:59:00"),
        ("[lessons.02]\ndue = 2027-02-01", "lessons.02.due must be a date with a time"),
        ('[lessons.02]\ndue = "Friday"', 'not the text "Friday"'),
        ('late_penalty_per_day = "0.1"', 'number, not the text "0.1"'),
        (DUE.replace("27T23:59", "28T02:30"), "lessons.02.due is in the hour"),
        (DUE + "extensions = { ada = 2027-03-01T00:00:00 }", "extensions.ada needs a due date"),
        ('extra_lessons = ["nowhere"]', "no folder of lessons"),
    ],
)
@pytest.mark.slow
def test_a_bad_file_is_refused_with_its_cause(term, rules, text, named):
    rules(text)
    assert named in term.grade({"ada.ipynb": SIX}, status=2).said
    assert not (term.out / "totals.csv").exists()


def test_an_unknown_student_is_named_and_with_a_roster_refused(term, rules):
    rules(DUE + "extensions = { adda = 2027-04-01T00:00:00 }")
    assert "extension for 'adda'" in term.grade({"ada.ipynb": SIX}).said
    assert "'adda'" in term.grade({"ada.ipynb": SIX}, roster=[["username"], ["ada"]], status=2).said


def test_the_example_is_valid():
    policy = read_policy(Path(__file__).parents[2] / "course.example.toml")
    assert with_policy(COURSE, policy)[BUFFERS.name].worth == 12


def test_a_release_holds_the_listed_lessons_and_their_due_dates(rules, tmp_path):
    rules(DUE)
    assert cli.main(["release"]) == 0
    with zipfile.ZipFile("dist/student-bundle.zip") as bundle:
        bundle.extractall("bundle")
    notebooks = {p.stem: p.read_text() for p in Path("bundle/dp-lessons/notebooks").iterdir()}
    assert sorted(notebooks) == [BUFFERS.name, "start_here"]
    assert "Due 2027-03-27 23:59 CET" in notebooks["start_here"]
    assert "03_keyerror" not in notebooks[BUFFERS.name]
    with Gradebook(f"sqlite:///{tmp_path}/build/nbgrader/gradebook.db", "dp-lessons") as book:
        assert [each.duedate for each in book.assignments] == [datetime(2027, 3, 27, 22, 59)]


@pytest.mark.skipif(sys.platform != "linux", reason="Gradescope runs Linux")
@pytest.mark.slow
def test_gradescope_reads_its_metadata(rules, tmp_path):
    rules(DUE + "weight = 2\nextensions = { s1 = 2027-03-29T12:00:00, s2 = 2027-05-01T00:00:00 }")
    assert cli.main(["gradescope"]) == 0
    with zipfile.ZipFile("dist/gradescope.zip") as archive:
        archive.extractall("source")
    about = {"created_at": "2027-03-29T03:00:01.5-07:00", "users": [{"sid": "s1", "name": "A"}]}
    write(tmp_path, {"submission/x.ipynb": SIX, "submission_metadata.json": json.dumps(about)})
    where = {"AUTOGRADER_ROOT": str(tmp_path), "AUTOGRADER_PYTHON": sys.executable}
    subprocess.run(["bash", "source/run_autograder"], env=os.environ | where, check=True)
    tests = json.loads(Path("results/results.json").read_text())["tests"]
    assert [test["score"] for test in tests] == [2, 4, 6, 0, -1.2]


def on_gradescope(root, book, about=None, **options):
    write(root, {"submission/x.ipynb": book, "submission_metadata.json": json.dumps(about or {})})
    write(root, {"source/course.toml": DUE})
    run_autograder(root, [BUFFERS.name], **options)
    return json.loads((root / "results/results.json").read_text())


@pytest.mark.parametrize(("own", "total"), [("2027-04-02T00:00:00-07:00", 6), (None, 3.6)])
def test_an_extension_granted_in_gradescope_counts(term, own, total):
    usual = {"due_date": "2027-04-01T00:00:00-07:00"}
    users = [{"name": "A", "assignment": {"due_date": own} if own else usual}]
    about = {"created_at": "2027-03-31T12:00:00Z", "assignment": usual, "users": users}
    tests = on_gradescope(term.home, SIX, about)["tests"]
    assert sum(test["score"] for test in tests) == pytest.approx(total)


@pytest.mark.slow
def test_gradescope_gets_its_results_before_its_time_is_up(term, monkeypatch):
    monkeypatch.setattr(gradescope, "_CELL_SHARE", 10)  # so that only the deadline can end it
    book = solving(1, BUFFERS).answer(BUFFERS.exercises[1], "while True: pass")
    results = on_gradescope(term.home, book, minutes=0.2)
    assert [test["score"] for test in results["tests"]] == [1, 0, 0, 0]
    assert "the time for grading ended" in results["output"]


def test_gradescope_gives_a_held_notebook_nothing_and_says_why(term):
    book = solving(1, BUFFERS).before(BUFFERS.exercises[0], "import autograder")
    results = on_gradescope(term.home, book)
    assert not any(test["score"] for test in results["tests"])
    assert "import autograder. The checks gave 1." in results["output"]
