"""What happens in a real term: marks go down only for a reason, and slips can be undone."""

import errno
import re
import sqlite3
from pathlib import Path

import pytest

from tests.grading.handins import (
    FIRST,
    LESSON,
    OTHER,
    Book,
    gradebook_of,
    mark_by_hand,
    right,
    solving,
    worth,
)

pytestmark = [pytest.mark.xdist_group("grading-term"), pytest.mark.slow]

CLASS = ("ada", "bob", "cy", "dee")
GOOD, WORSE, NEXT = solving(2), solving(1), solving(1, OTHER)
FULL = dict.fromkeys(CLASS, worth(2))


def everybody(book, names=CLASS):
    return {f"{name}/work.ipynb": book for name in names}


@pytest.fixture
def week(term):
    assert term.grade(everybody(GOOD)).totals() == FULL
    assert "Layout: folders" in term.said and "4 students" in term.said
    return term


HARMLESS = {
    "a late PDF": {"ada/week.pdf": "%PDF"},
    "a damaged copy": {f"ada/{LESSON.name}.ipynb": GOOD.text()[:900]},
    "a blank copy": {"ada/work.ipynb": Book()},
    "a blank copy with a comment": {"ada/w.ipynb": Book().answer(FIRST, f"{FIRST.starter}  # hm")},
    "a blank copy with a scratch cell": {"ada/w.ipynb": Book().before(FIRST, "print(1 / 0)")},
    "half the class again": everybody(GOOD, CLASS[:2]),
    "a stray notebook": {"ada/work.ipynb": NEXT},
    "an unreadable stray": {f"ada/{OTHER.name}.ipynb": "{"},
    "a whole folder": {"ada/a.ipynb": GOOD, "ada/b.ipynb": Book(lesson=OTHER)},
}


@pytest.mark.parametrize("slip", HARMLESS)
def test_a_slip_changes_no_mark_and_sets_no_lesson(week, slip):
    assert week.grade(HARMLESS[slip]).totals() == FULL
    assert set(week.totals("max_score").values()) == {LESSON.points}
    assert "Lowered" not in week.said
    if slip not in ("half the class again", "a whole folder"):
        assert "ada: " in week.said and "ada" in week.page().split("<h2>Scores")[0]


def test_a_resubmission_counts_and_what_it_lowers_is_listed(week):
    assert week.grade({"ada/new.ipynb": WORSE}).totals() == FULL | {"ada": worth(1)}
    drop = f"{LESSON.exercises[1].id} from {LESSON.exercises[1].points} to 0), by new.ipynb"
    drop = f"{LESSON.name} from {worth(2)} to {worth(1)} ({drop}"
    assert f"Lowered for ada: {drop}" in week.said and drop in week.page()
    assert "Lowered" not in week.grade({"ada/new.ipynb": WORSE}).said


def test_replace_withdraws_only_what_the_batch_speaks_for(week):
    week.grade({"eve/work.ipynb": GOOD}, folder="late")
    week.grade({"ada/w.ipynb": GOOD, "bob/w.ipynb": Book(), "cy/w.ipynb": "{"}, "--replace")
    assert week.totals() == {"ada": worth(2), "bob": 0, "cy": 0, "dee": 0, "eve": worth(2)}
    assert re.findall(r"Lowered for (\w+)", week.said) == ["bob", "cy", "dee"]


@pytest.mark.parametrize("flags", [(), ("--replace",)])
def test_last_weeks_lesson_is_refused_with_what_the_batch_holds(week, flags):
    week.grade(everybody(NEXT), "--lesson", LESSON.name, *flags, status=2)
    assert f"nobody handed in {LESSON.name}" in week.said and f"{OTHER.name} from 4" in week.said
    assert week.run("report").totals() == FULL


def test_a_mistyped_lesson_is_refused_although_one_student_has_it(term):
    term.grade(everybody(GOOD) | {"dee/work.ipynb": NEXT}, "--lesson", OTHER.name, status=2)
    assert "only 1 of 4" in term.said


def test_a_lesson_that_counts_is_refused_too_if_most_handed_in_another(week):
    week.grade(everybody(NEXT) | {"dee/work.ipynb": GOOD}, "--lesson", LESSON.name, status=2)
    assert "only 1 of 4" in week.said


def test_the_wrong_lesson_is_listed_and_told(week):
    week.grade(everybody(NEXT) | {"dee/work.ipynb": GOOD, "cy/last.ipynb": GOOD})
    told = f"Wrong lesson: work.ipynb is {LESSON.name}, and this hand-in was for {OTHER.name}"
    assert told in week.said and told in week.page() and told in week.page("dee")
    assert "Wrong lesson" not in week.page("ada")
    assert week.totals()["dee"] == worth(2)


def test_early_work_counts_once_its_lesson_does(week):
    assert "does not count" in week.grade({"ada/work.ipynb": NEXT}).said
    week.grade(everybody(NEXT, CLASS[1:]))
    assert set(week.totals().values()) == {worth(2) + worth(1, OTHER)}


@pytest.mark.parametrize(
    ("what", "left"),
    [
        (("--lesson", LESSON.name[:2]), dict.fromkeys(CLASS, 0)),
        (("--student", "ada"), dict.fromkeys(CLASS[1:], worth(2))),
        (("--student", "ADA", "--lesson", LESSON.slug), FULL | {"ada": 0}),
    ],
)
def test_forgetting_can_be_undone_with_the_manual_marks(week, what, left):
    mark_by_hand(week.out, "ada", LESSON, FIRST, 0.5, "Nearly")
    before = week.run("report").totals(), (week.out / "grades.csv").read_text()
    assert week.run("forget", *what).totals() == left
    assert week.run("report").totals() == left
    assert (week.out / "feedback" / "ada.html").exists() == ("ada" in left)
    assert (
        week.run("forget", *what, "--undo").totals(),
        (week.out / "grades.csv").read_text(),
    ) == before
    assert (week.out / "autograded" / "ada" / LESSON.name).is_dir()
    with gradebook_of(week.out) as book:
        assert book.find_submission(LESSON.name, "bob").score == worth(2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["forget"], "say what to forget"),
        (["forget", "--student", "adda"], "Did you mean ada"),
        (["forget", "--lesson", OTHER.name], "there is no work on"),
        (["forget", "--lesson", LESSON.name, "--undo"], "no forgotten work"),
        (["settle"], "say what to settle"),
        (["settle", "12345"], "there is no item 12345"),
    ],
)
def test_refusals_of_the_upkeep_commands(week, words, cause):
    assert cause in week.run(*words, status=2).said


def test_an_item_stays_until_it_is_settled(term):
    files = everybody(GOOD) | {"ada/other.ipynb": WORSE, "bob/other.ipynb": solving(3)}
    assert "Needing a person: 2" in term.grade(files).said
    code = re.search(r"<code>(\w{5})</code>", term.page())[1]
    assert "Needing a person: 1" in term.run("settle", code).said
    assert "Needing a person: 1" in term.grade(files).said
    next_week = {f"{name}/next.ipynb": NEXT for name in CLASS}
    assert "Needing a person: 1" in term.grade(next_week).said
    assert "Needing a person: 2" in term.grade({"cy/late.pdf": "%PDF"}).said
    assert "Needing a person: 2" in term.grade(next_week).said
    assert "Needing a person: 0" in term.run("settle", "--all").said


def test_a_change_of_indentation_is_a_changed_answer(term):
    source = f"{right(FIRST)}\nif False:\n    pass\n"
    term.grade({"ada/w.ipynb": Book().answer(FIRST, source + "    x = 1")})
    mark_by_hand(term.out, "ada", LESSON, FIRST, 0.5)
    term.grade({"ada/w.ipynb": Book().answer(FIRST, source + "\n    x = 1  ")})
    assert "has changed" not in term.page()
    assert (
        "has changed" in term.grade({"ada/w.ipynb": Book().answer(FIRST, source + "x = 1")}).page()
    )


def drop_the_grades(path):
    with sqlite3.connect(path) as book:
        book.execute("DELETE FROM grade WHERE manual_score IS NOT NULL")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(b""), "has been emptied"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: path.write_text("not a database" * 99), "is damaged"),
        (drop_the_grades, "has lost manual marks"),
    ],
)
def test_manual_marks_survive_harm_to_the_gradebook(week, harm, cause):
    mark_by_hand(week.out, "ada", LESSON, FIRST, 0.5)
    marked = week.run("report").totals()
    harm(week.out / "gradebook.db")
    assert cause in week.grade(everybody(GOOD), status=2).said and "dp-grade restore" in week.said
    assert week.run("restore").totals() == marked != FULL
    assert week.grade(everybody(GOOD)).totals() == marked


def test_stray_files_among_the_records(week):
    records = week.out / ".grader"
    for name in ("students/._ada.json", ".DS_Store", "cache/.DS_Store"):
        (records / name).parent.mkdir(exist_ok=True)
        (records / name).write_bytes(b"\0\5")
    (records / "students/notes.json").write_text("[]")
    (records / "students/ada (copy).json").write_bytes((records / "students/ada.json").read_bytes())
    assert week.run("report").totals() == FULL
    assert week.said.count("is not one of the grader's records") == 2
    (records / "students/bob.json").write_text("{")
    assert "bob.json is missing or damaged" in week.run("report", status=2).said


def test_a_full_disk_loses_nothing_and_what_was_lowered_is_still_listed(week, monkeypatch):
    def write_bytes(path, data, write=Path.write_bytes):
        if data.startswith(b"student,lesson"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        assert "No space left" in week.grade({"ada/w.ipynb": WORSE}, status=2).said
    assert week.totals() == FULL
    assert "Lowered for ada" in week.grade({"ada/w.ipynb": WORSE}).said


def test_formgraders_feedback_goes_elsewhere_and_the_instructors_settings_stay(week):
    config = week.out / "nbgrader_config.py"
    config.write_text("c = get_config()\nc.Mine.setting = 1\n")
    week.run("report")
    assert "c.Mine" in config.read_text() and 'feedback_directory = ".grader/' in config.read_text()
