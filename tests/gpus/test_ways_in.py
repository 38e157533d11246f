"""The commands, torchrun, the Jupyter kernels and the pytest fixture."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dp_lessons import cli

ROOT = Path(__file__).parents[2]

DDP_SCRIPT = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, /, **rendezvous):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", **rendezvous)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), [rank])
    model(torch.tensor([[2.0 * rank]])).backward()
    gradient = model.module.weight.grad
    sys.stdout.write(f"{gradient.device} {gradient.item()}\\n")
    dist.destroy_process_group()

def spawned(rank, shared, path):
    shared[rank] = shared.get_device()
    work(rank, init_method=f"file://{path}", rank=rank, world_size=2)

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["LOCAL_RANK"]))
    else:
        shared = torch.zeros(2, device="cuda:1")
        mp.spawn(spawned, (shared, os.path.abspath("store")), nprocs=torch.cuda.device_count())
        assert shared.tolist() == [1, 1] and shared.get_device() == 1
"""


@pytest.fixture
def python(tmp_path):
    def run(*args):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "DP_LESSONS_GPUS": "simulated"}
        command = [sys.executable, *args]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    return run


def test_run_passes_arguments_and_shows_the_scripts_own_traceback(python, tmp_path):
    (tmp_path / "my project").mkdir()
    (tmp_path / "my project/sibling.py").write_text("import torch")
    (tmp_path / "my project/train.py").write_text(
        "import sys, sibling, torch\n"
        "print(__name__, sys.argv[1:], torch.cuda.device_count())\n"
        "torch.ones(1).cuda(3) + torch.ones(1)\n"
    )
    done = python("-m", "dp_lessons", "run", "--gpus", "4", "my project/train.py", "--gpus", "-h")
    assert (done.returncode, done.stdout) == (1, "__main__ ['--gpus', '-h'] 4\n")
    assert "Using 4 simulated GPUs" in done.stderr and "cuda:3 and cpu" in done.stderr
    assert done.stderr.count('File "') == 1


@pytest.mark.slow
def test_run_keeps_a_modules_exit_status(python, tmp_path):
    (tmp_path / "job.py").write_text("import sys, torch; sys.exit(torch.cuda.device_count())")
    assert python("-m", "dp_lessons", "run", "--gpus", "7", "-m", "job").returncode == 7


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "no file absent.py"),
        (["--gpus", "9", __file__], "1 to 8"),
        (["--memory", "lots", __file__], "memory must be"),
        (["--nodes", "2", __file__], "--nodes needs --ranks"),
        (["--ranks", "3", "--nodes", "2", __file__], "cannot be shared equally"),
        (["--ranks", "2", sys.executable], "--ranks takes a script"),
    ],
)
def test_run_with_bad_arguments(args, message, capsys):
    assert cli.main(["run", *args]) == 2
    assert message in capsys.readouterr().err


RUN, TORCHRUN = ("-m", "dp_lessons", "run"), ("--standalone", "--nproc-per-node", "2")
LAUNCHERS = {
    "mp.spawn": RUN,
    "--ranks": (*RUN, "--ranks", "2"),
    "under torchrun": ("-m", "torch.distributed.run", *TORCHRUN, *RUN),
    "over torchrun": (*RUN, "torchrun", *TORCHRUN),
}


@pytest.mark.parametrize("command", LAUNCHERS.values(), ids=LAUNCHERS)
@pytest.mark.slow
def test_an_unchanged_ddp_script(python, tmp_path, command):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    done = python(*command, "train.py")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["cuda:0 1.0", "cuda:1 1.0"]


def test_doctor(capsys, monkeypatch):
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in (torch.__version__.split("+")[0], "Real GPUs", "passed"))
    monkeypatch.delattr(torch.cuda, "_exchange_device")
    assert cli.main(["doctor"]) == 1
    assert "FAILED. The GPU simulator does not work with torch" in capsys.readouterr().out


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.slow
def test_kernels(count, monkeypatch, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    name = f"dp-lessons-{count}-gpus"
    spec = json.loads((ROOT / "kernels" / name / "kernel.json").read_text())
    assert spec["display_name"] == f"PyTorch ({count} GPUs)"
    monkeypatch.setenv("JUPYTER_PATH", str(ROOT))
    monkeypatch.setenv("DP_LESSONS_GPUS", "simulated")
    cells = [
        "import torch\nprint(torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda()).device_ids)",
        "import asyncio\nawait asyncio.sleep(0)\nprint(torch.ones(1).cuda(1).exp().device)",
        "import dp_lessons\ndef hello(): print(torch.cuda.device_count())\n"
        "_ = dp_lessons.launch(hello, 2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, kernel_name=name, timeout=300).execute()
    printed = ["".join(o.text for o in c.outputs if o.name == "stdout") for c in notebook.cells]
    assert printed[0].endswith(f"{list(range(count))}\n")
    assert printed[1:] == ["cuda:1\n", "2\n2\n"]


@pytest.mark.slow
def test_the_fixture_in_another_project(python, tmp_path):
    (tmp_path / "test_library.py").write_text(
        "import sys, pytest\n"
        "def test_lazy(): assert 'torch' not in sys.modules\n"
        "def count(): import torch; return torch.cuda.device_count()\n"
        "def test_default(gpus): assert count() == gpus == 2\n"
        "@pytest.mark.gpus(4)\n"
        "def test_marked(): assert count() == 4\n"
        "@pytest.mark.parametrize('gpus', [1, 3], indirect=True)\n"
        "def test_each(gpus): assert count() == gpus != 2\n"
        "def test_after(): assert not sys.modules['dp_lessons.gpus'].is_simulated()\n"
    )
    done = python("-m", "pytest", "--strict-markers")
    assert "6 passed" in done.stdout, done.stdout
