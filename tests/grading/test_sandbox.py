"""What student code can and cannot do, tried on files, sockets and processes made here."""

import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import autograder
from autograder.intake.notebook import read_notebook
from autograder.marking.marker import Marker
from autograder.sandbox import host, paths
from autograder.sandbox.host import Sandbox
from autograder.sandbox.jobs import Job, Limits, Stopped
from autograder.sandbox.watchdog import kill_descendants
from tests.grading import edited_cells
from tests.grading.handins import COURSE, FIRST, LESSON, Book, as_bytes, right

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux"),
    pytest.mark.xdist_group("grading-sandbox"),
]

FIX = paths.PACKAGE / "fixes" / f"{LESSON.slug.replace('-', '_')}.py"
IMPORTS = (
    "import dp_lessons, os, socket, subprocess, sys, time, torch\nfrom torch import Tensor, nn\n"
)


def run(sandbox, source, distributed=False, **limits):
    """Run every statement of `source`, and return what became of the cell."""
    with sandbox.kernel(Job([IMPORTS], [], Limits(**limits), distributed)) as kernel:
        return kernel.run(source, 1, on_check=None, go_on=True)


def error(sandbox, source, **options):
    return run(sandbox, source, **options).error


def stop(sandbox, source, **options):
    with pytest.raises(Stopped) as stopped:
        run(sandbox, source, **options)
    return stopped.value.status, stopped.value.reason


def marks(sandbox, book, lesson=LESSON):
    nothing_stored = SimpleNamespace(get=lambda key: None, put=lambda key, value: None)
    marked = Marker(sandbox, nothing_stored, Limits()).mark(
        read_notebook(as_bytes(book)), lesson, {}
    )
    return {id: each.mark.status for id, each in marked.items()}


def cannot_test(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def booting(patch, change):
    patch.setattr(host, "_BOOT", f"{change}\n{host._BOOT}")


def without_namespaces_and(change):
    with pytest.MonkeyPatch.context() as patch, Sandbox([], warn=print) as sandbox:
        booting(patch, f"import autograder.sandbox.linux.namespaces as n; n.enter = None\n{change}")
        sandbox.course()
        patch.undo()
        yield sandbox


@pytest.fixture(scope="module")
def without_namespaces():
    """As on Ubuntu 24.04, or in a container."""
    yield from without_namespaces_and("")


@pytest.fixture
def old_kernel(isolated):
    """As in a container on Debian 12, whose Landlock has version 2."""
    yield from without_namespaces_and(
        "import autograder.sandbox.linux.landlock as l; l.version = lambda: 2"
    )


@pytest.fixture(params=["sandbox", "without_namespaces"])
def confined(request):
    sandbox = request.getfixturevalue(request.param)
    if any("no Landlock" in gap or "no seccomp" in gap for gap in sandbox.gaps):
        cannot_test("this kernel cannot confine")
    return sandbox


@pytest.fixture
def isolated(sandbox):
    if any("Unix sockets" not in gap for gap in sandbox.gaps):  # few kernels can close that one
        cannot_test("confinement is incomplete here")
    return sandbox


def test_a_right_answer_passes(confined):
    assert marks(confined, Book(FIRST))[FIRST.id] == "passed"


def test_answers_and_other_files_cannot_be_read(confined, tmp_path):
    (classmate := tmp_path / "classmate.ipynb").write_text("{}")
    package = Path(autograder.__file__).parent
    source = package.parent / "course" / "source" / f"{LESSON.name}.py"
    for path in (classmate, FIX, package / "hidden.py", source):
        assert path.exists()
        assert "PermissionError" in error(confined, f"open({str(path)!r})")
    assert "PermissionError" in error(confined, f"os.listdir({str(tmp_path)!r})")
    assert "Error" in error(confined, f"subprocess.run(['cat', {str(FIX)!r}], check=True)")


def test_only_the_scratch_folder_can_be_changed(confined, tmp_path):
    (gradebook := tmp_path / "gradebook.db").write_text("marks")
    before, name = gradebook.stat(), repr(str(gradebook))
    for attempt in (f"open({name}, 'a')", f"os.remove({name})", f"open({name} + '2', 'w')"):
        assert "PermissionError" in error(confined, attempt)
    error(confined, f"os.chmod({name}, 0)\nos.utime({name}, (0, 0))\nos.truncate({name}, 0)")
    copy = "pathlib.Path('a').touch()\nshutil.copy('a', 'b')"
    assert not error(confined, f"import pathlib, shutil\n{copy}")
    assert gradebook.stat() == before

    assert not error(confined, "torch.save(torch.ones(1), 'mine.pt')\ntorch.load('mine.pt')")
    assert "FileNotFoundError" in error(confined, "open('mine.pt')")


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_our_own_listener_is_reached_only_as_the_warning_says(confined, family, tmp_path):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path / "s"))
        listener.listen()
        attempt = f"socket.socket(socket.{family}).connect({listener.getsockname()!r})"
        for distributed in (False, True):
            gap = "Unix sockets" if family == "AF_UNIX" else "reach the network"
            is_open = gap in " ".join(confined.gaps) and (distributed or family == "AF_UNIX")
            refusal = error(confined, attempt, distributed=distributed)
            was_reached = bool(select.select([listener], [], [], 0)[0])
            assert (was_reached, "Error" in refusal) == (is_open, not is_open)


def test_ranks_reach_each_other(confined):
    source = """
def total():
    import torch.distributed as dist
    dist.init_process_group("nccl")
    value = torch.ones(1, device=f"cuda:{os.environ['LOCAL_RANK']}")
    dist.all_reduce(value)
    return value.item()
dp_lessons.use_gpus(2)
assert dp_lessons.launch(total, 2) == [2.0, 2.0]
"""
    assert not error(confined, source, distributed=True)


def test_the_ddp_lessons_are_marked_without_namespaces(without_namespaces):
    lesson = next(x for x in COURSE.values() if any(item.kind == "ddp" for item in x.exercises))
    found = marks(without_namespaces, Book(*lesson.exercises, lesson=lesson), lesson)
    assert set(found.values()) == {"passed"}


def test_no_mark_depends_on_the_confinement(confined):
    assert marks(confined, edited_cells.a_loader_with_a_worker())[FIRST.id] == "passed"
    assert "PermissionError" in error(confined, "socket.socket()")


def test_an_old_landlock_cannot_empty_a_file_and_the_warning_names_its_gaps(old_kernel, tmp_path):
    (gradebook := tmp_path / "gradebook.db").write_text("marks")
    for path, mode in itertools.product((gradebook, "mine"), ("RDONLY", "ACCMODE")):
        attempt = f"open('mine', 'w')\nos.open({str(path)!r}, os.O_{mode} | os.O_TRUNC)"
        assert "PermissionError" in error(old_kernel, attempt)
    assert gradebook.read_text() == "marks"
    assert "Unix sockets" in " ".join(old_kernel.gaps) and "/dev/shm" in " ".join(old_kernel.gaps)


def test_other_processes_cannot_be_signalled(isolated):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        refusal = error(isolated, f"os.kill({bystander.pid}, 0)")
        bystander.kill()
    assert "Error" in refusal


def test_processes_are_capped_and_none_is_left(confined):
    seconds = f"59.{time.time_ns()}"
    start = f"subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
    outcome = stop(confined, f"many = [{start} for _ in range(12)]\ntime.sleep(9)", processes=8)
    assert outcome == ("over_limit", "started more than 8 processes")
    assert not error(confined, start)
    assert not [p for p in psutil.process_iter(["cmdline"]) if seconds in (p.info["cmdline"] or [])]


def test_a_process_that_one_scan_misses_is_still_killed():
    with psutil.Popen(["sleep", "60"]) as orphan:
        scans = iter([[], [orphan]])  # as when its parent ends during the first
        kill_descendants(SimpleNamespace(children=lambda recursive: next(scans, [])))
        assert orphan.wait(timeout=10) == -signal.SIGKILL


def test_memory_is_capped_across_processes(sandbox):
    source = "os.fork(), os.fork(), b'x' * 150_000_000, time.sleep(9)"
    assert stop(sandbox, source, megabytes=300)[0] == "over_limit"


def test_scratch_space_is_capped(isolated):
    source = "for n in range(30): open(str(n), 'wb').write(bytes(10**7))"
    assert "No space left" in error(isolated, source)


def test_memory_holds_no_answer_and_no_earlier_job(isolated):
    line = max(right(FIRST).splitlines(), key=lambda text: (text not in FIRST.starter, len(text)))
    run(isolated, f"{right(FIRST)}\nsecret = 'an earlier ' 'student'  # an earlier student")
    search = """
import ctypes
def present(start, end):
    for row in open("/proc/self/maps").read().splitlines():
        span, mode, *rest = row.split()
        low, high = (int(word, 16) for word in span.split("-"))
        if mode.startswith("rw") and rest[-1] in ("0", "[heap]"):
            found = re.search(re.escape(start) + b"(?=" + re.escape(end) + b")",
                              (ctypes.c_char * (high - low)).from_address(low))
            if found:
                return True
    return False
"""
    for text, expected in (("an earlier student", False), (line.strip(), False), ("def pre", True)):
        halves = text[: len(text) // 2].encode(), text[len(text) // 2 :].encode()
        assert not error(isolated, f"import re{search}assert present{halves} is {expected}")


def test_the_environment_is_not_passed_on_and_runs_repeat(sandbox):
    source = "import random\nprint(torch.rand(1), random.random(), hash('a'), sorted(os.environ))"
    first, second = (run(sandbox, source).output for _ in range(2))
    assert first == second
    assert "PATH" in first and "PYTEST" not in first


@pytest.mark.parametrize("setup", ["1 / 0", "import os; os._exit(1)"])
def test_a_fault_in_our_own_code_is_ours(sandbox, setup):
    with pytest.raises(Stopped) as stopped, sandbox.kernel(Job([setup], [], Limits())):
        pass
    assert stopped.value.status == "grader_error"


def test_a_notebook_has_a_time_limit_of_its_own(sandbox):
    job = Job([IMPORTS], [], Limits(seconds=0.3))
    with pytest.raises(Stopped, match="past 3 s in all"), sandbox.kernel(job) as kernel:
        for number in range(1, 99):
            assert kernel.run("time.sleep(9)", number, on_check=None).interrupted


def test_without_fork_it_warns_first_and_still_hides_the_fixes(monkeypatch):
    monkeypatch.setattr(host, "CAN_FORK", False)
    monkeypatch.setenv("DP_LESSONS_GPUS", "auto")
    warnings = []
    with Sandbox([], warn=warnings.append) as sandbox:
        result = run(sandbox, f"print(os.environ['DP_LESSONS_GPUS'])\nopen({str(FIX)!r})")
        assert marks(sandbox, Book(FIRST))[FIRST.id] == "passed"
    assert warnings[0].startswith("Confinement is unavailable")
    assert result.output == "simulated\n" and "PermissionError" in result.error


def test_a_private_folder_among_the_libraries_is_left_out():
    private = Path(pytest.__file__).resolve().parent
    allowed = paths.readable([private])
    assert not any(private.is_relative_to(path) or FIX.is_relative_to(path) for path in allowed)
    assert any(Path(psutil.__file__).resolve().is_relative_to(path) for path in allowed)
