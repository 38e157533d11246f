"""Entering and leaving the simulation, and the choice between real and simulated GPUs."""

import inspect
import multiprocessing.reduction
import multiprocessing.spawn
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from dp_lessons import gpus as package
from dp_lessons.gpus import (
    NotSimulatedError,
    UnsupportedTorchError,
    is_simulated,
    selection,
    self_test,
    simulated_gpus,
    use_gpus,
    using_gpus,
)

PACKAGE = str(Path(package.__file__).parent)


@pytest.fixture(autouse=True)
def no_lasting_simulation(monkeypatch):
    monkeypatch.delenv("DP_LESSONS_GPUS", raising=False)
    if torch.cuda.device_count():
        pytest.skip("these tests describe a machine without GPUs")
    yield
    if selection._process_wide is not None:
        selection._process_wide.stop()
        selection._process_wide = None


def snapshot():
    """Every attribute of torch's modules, of their classes, and of what else could be patched."""
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    modules += [threading, warnings, multiprocessing.spawn, multiprocessing.reduction]
    classes = [v for module in modules for v in vars(module).values() if issubclass(type(v), type)]
    state = {(id(o), name): id(v) for o in modules + classes for name, v in vars(o).items()}
    return state, torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()


def work():
    nn.DataParallel(nn.Linear(2, 2).cuda())(torch.ones(4, 2)).sum().backward()


@pytest.fixture
def before():
    with simulated_gpus():
        work()  # whatever this imports for the first time is not the simulator's doing
    return snapshot()


@pytest.mark.parametrize("ending", [KeyError, KeyboardInterrupt])
def test_torch_is_restored_exactly(before, ending):
    with pytest.raises(ending), simulated_gpus(3):
        work()
        assert snapshot() != before
        raise ending
    assert snapshot() == before and not torch.cuda.is_available()
    with pytest.raises((AssertionError, RuntimeError), match=r"not compiled|NVIDIA|CUDA"):
        torch.ones(1).cuda()


@pytest.mark.parametrize("step", ["add", "undo"])
@pytest.mark.parametrize("lines", [1, 20, 90])
def test_an_interrupt_while_entering_or_leaving(before, step, lines):
    remaining = iter(range(lines))

    def tracer(frame, event, _):
        if frame.f_code.co_name != step or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(remaining, None) is None:
            raise KeyboardInterrupt  # which also turns tracing off
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        with pytest.raises(KeyboardInterrupt), simulated_gpus():
            pass
    finally:
        sys.settrace(previous)
    assert snapshot() == before


def test_data_parallel_runs_as_shipped():
    def functions():
        for name in (
            "data_parallel",
            "replicate",
            "scatter_gather",
            "parallel_apply",
            "_functions",
            "comm",
        ):
            for value in vars(sys.modules[f"torch.nn.parallel.{name}"]).values():
                for member in vars(value).values() if inspect.isclass(value) else [value]:
                    member = getattr(member, "__func__", member)
                    if inspect.isfunction(member) and value is not torch.autograd.Function:
                        yield member, member.__code__

    shipped = list(functions())
    with simulated_gpus():
        work()
        assert list(functions()) == shipped
    assert nn.DataParallel.forward in dict(shipped)
    assert not any(code.co_filename.startswith(PACKAGE) for _, code in shipped)


def test_blocks_nest_with_their_own_count_device_and_generators():
    with simulated_gpus(2):
        torch.cuda.set_device(1)
        x, state = torch.ones(1).cuda(), torch.cuda.get_rng_state()
        with simulated_gpus(8):
            assert (torch.cuda.device_count(), torch.cuda.current_device()) == (8, 0)
            assert len(nn.parallel.scatter(torch.rand(8, device=1).cpu(), range(8))) == 8
        assert (torch.cuda.device_count(), torch.cuda.current_device(), x.get_device()) == (2, 1, 1)
        assert torch.equal(torch.cuda.get_rng_state(), state)
    assert x.device.type == "cpu" and x.numpy().tolist() == [1]


def test_a_set_up_cell_can_be_run_again(capsys):
    use_gpus(2)
    x = torch.ones(1).cuda(1)
    use_gpus(2)
    assert torch._C._len_torch_function_stack() == 1 and x.get_device() == 1
    with simulated_gpus(3):
        use_gpus(4)
        assert torch.cuda.device_count() == 3
    assert torch.cuda.device_count() == 4
    work()
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        f"Using {n} simulated GPUs" for n in "224"
    ]


def test_threads_from_before_and_after():
    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as newer:
        older.submit(int).result()
        with simulated_gpus():
            with pytest.raises(NotSimulatedError, match="older than the simulation"):
                older.submit(torch.ones, 1, device="cuda").result()
            assert newer.submit(lambda: torch.ones(1).cuda().is_cuda).result()
        assert newer.submit(lambda: (torch.ones(1) + 1).device.type).result() == "cpu"


def test_use_gpus_from_a_second_thread_as_a_kernel_may():
    with ThreadPoolExecutor(1) as other:
        other.submit(use_gpus, 2).result()
        use_gpus(3)
        work()
        assert other.submit(lambda: torch.ones(1).cuda(2).get_device()).result() == 2


def test_replicas_leave_the_callers_thread_count_alone():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with simulated_gpus():
            work()
        with ThreadPoolExecutor(1) as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("real", "choice", "simulated"),
    [
        (0, "", True),
        (1, "auto", True),
        (4, "auto", False),
        (4, "simulated", True),
        (2, "Real", False),
    ],
)
def test_the_choice_of_real_or_simulated(monkeypatch, capsys, real, choice, simulated):
    monkeypatch.setenv("DP_LESSONS_GPUS", choice)
    monkeypatch.setattr(selection, "real_gpu_count", lambda: real)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "A100")
    with using_gpus(2):
        assert (is_simulated(), torch.cuda.device_count()) == (simulated, 2)
    use_gpus(2)
    assert is_simulated() == simulated
    assert ("2 simulated GPUs" if simulated else f"{real} real GPUs") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("choice", "count", "message"),
    [
        ("real", 2, "asks for 2 real GPUs, but torch finds 0"),
        ("yes", 2, "must be auto, simulated or real"),
        ("auto", 0, "from 1 to 8"),
        ("auto", 9, "from 1 to 8"),
        ("auto", "2", "must be an integer"),
    ],
)
def test_bad_requests(monkeypatch, choice, count, message):
    monkeypatch.setenv("DP_LESSONS_GPUS", choice)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        use_gpus(count)
    assert not is_simulated()


@pytest.mark.parametrize(
    "move",
    [
        lambda patch: patch.delattr(torch.cuda, "_exchange_device"),
        lambda patch: patch.setattr(torch.nn.parallel.comm, "gather", lambda parts, *_: parts[1]),
    ],
)
def test_a_torch_whose_internals_have_moved(monkeypatch, move):
    move(monkeypatch)
    selection._test_once.cache_clear()
    with pytest.raises(UnsupportedTorchError, match=r"does not work with torch .*pip install"):
        use_gpus()
    assert not is_simulated() and not torch.cuda.is_available()


def test_the_self_test_leaves_no_trace():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        self_test()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.cuda.CUDAGraph(),
        lambda: torch.export.export(nn.Linear(1, 1).cuda(), (torch.ones(1).cuda(),)),
        lambda: torch.set_default_tensor_type("torch.cuda.FloatTensor"),
        lambda: torch.cuda.current_blas_handle(),
        lambda: torch.cuda._compile_kernel("", "kernel"),
        lambda: torch.ones(1).cuda().__dlpack__(),
        lambda: torch.ones(1).cuda().__cuda_array_interface__,
    ],
)
def test_what_cannot_be_simulated_says_so(use):
    with simulated_gpus(), pytest.raises(NotSimulatedError, match="cannot be simulated"):
        use()


@pytest.mark.parametrize("fail", [torch.add, torch.nn.functional.mse_loss])
def test_tracebacks_leave_the_simulator_out(fail):
    with simulated_gpus(), pytest.raises(RuntimeError, match="same device") as caught:
        fail(torch.ones(2).cuda(), torch.ones(2))
    assert not [f for f in traceback.extract_tb(caught.tb) if f.filename.startswith(PACKAGE)]


def test_warnings_name_the_callers_line():
    with simulated_gpus(), pytest.warns(UserWarning) as caught:
        torch.tensor(torch.ones(1).cuda())
        torch.nn.functional.mse_loss(torch.ones(2, 1).cuda(), torch.ones(2).cuda())
    assert [warning.filename for warning in caught] == [__file__] * 2
