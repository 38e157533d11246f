import gc
import os
import signal

import pytest

# Test workers already fill the cores, and thread pools on top of them slow everything down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with Ctrl-C ignored, and tests of interrupts would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The quickest tests last, so that no worker is left alone with a long one."""
    items.sort(key=lambda item: item.path.parent.name in ("conformance", "diagnosis", "tracing"))


def pytest_collection_finish():
    gc.freeze()  # each full collection would take half a second over torch's own objects


@pytest.fixture(autouse=True)
def seeded():
    """No test may depend on which tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture
def course(tmp_path, monkeypatch):
    """A learner's fresh folder, as the working directory."""
    from dp_lessons.workspace.notebook_files import copy_course

    folder = tmp_path / "my course"
    copy_course(folder)
    monkeypatch.chdir(folder)
    return folder
