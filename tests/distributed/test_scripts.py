"""Scripts that were written without sight of the diagnosis, by a model."""

import runpy
import sys
from pathlib import Path

import pytest

from dp_lessons import diagnose_ranks

SCRIPTS = Path(__file__).with_name("scripts")


def run(path, *args):
    """A function gets forks, which start seconds sooner than a script's new interpreters."""
    sys.argv = [str(path), *args]
    runpy.run_path(str(path), run_name="__main__")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", sorted(SCRIPTS.glob("sound/*.py")), ids=lambda path: path.stem)
def test_a_sound_script_raises_no_alarm(path):
    spawns = "spawn" in path.stem
    diagnosis = diagnose_ranks(path, 2) if spawns else diagnose_ranks(run, 2, path)
    assert diagnosis.ok and "No optimizer made a step" not in str(diagnosis), diagnosis


@pytest.mark.parametrize("path", sorted(SCRIPTS.glob("faulty/*.py")), ids=lambda path: path.stem)
def test_a_faulty_script_gets_its_cause_and_its_fixed_form_none(path, tmp_path, monkeypatch):
    kind = path.read_text().splitlines()[1].removeprefix("# Finding: ")
    diagnosis = diagnose_ranks(run, 2, path)
    found = [(found.kind, found.file) for found in diagnosis.findings if found.is_fault]
    assert (kind, str(path)) in found, diagnosis
    (tmp_path / "fixed").mkdir()
    monkeypatch.chdir("fixed")
    assert (fixed := diagnose_ranks(run, 2, path, "--fixed")).ok, fixed
