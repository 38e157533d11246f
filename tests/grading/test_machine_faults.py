"""What the machine does is never the student's mark, and limits fit honest work."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from autograder.sandbox import memory
from autograder.sandbox.jobs import MEGABYTE, Limits
from tests.grading.handins import COURSE, FIRST, LESSON, Book, grades, right, write

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses signals and process names"),
    pytest.mark.xdist_group("grading-faults"),
]

RANKS = COURSE["11_write_ddp"]
BROADCAST = next(item for item in RANKS.exercises if item.id == "write-ddp/broadcast")
VICTIM = f"victim{os.getpid()}"
SHOW_ITSELF = (
    f"__import__('ctypes').CDLL(None).prctl(15, b'{VICTIM}'); __import__('time').sleep(0.3)"
)


def without_demonstrations(book):
    book.cells[:] = [cell for cell in book.cells if cell not in book.of_role("demo")]
    return book


def on_each_rank(statement):
    source = right(BROADCAST).replace("    for tensor", f"    {statement}\n    for tensor", 1)
    return without_demonstrations(Book(lesson=RANKS).answer(BROADCAST, source))


def grade_while_signalling(grade, tmp_path, book, number, most, **options):
    """Signals up to `most` of the processes that the notebook names, as they appear."""
    source, signalled = write(tmp_path / "in", {"ada/w.ipynb": book}), set()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(grade, source, tmp_path / "out", **options)
        while not run.done() and len(signalled) < most:
            for process in psutil.Process().children(recursive=True):
                try:
                    if process.name() == VICTIM and len(signalled) < most:
                        process.send_signal(number)
                        signalled.add(process.pid)
                except psutil.Error:
                    continue
        assert signalled
        return run.result()


@pytest.mark.slow
def test_a_rank_that_is_killed_once_costs_nothing(grade, tmp_path):
    grade_while_signalling(grade, tmp_path, on_each_rank(SHOW_ITSELF), signal.SIGKILL, most=1)
    assert grades(tmp_path / "out")["ada", BROADCAST.id]["status"] == "passed"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_rank_that_is_always_killed_or_starved_gives_no_mark_and_is_tried_again(
    grade, tmp_path, number
):
    book, limits = on_each_rank(SHOW_ITSELF), Limits(seconds=2 if number == signal.SIGSTOP else 60)
    results = grade_while_signalling(grade, tmp_path, book, number, 999, limits=limits).results
    assert grades(tmp_path / "out")["ada", BROADCAST.id]["score"] == ""
    assert ["The machine may be the cause" in item.reason for item in results.todo] == [True]
    assert not list(tmp_path.glob("out/upload/*.csv"))
    assert grade(tmp_path / "in", tmp_path / "out", limits=limits).notebooks_run == 1


@pytest.mark.slow
def test_eight_loader_workers_on_each_of_four_ranks_fit_the_limits(grade, tmp_path):
    loader = "list(torch.utils.data.DataLoader(torch.ones(8, 2), num_workers=8))"
    grade(write(tmp_path / "in", {"ada/w.ipynb": on_each_rank(loader)}), tmp_path / "out")
    assert grades(tmp_path / "out")["ada", BROADCAST.id]["status"] == "passed"


def test_a_missing_package_is_no_zero_until_a_person_accepts_it(term):
    book = without_demonstrations(Book().answer(FIRST, f"from absent import {FIRST.answer}"))
    for _ in range(2):
        term.grade({"ada/w.ipynb": book})
        assert "Ran 1 notebooks" in term.said and term.totals("pending") == {"ada": FIRST.points}
    assert term.run("settle", "--all").totals("pending") == {"ada": FIRST.points}
    code = term.page().partition("dp-grade settle ")[2][:5]
    assert term.run("settle", code).totals("pending") == {"ada": 0}
    assert term.upload("canvas.csv")[2][5] == "0"


@pytest.mark.slow
def test_a_passed_limit_is_reported_as_one_and_to_the_instructor(grade, tmp_path):
    source = f"hoard = torch.ones(2**28)\n__import__('time').sleep(5)\n{right(FIRST)}"
    files = {"ada/w.ipynb": without_demonstrations(Book().answer(FIRST, source))}
    files["bob/w.ipynb"] = Book().answer(FIRST, f"torch.empty(2**30)\n{right(FIRST)}")
    limits = Limits(megabytes=400)
    (item,) = grade(write(tmp_path / "in", files), tmp_path / "out", limits=limits).results.todo
    assert item.student == "ada" and "passed the limit of 400 MB of memory" in item.reason
    rows = grades(tmp_path / "out")
    assert [rows[name, FIRST.id]["status"] for name in ("ada", "bob")] == ["over_limit", "passed"]


@pytest.mark.slow
def test_an_answer_that_needs_a_demonstration_in_any_way_passes(grade, tmp_path):
    book = Book().answer(FIRST, f"{right(FIRST)}\nif len(In) < 7:\n    {FIRST.answer} = None")
    grade(write(tmp_path / "in", {"ada/w.ipynb": book}), tmp_path / "out")
    assert (
        LESSON.sources("demo") and grades(tmp_path / "out")["ada", FIRST.id]["status"] == "passed"
    )


def test_the_number_of_jobs_respects_free_memory(term, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 5000 * MEGABYTE)
    assert "Running 2 notebooks at a time" in term.grade({"ada.ipynb": Book()}, "--jobs", 8).said


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 500, "a/b/memory.max": "max"}),
        ("4:memory:/x", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 500}),
    ],
)
def test_free_memory_is_that_of_the_container(tmp_path, monkeypatch, groups, files):
    files |= {"a/memory.stat": "anon 300\ninactive_file 200", "own": groups}
    files["memory/memory.stat"] = "inactive_file 7\ntotal_inactive_file 200"
    write(tmp_path, {name: str(text) for name, text in files.items()})
    monkeypatch.setattr(memory, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory.available() == 600
