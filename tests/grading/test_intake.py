"""Layouts, archives and their limits. Nothing here runs student code."""

import contextlib
import io
import os
import zipfile

import pytest

from autograder.errors import GradingError
from autograder.intake import files
from autograder.intake.layout import find_students
from autograder.intake.recognise import examine
from tests.grading.handins import COURSE, FILE, LESSON, OTHER, Book, write, zipped

BOOK = Book()


def survey(path):
    """Each student's hand-in and what is in it."""
    with contextlib.ExitStack() as cleanup:
        handins = find_students(path, path / "out", cleanup).handins
        return {handin.handle: (handin, examine(handin.files, COURSE)) for handin in handins}


def problem(root):
    (_, contents), *_ = survey(root).values()
    assert not contents.copies
    return str(contents.problems[0])


LAYOUTS = {
    "folders": ([f"ada/{FILE}", "Smith, Jr./deep/er/x.ipynb"], ["Smith, Jr.", "ada"]),
    "one student": (["ada/week 2/x.ipynb"], ["ada"]),
    "nbgrader": ([f"{s}/{LESSON.name}/{FILE}" for s in "ab"], ["a", "b"]),
    "nbgrader course": ([f"submitted/a/{LESSON.name}/{FILE}", f"source/x/{FILE}"], ["a"]),
    "wrapped": ([f"week 2/{s}/{FILE}" for s in "abcd"], list("abcd")),
    "loose": (["ada.ipynb", f"bob_{FILE}", "roster.csv"], ["ada", "bob"]),
    "canvas": (
        [f"lovelaceada_11_901_{FILE}", "o'neilbob_LATE_12_902_my_work-1.ipynb"],
        ["lovelaceada_11", "o'neilbob_12"],
    ),
    "canvas unzipped": ([f"hw2/lovelaceada_11_901_{FILE}"], ["lovelaceada_11"]),
    "canvas anonymous": (
        [f"anon_x7Qa2_901_{FILE}", f"LATE_anon_55_902_{FILE}"],
        ["anon_55", "anon_x7Qa2"],
    ),
    "moodle": (
        [f"Zoë Ng_7_assignsubmission_file_/{FILE}", "Al B_8_assignsubmission_file/x.ipynb"],
        ["Al B", "Zoë Ng"],
    ),
    "moodle flat namesakes": (
        [f"Al B_{number}_assignsubmission_file_{FILE}" for number in (7, 8)],
        ["Al B (7)", "Al B (8)"],
    ),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout, packed):
    names, students = LAYOUTS[layout]
    content = {name: BOOK if name.endswith(".ipynb") else "id" for name in names}
    found = survey(zipped(tmp_path / "all.zip", content) if packed else write(tmp_path, content))
    assert list(found) == students
    assert all(list(contents.copies) == [LESSON.name] for _, contents in found.values())


def test_a_download_dropped_into_the_folder(tmp_path):
    zipped(tmp_path / "submissions.zip", {f"a_LATE_1_5_{FILE}": BOOK, "b_2_text.html": "hi"})
    found = survey(tmp_path)
    assert [(h.canvas_id, h.late) for h, _ in found.values()] == [("1", True), ("2", False)]


def test_a_lone_student_with_two_copies_is_not_a_class(tmp_path):
    assert list(survey(write(tmp_path, {f"ada/{age}/{FILE}": BOOK for age in ("old", "new")}))) == [
        "ada"
    ]


def test_one_students_own_folder_or_file(tmp_path):
    write(tmp_path, {f"ada/{FILE}": BOOK})
    assert list(survey(tmp_path / "ada")) == list(survey(tmp_path / "ada" / FILE)) == ["ada"]


def test_every_lesson_is_recognised_without_metadata(tmp_path):
    write(tmp_path, {f"{name}/x.ipynb": Book(lesson=x).stripped() for name, x in COURSE.items()})
    assert {k: list(v.copies) for k, (_, v) in survey(tmp_path).items()} == {n: [n] for n in COURSE}


def test_two_lessons_in_one_notebook(tmp_path):
    book = Book()
    book.cells += Book(lesson=OTHER).cells
    _, contents = survey(write(tmp_path, {"ada/all.ipynb": book}))["ada"]
    assert set(contents.copies) == {LESSON.name, OTHER.name}


@pytest.mark.parametrize("name", ["../x.ipynb", "/x.ipynb", "a/../../x", "..\\x", "C:\\x"])
def test_archive_paths_that_leave_their_folder(tmp_path, name):
    (tmp_path / "ada").mkdir()
    archive = zipped(tmp_path / "ada" / "work.zip", {name: BOOK})
    assert "leaves its folder" in problem(tmp_path)
    with pytest.raises(GradingError, match="leaves its folder"):
        survey(archive)


def test_an_oversized_file_is_not_read(tmp_path):
    write(tmp_path, {f"ada/{FILE}": BOOK})
    os.truncate(tmp_path / "ada" / FILE, files.MAX_FILE + 1)
    assert "over the limit of 64 MB" in problem(tmp_path)


def test_an_archive_that_unpacks_to_too_much(tmp_path):
    (tmp_path / "ada").mkdir()
    with zipfile.ZipFile(tmp_path / "ada" / "work.zip", "w") as archive:
        archive.writestr(FILE, "")
        archive.getinfo(FILE).file_size = files.STUDENT_ARCHIVE.size + 1
    assert "more than the limit of 256 MB" in problem(tmp_path)


def test_archives_nested_without_end(tmp_path):
    content = BOOK
    for name in (FILE, "c.zip", "b.zip", "a.zip"):
        content = zipped(io.BytesIO(), {name: content}).getvalue()
    assert "archives deep" in problem(write(tmp_path, {"ada/work.zip": content}))


def test_damaged_archives(tmp_path):
    data = zipped(io.BytesIO(), {FILE: BOOK}).getvalue()
    write(tmp_path, {"ada/work.zip": data[:100]})
    assert "is damaged" in problem(tmp_path)
    with pytest.raises(GradingError, match="is damaged"):
        survey(tmp_path / "ada" / "work.zip")
    write(tmp_path, {"ada/work.zip": data[:100] + bytes(50) + data[150:]})
    assert "could not be read" in problem(tmp_path)


def test_a_link_to_a_classmates_work(tmp_path):
    write(tmp_path, {f"bob/{FILE}": BOOK})
    (tmp_path / "ada").mkdir()
    (tmp_path / "ada" / FILE).symlink_to(tmp_path / "bob" / FILE)
    assert "is a link" in problem(tmp_path)


def test_too_much_code(tmp_path):
    book = Book()
    book.of_role("answer")[0]["source"] = "x = 1\n" * 200_000
    assert "characters of code" in problem(write(tmp_path, {f"ada/{FILE}": book}))
