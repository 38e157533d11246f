import contextlib

import pytest

from autograder import grading
from autograder.sandbox.runner import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox([], warn=print) as shared:
        shared.course()
        yield shared


@pytest.fixture(scope="session")
def grade(sandbox):
    """`grading.grade` with one warm process for all tests, since torch takes seconds to import."""

    def run(path, out, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(grading, "Sandbox", lambda *a, **k: contextlib.nullcontext(sandbox))
            return grading.grade(path, out, grading.Options(**options))

    return run
