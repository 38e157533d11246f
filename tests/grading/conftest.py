import contextlib
import csv
import html
import json
import shutil

import pytest

from autograder import cli, grading, session
from autograder.config import Options
from autograder.sandbox.host import Sandbox
from tests.grading.handins import table, write


@pytest.fixture(scope="session")
def sandbox():
    with Sandbox([]) as shared:
        shared.course()
        yield shared


@contextlib.contextmanager
def using(sandbox):
    """One warm process serves all tests, since torch takes seconds to import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "Sandbox", lambda *a, **k: contextlib.nullcontext(sandbox))
        yield patch


@pytest.fixture(scope="session")
def grade(sandbox):
    def run(path, out, **options):
        with using(sandbox):
            return grading.grade(path, out, Options(**options))

    return run


class SharedCache:
    """Tests of a term's rules hand in the same few notebooks, each into a folder of its own."""

    def __init__(self):
        self.stored = {}

    def get(self, key):
        return json.loads(self.stored.get(key, "null"))

    def put(self, key, value):
        self.stored[key] = json.dumps(value)


@pytest.fixture(scope="session")
def shared_cache():
    return SharedCache(), session.fingerprint()


@pytest.fixture
def term(sandbox, shared_cache, tmp_path, capsys):
    with using(sandbox) as patch:
        patch.setattr(session, "Cache", lambda *a: shared_cache[0])
        patch.setattr(session, "fingerprint", lambda: shared_cache[1])
        yield Term(tmp_path, capsys)


class Term:
    """An output folder, and `dp-grade` as an instructor runs it."""

    def __init__(self, home, capsys):
        self.home, self.out, self._capsys = home, home / "out", capsys

    def run(self, *words, status=0):
        code = cli.main([*map(str, words), "--out", str(self.out)])
        self.said = "".join(self._capsys.readouterr())
        assert status is None or code == status, self.said
        self.refused = code == 2
        return self

    def grade(self, files, *flags, roster=None, folder="in", status=0):
        shutil.rmtree(self.home / folder, ignore_errors=True)
        if roster:
            with (self.home / "roster.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(roster)
            flags += ("--roster", self.home / "roster.csv")
        return self.run("grade", write(self.home / folder, files), *flags, status=status)

    def totals(self, column="score"):
        return {row["student"]: float(row[column]) for row in table(self.out / "totals.csv")}

    def page(self, student=None):
        name = f"feedback/{student}.html" if student else "report.html"
        return html.unescape((self.out / name).read_text(encoding="utf-8"))

    def upload(self, name):
        with (self.out / "upload" / name).open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file))
