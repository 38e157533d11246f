"""Layouts, archives and their limits. Nothing here runs student code."""

import contextlib
import io
import os
import tarfile
import zipfile

import pytest

from autograder.errors import GradingError
from autograder.intake import files
from autograder.intake.entries import by_top_level, listed
from autograder.intake.layout import find_students
from autograder.intake.recognise import examine
from autograder.store.facts import Person
from tests.grading.handins import (
    COURSE,
    FILE,
    LESSON,
    OTHER,
    Book,
    as_bytes,
    solving,
    write,
    zipped,
)

BOOK = solving(1)


def survey(path, people=(), layout=None):
    """Each student's hand-in and what is in it."""
    with contextlib.ExitStack() as cleanup:
        entries = by_top_level(listed(path, path / "out", cleanup))
        handins = find_students(path, entries, COURSE, cleanup, people, layout).handins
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
    "named by id": (["20261234_ada.ipynb", "20261256_bob.ipynb"], ["20261234_ada", "20261256_bob"]),
    "named by lesson": ([f"{LESSON.name}_{s}.ipynb" for s in ("ada", "bob")], ["ada", "bob"]),
    "named by date": (
        ["ada_2026_12_x.ipynb", "bob_2026_12_x.ipynb"],
        ["ada_2026_12_x", "bob_2026_12_x"],
    ),
    "a folder and a file": (["ada/x.ipynb", "ada.ipynb", "bob.ipynb"], ["ada", "bob"]),
    "canvas unzipped": (["hw2/ada_11_901_x.ipynb", "hw2/bob_12_902_x.ipynb"], ["ada_11", "bob_12"]),
    "canvas with numbers in names": (
        ["de_la_o_11_9001_x.ipynb", "team_2_12_9002_x.ipynb", "cy_13_9003_2_x.ipynb"],
        ["cy_13", "de_la_o_11", "team_2_12"],
    ),
    "canvas and a file sent by mail": (
        ["ada_11_901_x.ipynb", "bob_12_902_x.ipynb", "cy.ipynb"],
        ["ada_11", "bob_12", "cy"],
    ),
    "canvas anonymous": (
        [f"anon_x7Qa2_901_{FILE}", f"LATE_anon_55_902_{FILE}"],
        ["anon_55", "anon_x7Qa2"],
    ),
    "moodle with underscores": ([f"a_1_b_7_assignsubmission_file/{FILE}"], ["a_1_b"]),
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


UNSURE = {
    "a browser's copies": (["x.ipynb", "x (1).ipynb"], "files", ["x", "x (1)"]),
    "copies of the lesson": (
        [FILE, f"{LESSON.name} (1).ipynb"],
        "files",
        [LESSON.name, f"{LESSON.name} (1)"],
    ),
    "one student's copies": (["ada.ipynb", "ada (1).ipynb"], "folders", ["ada"]),
    "like one Canvas user": (
        ["hw_1_2026_a.ipynb", "hw_1_2027_b.ipynb"],
        "files",
        ["hw_1_2026_a", "hw_1_2027_b"],
    ),
    "two Canvas ids": (["a_2_11_901_x.ipynb"], "canvas", ["a_2"]),
    "a small class in a folder": (["week/a/x.ipynb", "week/b/x.ipynb"], "wrapped", ["a", "b"]),
    "a student's drafts": (["ada/v1/x.ipynb", "ada/v2/x.ipynb"], "folders", ["ada"]),
    "a folder for each week": (
        [f"w{n}/{s}.ipynb" for n in "12" for s in "ab"],
        "wrapped",
        ["a", "b"],
    ),
}


@pytest.mark.parametrize("case", UNSURE)
def test_where_unsure_it_refuses_and_names_the_option_that_works(tmp_path, case):
    names, layout, students = UNSURE[case]
    write(tmp_path, dict.fromkeys(names, BOOK))
    with pytest.raises(GradingError, match=f"--layout {layout}"):
        survey(tmp_path)
    assert list(survey(tmp_path, layout=layout)) == students


def test_the_roster_settles_what_names_leave_open(tmp_path):
    people = [Person(login="ada", canvas_id="11")]
    assert list(survey(write(tmp_path / "a", {"a_2_11_901_x.ipynb": BOOK}), people)) == ["a_2_11"]
    drafts = write(tmp_path / "b", {"ada/v1/x.ipynb": BOOK, "ada/v2/x.ipynb": BOOK})
    assert list(survey(drafts, people)) == ["ada"]


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(
    "inside",
    ["bob_12_902_x.ipynb", "Bob_7_assignsubmission_file/x.ipynb", "IMG_20261001_101500_a.jpg"],
)
def test_what_is_inside_an_archive_never_changes_whose_it_is(tmp_path, inside, alone):
    zipped(tmp_path / "ada.zip", {inside: BOOK, "x.ipynb": BOOK})
    write(tmp_path, {} if alone else {"bob.ipynb": BOOK})
    assert list(survey(tmp_path)) == ["ada", "bob"][: 2 - alone]


@pytest.mark.parametrize("packing", ["xz", "gz", "bz2"])
def test_a_damaged_tar_file_is_only_its_students_problem(tmp_path, packing):
    data = as_bytes(BOOK)
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=f"w:{packing}") as archive:
        for name in "abc":
            (entry := tarfile.TarInfo(f"{name}.ipynb")).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    packed = stream.getvalue()
    spoilt = packed[:-200] + bytes(40) + packed[-160:]
    assert "damaged" in problem(write(tmp_path, {f"ada/w.tar.{packing}": spoilt}))


def test_skipped_folders_do_not_count_towards_the_limits(tmp_path):
    clutter = {f"w/.venv/lib/{n}.py": "" for n in range(files.STUDENT_ARCHIVE.entries + 1)}
    with zipfile.ZipFile(
        zipped(tmp_path / "ada.zip", clutter | {"w/x.ipynb": BOOK}), "a"
    ) as archive:
        archive.writestr("w/venv/torch.so", bytes(files.MAX_FILE))
        archive.getinfo("w/venv/torch.so").file_size = files.STUDENT_ARCHIVE.size
    assert list(survey(tmp_path)["ada"][1].copies) == [LESSON.name]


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
