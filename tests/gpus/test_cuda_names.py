"""Every public name in torch.cuda works or says that it cannot be simulated."""

import inspect

import pytest
import torch

from dp_lessons import simulated_gpus
from dp_lessons.gpus import NotSimulatedError, SimulatedFigureWarning, simulator_errors

ARGUMENTS = {
    "device": lambda: 1,
    "peer_device": lambda: 0,
    "seed": lambda: 1,
    "fraction": lambda: 0.5,
    "size": lambda: 8,
    "obj": lambda: torch.ones(1).cuda(),
    "stream": lambda: torch.cuda.Stream(),
    "streams": lambda: [torch.cuda.Stream()],
    "fn": lambda: abs,
    "inputs": lambda: [1],
    "new_state": torch.cuda.get_rng_state,
    "new_states": torch.cuda.get_rng_state_all,
}


def required(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL or p.name == "inputs"]
    return [p.name for p in positional if p.default is p.empty]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_every_public_name():
    wrong = {}
    for name in torch.cuda.__all__:
        with simulated_gpus(2):
            value = getattr(torch.cuda, name)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            try:
                if callable(value) and not is_error and name != "cudaStatus":
                    value(*(ARGUMENTS.get(each, int)() for each in required(value)))
            except NotSimulatedError:
                pass
            except Exception as error:
                wrong[name] = repr(error)
    assert wrong == {}


@pytest.mark.parametrize("reading", ["time", "sensor", "profile"])
def test_a_figure_that_says_nothing_of_gpus_warns_once(reading, monkeypatch):
    monkeypatch.setattr(simulator_errors, "_warned", set())

    def read():
        if reading == "profile":
            with torch.autograd.profiler.profile(use_device="cuda") as profile:
                torch.ones(1).cuda()
            return profile.self_cpu_time_total
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), end.record()
        return start.elapsed_time(end) if reading == "time" else torch.cuda.utilization()

    with simulated_gpus(2), pytest.warns(SimulatedFigureWarning, match="nothing") as caught:
        assert read() >= 0 and read() >= 0
    assert [w.filename for w in caught if w.category is SimulatedFigureWarning] == [__file__]


def dtype_under_autocast(use, x):
    torch.set_autocast_enabled("cuda", True)
    try:
        return use(x).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.inner(x, x),
        *(lambda x, n=n: x.matrix_power(n) for n in (0, 1, 2, 5)),
        *(torch.trapezoid, torch.cumulative_trapezoid, torch.std, torch.exp, torch.sum),
        lambda x: x @ x,
    ],
)
def test_autocast_agrees_with_cudas_own_kernels_on_fake_tensors(use, dtype):
    with torch._subclasses.FakeTensorMode():
        expected = dtype_under_autocast(use, torch.empty(4, 4, dtype=dtype, device="cuda"))
    with simulated_gpus(1):
        assert dtype_under_autocast(use, torch.ones(4, 4, dtype=dtype, device="cuda")) == expected
