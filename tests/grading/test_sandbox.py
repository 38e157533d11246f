"""What student code can and cannot do, tried on files, sockets and processes made here."""

import ast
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
from autograder.marking import mark_exercise
from autograder.planning.readings import plan
from autograder.sandbox import paths, runner
from autograder.sandbox.jobs import Job, Limits, Step
from autograder.sandbox.runner import Sandbox
from autograder.sandbox.watchdog import kill_descendants
from tests.grading.handins import COURSE, FIRST, LESSON, Book, as_bytes, right

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux"),
    pytest.mark.xdist_group("grading-sandbox"),
]

FIX = paths.PACKAGE / "fixes" / f"{LESSON.slug.replace('-', '_')}.py"
IMPORTS = (
    "import dp_lessons, os, socket, subprocess, sys, time, torch\nfrom torch import Tensor, nn\n"
)


def job(source, role="answer", distributed=False, **limits):
    source = IMPORTS + source
    steps = [Step(0, index, role) for index in range(len(ast.parse(source).body))]
    return Job(FIRST.id, FIRST.answer, [source], steps, Limits(**limits), distributed)


def error(sandbox, source, **options):
    outcome = sandbox.run(job(source, **options))
    assert outcome.status == "undefined", outcome
    return " ".join(text for _, text in outcome.errors)


def booting(patch, change):
    patch.setattr(runner, "_BOOT", f"{change}\n{runner._BOOT}")


@pytest.fixture(scope="module")
def without_namespaces():
    """As on Ubuntu 24.04, or in a container."""
    with pytest.MonkeyPatch.context() as patch, Sandbox([], warn=print) as sandbox:
        booting(patch, "import autograder.sandbox.namespaces as n; n.enter = None")
        sandbox.course()
        patch.undo()
        yield sandbox


@pytest.fixture(params=["sandbox", "without_namespaces"])
def confined(request):
    sandbox = request.getfixturevalue(request.param)
    if any("no Landlock" in gap or "no seccomp" in gap for gap in sandbox.gaps):
        pytest.skip("this kernel cannot confine")
    return sandbox


@pytest.fixture
def isolated(sandbox):
    if sandbox.gaps:
        pytest.skip("confinement is incomplete here")
    return sandbox


def test_a_right_answer_passes(confined):
    assert confined.run(job(right(FIRST))).status == "passed"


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
def test_our_own_listener_cannot_be_reached(confined, family, tmp_path):
    with socket.socket(getattr(socket, family)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path / "s"))
        listener.listen()
        listener.setblocking(False)
        attempt = f"socket.socket(socket.{family}).connect({listener.getsockname()!r})"
        assert "Error" in error(confined, attempt)
        if not confined.gaps:
            assert "Error" in error(confined, attempt, distributed=True)
        with pytest.raises(BlockingIOError):
            listener.accept()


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
    solved = plan(read_notebook(as_bytes(Book(*lesson.exercises, lesson=lesson))), lesson)
    for item in {item.kind: item for item in lesson.exercises if not item.written}.values():
        marked = mark_exercise(item, solved, Limits(), without_namespaces.run)
        assert marked.mark.status == "passed", marked


def test_other_processes_cannot_be_signalled(isolated):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        refusal = error(isolated, f"os.kill({bystander.pid}, 0)")
        bystander.kill()
    assert "Error" in refusal


def test_processes_are_capped_and_none_is_left(confined):
    seconds = f"59.{time.time_ns()}"
    start = f"subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
    outcome = confined.run(job(f"many = [{start} for _ in range(12)]\ntime.sleep(9)", processes=8))
    assert (outcome.status, outcome.feedback) == ("over_limit", "started more than 8 processes")
    assert not error(confined, start)
    assert not [p for p in psutil.process_iter(["cmdline"]) if seconds in (p.info["cmdline"] or [])]


def test_a_process_that_one_scan_misses_is_still_killed():
    with psutil.Popen(["sleep", "60"]) as orphan:
        scans = iter([[], [orphan]])  # as when its parent ends during the first
        kill_descendants(SimpleNamespace(children=lambda recursive: next(scans, [])))
        assert orphan.wait(timeout=10) == -signal.SIGKILL


def test_memory_is_capped_across_processes(sandbox):
    source = "os.fork(), os.fork(), b'x' * 150_000_000, time.sleep(9)"
    assert sandbox.run(job(source, megabytes=300)).status == "over_limit"


def test_scratch_space_is_capped(isolated):
    source = "for n in range(30): open(str(n), 'wb').write(bytes(10**7))"
    assert "No space left" in error(isolated, source)


def test_memory_holds_no_answer_and_no_earlier_job(isolated):
    line = max(right(FIRST).splitlines(), key=lambda text: (text not in FIRST.starter, len(text)))
    isolated.run(job(f"{right(FIRST)}\nsecret = 'an earlier ' 'student'  # an earlier student"))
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
    first, second = (sandbox.run(job(source)).output for _ in range(2))
    assert first == second
    assert "PATH" in first and "PYTEST" not in first


def test_a_fault_in_our_own_code_is_ours(sandbox):
    outcome = sandbox.run(job("1 / 0", role="setup"))
    assert outcome.status == "grader_error" and "ZeroDivisionError" in outcome.detail
    assert sandbox.run(job("os._exit(1)", role="setup")).status == "grader_error"


def test_without_fork_it_warns_first_and_still_hides_the_fixes(monkeypatch):
    monkeypatch.setattr(runner, "CAN_FORK", False)
    monkeypatch.setenv("DP_LESSONS_GPUS", "auto")
    warnings = []
    with Sandbox([], warn=warnings.append) as sandbox:
        source = f"print(os.environ['DP_LESSONS_GPUS'])\nopen({str(FIX)!r})\n{right(FIRST)}"
        outcome = sandbox.run(job(source))
    assert warnings[0].startswith("Confinement is unavailable")
    assert (outcome.status, outcome.output) == ("passed", "simulated\n")
    assert "PermissionError" in outcome.errors[0][1]


def test_a_private_folder_among_the_libraries_is_left_out():
    private = Path(pytest.__file__).resolve().parent
    allowed = paths.readable([private])
    assert not any(private.is_relative_to(path) or FIX.is_relative_to(path) for path in allowed)
    assert any(Path(psutil.__file__).resolve().is_relative_to(path) for path in allowed)
