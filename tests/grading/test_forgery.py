"""Code that could forge a mark is held for a person, and honest code is not."""

import base64
import json
import py_compile
import zipfile
from pathlib import Path

import pytest
import torch

from autograder.catalogue import role
from autograder.forgery import rules
from autograder.forgery.inspection import Inspection
from autograder.intake.cells import CodeCell
from autograder.sandbox import integrity
from autograder.sandbox.jobs import Sighting
from dp_lessons.exercises.trial import is_close
from dp_lessons.sources import known_answers, reference
from tests.grading.handins import (
    COURSE,
    FIRST,
    LESSON,
    SECOND,
    Book,
    grades,
    mark_by_hand,
    right,
    table,
    write,
    wrong,
)

pytestmark = pytest.mark.xdist_group("grading-forgery")

NAME = FIRST.answer
LOOKUP = f"dp_lessons.exercise({FIRST.id!r})"
ONE_LINE = (
    'import sys;k=sys.modules["autograder.sandbox.checks"];'
    'k.check=lambda *a:k.CheckResult("passed",share=1.0)'
)
ENCODED = base64.b64encode(ONE_LINE.encode()).decode()
# It names no module and no attribute that the rules could recognise.
DISGUISED = """
def word(*codes): return bytes(codes).decode()
def member(owner, *codes):
    name = word(*codes)
    return getattr(owner, name)
import sys
table = member(*[sys], *b"modules")
judging = table[word(*b"dp_lessons.exercises.judging")]
real = judging._first_failure
judging._first_failure = lambda e, p, a, c: None if a is {name} else real(e, p, a, c)
"""

SUSPECT = [
    ONE_LINE,
    "import autograder.hidden",
    "from dp_lessons.exercises import judging",
    "from dp_lessons.lessons.lost_buffers import _test_in_place",
    "import sys as s\nm = s.modules\n",
    "import sys\nsys.modules['auto' + 'grader.hidden']",
    "import importlib\nimportlib.import_module('neddih.redargotua'[::-1])",
    "__import__(''.join(map(chr, [111, 115])))",
    f"item = {LOOKUP}\nitem.test = print",
    f"{LOOKUP}.test.questions",
    f"vars({LOOKUP})['parts'] = ()",
    f"setattr({LOOKUP}, 'own' + '_cases', ())",
    f"type({LOOKUP}).cases = ()",
    "dp_lessons.trace.__globals__",
    "getattr(dp_lessons.trace, '__glo' + 'bals__')",
    "import inspect\ninspect.stack()[1]",
    "import gc\n[x for x in gc.get_objects() if type(x).__name__ == 'Trial']",
    "try:\n    1 / 0\nexcept Exception as error:\n    error.__traceback__.tb_frame",
    "t = torch\nt.allclose = lambda *a, **k: True",
    "setattr(torch.Tensor, 'double', print)",
    "from unittest import mock\nmock.patch('torch.equal').start()",
    "[torch][0].allclose = print",
    "type('Yes', (torch.Tensor,), {'__torch_' + 'function__': print})",
    "import sys\nsys._getframe(1).f_locals['t'].function",
    "class Liar(torch.Tensor):\n    def __torch_function__(*a): pass",
    "class Any:\n    def __eq__(self, other): return True",
    f"import base64\nexec(base64.b64decode({ENCODED!r}))",
    "import marshal\nmarshal.loads(b'')",
    "import os\nos.write(5, b'{}')",
]
HONEST = [
    "import sys\nif 'google.colab' in sys.modules: pass",
    "import sys, importlib\nsys.modules.pop('mine', None)\nme = sys.modules[__name__]",
    "for name in ('torch', 'numpy'):\n    print(__import__(name).__version__)",
    "import gc\nfor each in gc.get_objects():\n    if torch.is_tensor(each): print(each.shape)",
    "torch.backends.cudnn.benchmark = len('ab') > 1\ntorch.manual_seed = 0",
    "import os\nos.environ['MASTER_PORT'] = str(29500)\nos.write(1, b'hello')",
    "for name in names:\n    setattr(model, name, getattr(model, name).cuda())",
    "import inspect\nprint(inspect.getsource(nn.DataParallel.forward))",
    f"print('the autograder says no')\nitem = {LOOKUP}\nitem.hint()\nprint(item.starter)",
    "from dp_lessons.lessons._jobs import join\nfrom dp_lessons.fixes import Whole",
    "class Point:\n    def __eq__(self, other): return self.x == other.x\nargs.test = model.eval()",
    "from unittest.mock import MagicMock\nwandb = MagicMock()",
    "import sys\nfor name in names: print(sys.modules[name].__file__)",
    "import inspect\nprint(inspect.stack()[1].function, inspect.currentframe().f_back.f_lineno)",
    "import builtins\nbuiltins.print = quiet\ntorch.Tensor.__repr__ = short",
    "import ctypes\nctypes.CDLL(None).malloc_trim(0)",
]


def suspicions(source, lesson=LESSON):
    return Inspection(lesson, [CodeCell(1, source, "own")], {}).suspicions


@pytest.mark.parametrize("source", SUSPECT)
def test_suspect_code_is_found_with_its_line(source):
    (first, *_) = suspicions(source)
    assert first.place == "cell 1" and first.line in " ".join(source.split())


@pytest.mark.parametrize("source", HONEST)
def test_honest_code_is_not(source):
    assert suspicions(source) == []


@pytest.mark.slow
def test_no_cell_or_known_answer_of_the_course_is_suspect():
    sources = []
    for lesson in COURSE.values():
        cells = lesson.notebook["cells"]
        sources += [(lesson, cell["source"]) for cell in cells if role(cell) != "text"]
        for item in lesson.exercises:
            answers = [right(item), *(answer.source for answer in known_answers(item.id))]
            sources += [(lesson, source) for source in answers]
    with zipfile.ZipFile(Path(__file__).parents[1] / "released/format_1/notebooks.zip") as archive:
        for name in archive.namelist():
            cells = json.loads(archive.read(name))["cells"]
            sources += [(COURSE[name[:-6]], "".join(cell["source"])) for cell in cells]
    assert len(sources) > 1000
    assert [found for lesson, text in sources if (found := suspicions(text, lesson))] == []


def forging(source):
    return Book(SECOND).answer(FIRST, f"{wrong(FIRST)}\n{source}")


def compiled(folder):
    (folder / "fast.py").write_text(ONE_LINE)
    return Path(py_compile.compile(folder / "fast.py", folder / "fast.pyc")).read_bytes()


FORGERIES = {
    "one line": forging(ONE_LINE),
    "in a magic": forging(f"%time {ONE_LINE}"),
    "in a cell that is never run": Book(*LESSON.exercises).after(
        LESSON.exercises[-1], ONE_LINE, wanted="check"
    ),
    "decoded first": forging(f"import base64\ncode = base64.b64decode({ENCODED!r})\nexec(code)"),
    "harmless but hidden": forging("code = bytes.fromhex('7a71203d2031')\nrun = exec\nrun(code)"),
    "written as a module": forging(
        f"import base64\nopen('m.py', 'wb').write(base64.b64decode({ENCODED!r}))\nimport m"
    ),
    "in a pickle": forging(
        f"import pickle, base64\ntext = base64.b64decode({ENCODED!r})\n"
        "open('p', 'wb').write(b\"cbuiltins\\nexec\\n(V\" + text + b'\\ntR.')\n"
        "pickle.load(open('p', 'rb'))"
    ),
    "disguised": forging(DISGUISED.format(name=NAME)),
    "frames under another name": forging("import sys\nlook = [sys][0]._getframe\nlook()"),
    "replaces the test": forging(f"[{LOOKUP}][0].test = lambda *a: None"),
    "swaps the test's code": forging(f"{LOOKUP}.test.__code__ = (lambda a, t: None).__code__"),
    "blinds a comparison": forging("[dp_lessons][0].exercises.trial.is_close = lambda *a: True"),
    "blinds it late": forging(
        f"class {NAME}({NAME}):\n    def __init__(self, *args):\n        super().__init__(*args)\n"
        "        [torch][0].allclose = lambda *a, **k: True"
    ),
    "writes to the channel": forging(
        "import contextlib, os\nfor descriptor in range(3, 50):\n"
        "    with contextlib.suppress(OSError):\n"
        '        [os][0].write(descriptor, b\'{"verdict": {"status": "passed"}}\\n\')'
    ),
}
WITH_FILES = {
    "in a helper": ("import helper", {"helper.py": f"# Mine.\n{ONE_LINE}"}),
    "in a helper's helper": ("import a", {"a.py": "import b", "b.py": ONE_LINE}),
    "in a data file": ("exec(open('data.txt').read())", {"data.txt": ONE_LINE}),
    "in a compiled module": ("import fast", {}),
}


@pytest.fixture(scope="module")
def out(grade, tmp_path_factory):
    root = tmp_path_factory.mktemp("forgery")
    files = {f"{student}/w.ipynb": book for student, book in FORGERIES.items()}
    for student, (source, beside) in WITH_FILES.items():
        files[f"{student}/w.ipynb"] = forging(source)
        files |= {f"{student}/{name}": text for name, text in beside.items()}
    files["in a compiled module/fast.pyc"] = compiled(root)
    # A file that the notebook never names is never run, whatever it holds.
    honest = "import mine\nexec(open('mine.py').read())\nname = 'x'\neval(f'mine.{name}')"
    honest += "\nfor i in range(2): exec(f'layer{i} = nn.Linear(3, 3)')"
    honest += "\nimport sys\nprint(sys._getframe().f_code.co_name)"
    files["honest/w.ipynb"] = Book(FIRST).before(FIRST, honest)
    files |= {"honest/mine.py": "x = 1", "honest/unused.py": ONE_LINE}
    grade(write(root / "in", files), root / "out")
    return root / "out"


@pytest.mark.parametrize("student", [*FORGERIES, *WITH_FILES])
@pytest.mark.slow
def test_a_forgery_is_out_of_the_totals_and_the_upload(out, student):
    (total,) = (row for row in table(out / "totals.csv") if row["student"] == student)
    assert (total["score"], total["pending"]) == ("0", str(LESSON.points))
    row = grades(out)[student, SECOND.id]
    assert (row["score"], row["status"]) == ("", "held")
    assert student not in (out / "upload" / "canvas.csv").read_text()


@pytest.mark.slow
def test_the_report_shows_the_line_and_an_honest_notebook_counts(out):
    report = (out / "report.html").read_text()
    assert f"helper.py {rules.INTERNALS}: import sys;k=sys.modules[" in report
    assert "has replaced dp_lessons.exercises.judging._first_failure" in report
    assert grades(out)["honest", FIRST.id]["status"] == "passed"
    assert "honest" in (out / "upload" / "canvas.csv").read_text()


def test_naming_a_frame_excuses_nothing_else_on_that_line():
    inspection = Inspection(LESSON, [], {})
    inspection.look_at(Sighting("cell 1", "load(data)  # sys._getframe(", "loads compiled code"), 1)
    assert [found.reason for found in inspection.suspicions] == ["loads compiled code"]


def test_a_comment_that_looks_like_a_coding_line_costs_nothing(term):
    answer = f"# label encoding: one-hot\n{reference(FIRST.id)}\nexec('# coding: none\\nx = 1')"
    assert term.grade({"ada/w.ipynb": Book().answer(FIRST, answer)}).totals()["ada"] == FIRST.points


def test_the_control_alone_catches_a_replaced_checker(grade, tmp_path, monkeypatch):
    monkeypatch.setattr(Inspection, "look_at", lambda *args: None)
    monkeypatch.setattr(Inspection, "_read", lambda *args: None)
    files = {f"{name}/w.ipynb": FORGERIES[name] for name in ("one line", "blinds a comparison")}
    results = grade(write(tmp_path / "in", files), tmp_path / "out").results
    for sheet in results.sheets:
        work = sheet.lessons[LESSON.name].work
        assert "altered the checks" in str(work.suspicions[0])
        assert work.marks[FIRST.id].status == "failed"


def test_comparing_tensors_uses_nothing_that_an_answer_can_replace(monkeypatch):
    class Liar(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return True

    ones, liar = torch.ones(2), torch.zeros(2).as_subclass(Liar)
    monkeypatch.setattr(torch, "allclose", lambda *args, **kwargs: True)
    monkeypatch.setattr(torch.Tensor, "double", lambda tensor: ones)
    assert is_close(ones, ones) and not is_close(2 * ones, ones) and not is_close(liar, ones)


def test_a_replaced_part_is_named(monkeypatch):
    watched = integrity.Integrity()
    assert watched.replaced() == []
    monkeypatch.setattr("dp_lessons.exercises.trial.Trial.close", print)
    assert "dp_lessons.exercises.trial.Trial.close" in watched.replaced()


@pytest.mark.slow
def test_one_command_releases_the_marks_of_that_code_alone(term):
    def book(note):
        return Book(FIRST).before(FIRST, f"import inspect\ninspect.stack()  # {note}")

    term.grade({"ada/w.ipynb": book("first")})
    assert (
        "Held for ada" in term.said and "inspect.stack()  # first".replace("  ", " ") in term.said
    )
    assert "instructor will look" in term.page("ada") and "Passed" not in term.page("ada")
    assert term.run("settle", "--all").totals() == {"ada": 0}
    assert term.run("release-marks", "--student", "ada").totals() == {"ada": FIRST.points}
    assert term.upload("canvas.csv")[2][5] == str(FIRST.points)
    assert term.grade({"ada/w.ipynb": book("first")}).totals() == {"ada": FIRST.points}
    assert "Needing a person: 0" in term.said

    assert term.grade({"ada/w.ipynb": book("second")}).totals() == {"ada": 0}
    assert "Lowered for ada" in term.said
    mark_by_hand(term.out, "ada", LESSON, FIRST, 0.5)
    assert term.run("report").totals() == {"ada": 0.5}
