"""Every change of a result is shown, whichever command made it, and a fall stays until settled."""

import copy
import re
import time

import pytest

from autograder import cli, grading
from autograder.results.compute import compute_results
from tests.grading.handins import COURSE, Book, mark_by_hand, solving
from tests.grading.lms_models import Canvas, Moodle

pytestmark = pytest.mark.xdist_group("grading-term")

FIRST, SECOND = COURSE["01_unmoved_attributes"], COURSE["02_lost_buffers"]
CLASS = ["ada", "bob", "cy"]


@pytest.fixture
def rules(term, monkeypatch):
    monkeypatch.chdir(term.home)
    return (term.home / "course.toml").write_text


def week(term, lms, lesson, *counts, flags=()):
    for student, count in zip(CLASS, counts, strict=False):
        lms.submit(student, lesson, {"w.ipynb": solving(count, lesson)}, None)
    term.grade(lms.download(lesson), *flags, roster=lms.roster(lesson))
    lms.import_uploads(term.out)
    return term


def falls(term):
    return term.page().partition("Marks that went down")[2].partition("<h2>")[0]


@pytest.mark.parametrize("system", [Canvas, Moodle])
def test_a_new_maximum_reaches_the_lms_for_an_earlier_week_and_a_fall_is_listed(
    term, rules, system
):
    lms = system(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, 4, 2, 4)
    week(term, lms, SECOND, 4, 4, 4)
    assert lms.grades["bob", FIRST.name] == 13.64  # 3 of 11

    rules('[lessons.01]\noptional = ["find-strays"]\n[lessons.02]')
    lms.import_uploads(term.run("report").out)
    assert lms.grades["bob", FIRST.name] == 18.75  # 3 of 8
    assert re.search(rf"Changed for bob\w*: {FIRST.name} from 3 of 11 to 3 of 8", term.said)

    rules("")
    lms.import_uploads(term.run("report").out)
    assert lms.grades["bob", FIRST.name] == 13.64
    fall = f"from 3 of 8 to 3 of 11 (in {lms.name} from 18.75 to 13.64), by the course file"
    assert fall in term.said and fall in falls(term)


def test_a_fall_stays_until_it_is_settled_and_says_when_it_was_undone(term, rules):
    rules("[lessons.02]\nweight = 2\n[lessons.01]")
    term.grade({"ada/w.ipynb": solving(4, SECOND)})
    rules("")
    assert "Lowered for ada: 02_lost_buffers from 20 of 20 to 10 of 10" in term.run("report").said
    term.grade({"ada/w.ipynb": solving(1, FIRST)})
    assert "Needing a person: 1, with 1 mark that went down" in term.said
    assert "to 10 of 10" in falls(term) and "since undone" not in falls(term)
    rules("[lessons.02]\nweight = 2\n[lessons.01]")
    assert "since undone" in falls(term.run("report"))
    code = re.search(r"<code>(\w{5})</code>", falls(term))[1]
    assert "Needing a person: 0" in term.run("settle", code).said and not falls(term)
    rules("")
    assert "to 10 of 10" in falls(term.run("report"))


def test_each_change_names_its_own_cause(term, rules):
    term.grade({"ada/w.ipynb": solving(4, SECOND), "ada/v.ipynb": solving(1, FIRST)})
    mark_by_hand(term.out, "ada", SECOND, SECOND.exercises[3], 1)
    assert "whole-batch from 4 to 1), by a manual mark." in term.run("report").said
    rules("[lessons.02]")
    assert f"{FIRST.name} from 1 to no longer counting, by the course" in term.run("report").said
    assert "by dp-grade forget" in term.run("forget", "--student", "ada", "--lesson", "02").said


def test_the_same_code_with_another_verdict_is_called_a_regrade(term, shared_cache):
    book = solving(1, SECOND).before(SECOND.exercises[0], "only_in_this_test = 1")
    known = set(shared_cache[0].stored)
    term.grade({"ada/w.ipynb": book})
    for key in set(shared_cache[0].stored) - known:  # as when a later release has stricter checks
        shared_cache[0].stored[key] = shared_cache[0].stored[key].replace('"passed"', '"failed"')
    assert "by a regrade of the same code" in term.grade({"ada/new name.ipynb": book}).said


def test_computing_the_results_changes_no_fact(term):
    term.grade({"ada/w.ipynb": solving(2, SECOND), "bob/w.ipynb": Book(lesson=SECOND)})
    facts = grading.report(term.out).results.facts
    before = copy.deepcopy((facts.term, facts.students, facts.manual))
    first, second = compute_results(facts), compute_results(facts)
    assert (facts.term, facts.students, facts.manual) == before
    assert first.todo == second.todo != [] and first.sheets[0].points == 3


def test_a_blank_notebook_needs_a_person(term):
    term.grade({"ada/w.ipynb": solving(1, SECOND), "bob/w.ipynb": Book(lesson=SECOND)})
    assert "Needing a person: 1" in term.said and "The notebook is blank" in term.page()


def test_a_forgotten_student_stays_forgotten_and_comes_back_whole(term):
    lms = Canvas(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, 4, 4, 4)
    assert "remove it there" in term.run("forget", "--student", "ada").said
    week(term, lms, SECOND, 4, 4, 4)
    assert "ada_100" not in term.totals() and "ada_100 has been forgotten" in term.said
    assert ("ada", SECOND.name) not in lms.grades
    lms.import_uploads(term.run("forget", "--student", "ada", "--undo").out)
    assert term.totals()["ada_100"] == 18 and lms.grades["ada", SECOND.name] == 50


def test_forgotten_work_stays_out_until_other_work_comes(term):
    files = {f"{name}/w.ipynb": solving(2, SECOND) for name in CLASS}
    term.grade(files).run("forget", "--student", "ada", "--lesson", "02")
    assert term.grade(files).totals()["ada"] == 0 and "you have forgotten" in term.page()
    assert term.grade({"ada/w.ipynb": solving(3, SECOND)}).totals()["ada"] == 6

    term.run("forget", "--lesson", "02")
    assert "Lessons: none" in term.grade(files).said
    assert term.grade(files, "--lesson", "02").totals() == dict.fromkeys(CLASS, 3)


def test_a_new_lesson_never_displaces_the_terms_rules(term, monkeypatch, capsys):
    monkeypatch.chdir(term.home)
    (term.home / "fall.toml").write_text("[lessons.02]\nweight = 2\n")
    term.grade({"ada/w.ipynb": solving(4, SECOND)}, "--course", "fall.toml")
    assert cli.main(["new-lesson", "counting"]) == 0
    assert term.run("report").totals() == {"ada": 20} and "not this term's" in term.said

    (term.home / "course.toml").unlink()
    term.out.rename(term.home / "grades")
    assert cli.main(["new-lesson", "summing"]) == 0
    assert "fall.toml needs this" in capsys.readouterr().out
    assert not (term.home / "course.toml").exists()


@pytest.mark.parametrize("system", [Canvas, Moodle])
def test_a_grade_edited_in_the_lms_stands_until_ours_changes(term, system):
    lms = system(CLASS, [SECOND])
    week(term, lms, SECOND, 2, 2)
    lms.grades["ada", SECOND.name] = 44
    week(term, lms, SECOND)
    assert lms.grades["ada", SECOND.name] == 44 and "has been changed to 44.00" in term.said
    week(term, lms, SECOND, 3)
    assert lms.grades["ada", SECOND.name] == 30
    assert f"in {lms.name} from 44.00 to 30" in falls(term)


def test_a_correction_imports_into_moodle_and_leaves_later_comments_and_edits(term):
    lms = Moodle(CLASS, [SECOND])
    week(term, lms, SECOND, 2, 2)
    lms.comments["ada", SECOND.name] = "Typed in Moodle."
    lms.grades["bob", SECOND.name], lms.graded_at["bob", SECOND.name] = 44, time.time() + 3600
    mark_by_hand(term.out, "ada", SECOND, SECOND.exercises[3], 4)
    lms.import_uploads(term.run("report").out)
    assert lms.grades == {("ada", SECOND.name): 35, ("bob", SECOND.name): 44}
    assert lms.comments["ada", SECOND.name] == "Typed in Moodle."
    assert "Allow updating records" in term.said


def test_an_upload_that_was_never_imported_is_pointed_out(term):
    lms = Canvas(CLASS, [FIRST, SECOND])
    week(term, lms, FIRST, 4, 4, 4)
    lms.grades.clear()
    week(term, lms, SECOND, 4, 4, 4)
    assert "lacks the latest grade for Unmoved attributes (700) of ada_100" in term.said
