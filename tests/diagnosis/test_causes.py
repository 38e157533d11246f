"""Each faulty module gets exactly its own causes, and each sound one gets none."""

import inspect

import pytest

from dp_lessons import diagnose, simulated_gpus
from tests.diagnosis import faulty_calls, faulty_state
from tests.diagnosis.building import faults
from tests.diagnosis.sound import SOUND
from tests.tracing import forum

FAULTY = [
    function
    for file in (faulty_state, faulty_calls)
    for function in vars(file).values()
    if inspect.isfunction(function) and function.__module__ == file.__name__
    if not function.__name__.startswith("_")
]


@pytest.mark.parametrize(
    ("build", "kind", "paths", "code"),
    [
        (forum.unmoved_attributes, "unmoved-attribute", "0.scaling 1.scaling", "@ self.scaling"),
        (forum.lost_buffers, "lost-write", "running_mean running_std r_max d_max", ".lerp(mean"),
        (forum.keyerror_on_replicate, "overridden-parameters", "stack.0.weight", "def parameters"),
        (forum.split_args, "split-argument", "weights[0] weights[1]", "F.linear(x"),
        (forum.tensor_vs_parameter, "parameter-attribute", "weight.fast bias.fast", "weight.fast"),
    ],
)
def test_forum_failure(build, kind, paths, code):
    diagnosis = diagnose(*build())
    assert not diagnosis.ok
    assert faults(diagnosis) == {(kind, path) for path in paths.split()}
    first = diagnosis.findings[0]
    assert first.file == forum.__file__
    assert code in first.code
    assert diagnosis.trace.marks


@pytest.mark.parametrize("build", FAULTY)
def test_fault_is_named(build):
    with simulated_gpus(2):
        module, args, expected = build()
        diagnosis = diagnose(module, args)
    assert faults(diagnosis) == expected, diagnosis
    assert not diagnosis.ok


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    module, *args = SOUND[name]()
    diagnosis = diagnose(module, args)
    assert diagnosis.ok, diagnosis
