"""Scripts that were written without sight of the diagnosis, by a model."""

import runpy
import sys
from pathlib import Path

import pytest

from dp_lessons import diagnose_ranks
from dp_lessons.diagnosis.distributed import drift
from dp_lessons.tracing.distributed.replicas import compared_steps

SCRIPTS = Path(__file__).with_name("scripts")
# Each rank holds its own shard, stage or model, so there are no weights to compare.
NO_WEIGHT_HAS_A_COPY = {
    "distributed_checkpoint_round_trip",
    "ensemble_in_subgroups",
    "fsdp1_with_own_clipping",
    "fully_shard_mixed_precision",
    "two_stage_pipeline",
}


def run(path, *args):
    """A function gets forks, which start seconds sooner than a script's new interpreters."""
    sys.argv = [str(path), *args]
    runpy.run_path(str(path), run_name="__main__")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compared(monkeypatch):
    """The optimizer steps that the diagnosis has looked at."""
    steps = []

    def recording(*args):
        for step in compared_steps(*args):
            steps.append(step)
            yield step

    monkeypatch.setattr(drift, "compared_steps", recording)
    return steps


@pytest.mark.parametrize("path", sorted(SCRIPTS.glob("sound/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_sound_script_raises_no_alarm_although_its_weights_were_compared(path, compared):
    spawns = "spawn" in path.stem
    diagnosis = diagnose_ranks(path, 2) if spawns else diagnose_ranks(run, 2, path)
    assert diagnosis.ok, diagnosis
    assert len(compared) > 1
    steps_with_copies = [step for step in compared if step.copies]
    if path.stem in NO_WEIGHT_HAS_A_COPY:
        assert not steps_with_copies
    else:
        assert len(steps_with_copies) > 1


@pytest.mark.parametrize("path", sorted(SCRIPTS.glob("faulty/*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_a_faulty_script_gets_its_cause_and_its_fixed_form_none(path, tmp_path, monkeypatch):
    kind = path.read_text().splitlines()[1].removeprefix("# Finding: ")
    diagnosis = diagnose_ranks(run, 2, path)
    found = [(found.kind, found.file) for found in diagnosis.findings if found.is_fault]
    assert (kind, str(path)) in found, diagnosis
    (tmp_path / "fixed").mkdir()
    monkeypatch.chdir("fixed")
    assert (fixed := diagnose_ranks(run, 2, path, "--fixed")).ok, fixed
