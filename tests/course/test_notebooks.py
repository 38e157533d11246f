"""Every notebook in a real kernel, blank and solved, and the site that is made from them."""

import functools
import re
import sys

import pytest

from autograder.course import learner_notebook, master_notebook, source_folder
from autograder.course.notebooks import IMPORT_GUARD, start_page
from autograder.course.site import execute, write_site
from dp_lessons.lessons import all_lessons

LESSONS = all_lessons()
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
with_blanks = pytest.mark.xdist_group("blank notebooks")


@functools.cache
def blank(lesson):
    return execute(learner_notebook(lesson))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text_of(notebook):
    return "\n".join(
        o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs(notebook)
    )


def assert_clean_run(lesson, notebook, status):
    records = [o.get("metadata", {}).get("dp_lessons") for o in outputs(notebook)]
    statuses = {record["exercise"]: record["status"] for record in records if record}
    assert statuses == {item.id: status for item in lesson.exercises if item.kind != "written"}
    assert "expected to fail, but" not in text_of(notebook)
    assert [o.text for o in outputs(notebook) if o.get("name") == "stderr"] == []


@with_blanks
@each_lesson
def test_run_all_on_an_untouched_notebook_reaches_the_end(lesson):
    assert_clean_run(lesson, blank(lesson), "not_attempted")


@each_lesson
def test_the_solved_notebook_passes(lesson):
    assert_clean_run(lesson, execute(master_notebook(lesson)), "passed")


@with_blanks
def test_the_index_quotes_messages_that_its_lessons_really_show():
    index = (source_folder() / "symptoms.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [^|]*?`(.+?)`.*/(\w+)\.ipynb\) \|$", index.split("## It runs")[0], re.M)
    shown = {lesson.name: text_of(blank(lesson)) for lesson in LESSONS}
    assert len(rows) >= 15
    assert [message for message, name in rows if message not in shown[name]] == []


@with_blanks
def test_the_site_has_figures_and_working_links_and_no_answers(tmp_path):
    write_site(tmp_path, {lesson.name: blank(lesson) for lesson in LESSONS})
    pages = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()}
    assert len(pages) == len(LESSONS) + 2
    for page in pages.values():
        assert set(re.findall(r'<a href="([^"#]+)"', page)) <= set(pages)
        assert not re.search(r"<script[^>]* src=", page)
    lost_buffers = re.sub(r"<[^>]+>", "", pages["02_lost_buffers.html"])
    assert "class RunningNorm" in lost_buffers
    assert "self.r_max.add_" not in lost_buffers
    assert pages["02_lost_buffers.html"].count("data:image/png") >= 3


def test_without_the_package_the_first_cell_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_lessons", None)
    for notebook in [start_page(), *map(learner_notebook, LESSONS)]:
        first = next(cell for cell in notebook.cells if cell.cell_type == "code")
        assert first.source == IMPORT_GUARD
    with pytest.raises(SystemExit, match="%pip install"):
        exec(IMPORT_GUARD)
