"""Notebooks as people really save and hand them in get the marks of a clean one."""

import copy
import io
import json
import random
import re
import tarfile

import pytest

from autograder.intake.notebook import read_notebook
from autograder.planning.cells import released_cells
from autograder.planning.readings import plan
from autograder.sandbox.jobs import Limits
from tests.grading.handins import (
    COURSE,
    FILE,
    FIRST,
    LESSON,
    OTHER,
    SECOND,
    Book,
    as_bytes,
    both,
    code,
    grades,
    markdown,
    right,
    statuses,
    write,
    wrong,
    zipped,
)

pytestmark = pytest.mark.xdist_group("grading-notebooks")

NAME = FIRST.answer
CASES = {}


def case(function):
    """Each case gets FIRST right and SECOND wrong, and returns a notebook or a student's files."""
    CASES[function.__name__] = function
    return function


def clean():
    return Book(FIRST).answer(SECOND, wrong(SECOND))


def renamed(name):
    return re.sub(rf"\b{NAME}\b", name, right(FIRST))


case(clean)
for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
    CASES[encoding] = lambda e=encoding: (
        clean().before(FIRST, "# café").text().encode(e, "backslashreplace")
    )
for place in ("lesson (1).ipynb", "hw/week 2/final.IPYNB", f"{FILE}.txt", "download", "a[1].json"):
    CASES[f"named {place.replace('/', ' ')}"] = lambda place=place: {place: clean()}


@case
def named_as_another_lesson():
    return {f"{OTHER.name}.ipynb": clean()}


@case
def windows_line_endings():
    return clean().text().replace("\\n", "\\r\\n").replace("\n", "\r\n")


@case
def edited_by_hand_and_pasted():
    text = clean().before(FIRST, "x = [4 // 2,]").text().replace("{", "{ // mine\n", 1)
    return f"```json\n{text[:-1]},}}\n```"


@case
def metadata_stripped():
    return clean().stripped()


@case
def only_the_answers_left():
    cells = [code(right(FIRST)), code(wrong(SECOND))]
    cells += [code(x.starter).copy() for x in LESSON.exercises if x not in (FIRST, SECOND)]
    for cell in cells:
        cell["source"] = re.sub(r"# Answer: .*", "", cell["source"])
    return json.dumps({"cells": cells})


@case
def saved_by_colab():
    book = clean()
    book.document |= {"nbformat_minor": 0, "metadata": {"colab": {}}}
    for cell in book.cells:
        cell["metadata"] = {"id": cell.pop("id")}
        cell["source"] = cell["source"].splitlines(keepends=True)
    book.cells.insert(0, code("from google.colab import drive\ndrive.mount('/content/drive')"))
    return book


@case
def format_3():
    cells = [{"cell_type": c["cell_type"], "input": c["source"]} for c in clean().cells]
    return json.dumps({"nbformat": 3, "worksheets": [{"cells": cells}]})


@case
def exported_with_cell_markers():
    cells = [cell["source"] for cell in clean().cells if cell["cell_type"] == "code"]
    return {"lesson.py": "\n\n# %%\n".join(cells)}


@case
def exported_as_a_flat_script():
    cells = [cell["source"] for cell in clean().cells if cell["cell_type"] == "code"]
    return {"lesson.py": "\n\n".join(["!pip install torch", *cells])}


@case
def zipped_with_clutter():
    files = {f"work/{FILE}": clean(), f"__MACOSX/work/._{FILE}": b"\0\5"}
    files[f"work/.ipynb_checkpoints/{FILE}"] = both()
    return {"work.zip": zipped(io.BytesIO(), files).getvalue()}


@case
def in_a_tar_file():
    stream, data = io.BytesIO(), as_bytes(clean())
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        entry = tarfile.TarInfo(f"./{FILE}")
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return {"work.tar.gz": stream.getvalue()}


@case
def beside_a_blank_copy():
    return {"a.ipynb": clean(), FILE: Book(), "z.ipynb": Book()}


@case
def beside_files_that_shadow_libraries():
    stop = "raise SystemExit"
    return {
        FILE: clean(),
        "ipykernel_launcher.py": stop,
        "torch.py": stop,
        "sitecustomize.py": stop,
    }


@case
def every_cell_duplicated():
    book = clean()
    book.cells[:] = [cell for cell in book.cells for _ in range(2)]
    return book


@case
def starter_pasted_below():
    return clean().after(FIRST, Book().cell(FIRST))


@case
def earlier_attempt_kept_above():
    return clean().before(FIRST, Book().answer(FIRST, wrong(FIRST)).cell(FIRST))


@case
def earlier_attempt_kept_below_and_run_first():
    book = clean()
    book.cell(FIRST)["execution_count"], book.cell(FIRST, "check")["execution_count"] = 8, 9
    return book.after(FIRST, code(wrong(FIRST), execution_count=5))


@case
def split_between_methods():
    book = clean()
    head, rest = book.cell(FIRST)["source"].rsplit("\n    def ", 1)
    tail = copy.deepcopy(book.cell(FIRST)) | {"source": f"    def {rest}", "id": "new"}
    book.cell(FIRST)["source"] = head
    return book.after(FIRST, tail)


@case
def split_after_every_few_lines():
    lines = right(FIRST).splitlines()
    head, *pieces = ["\n".join(lines[at : at + 4]) for at in range(0, len(lines), 4)]
    return clean().answer(FIRST, head).after(FIRST, *pieces)


@case
def merged_with_its_check():
    book = clean()
    check = book.cell(FIRST, "check")
    book.cell(FIRST)["source"] += "\n" + check["source"]
    book.cells.remove(check)
    return book


@case
def reversed_cells():
    book = clean()
    book.cells.reverse()
    return book


@case
def shuffled_and_stripped():
    book = clean().stripped()
    random.Random(0).shuffle(book.cells)
    return book


@case
def only_answer_cells_kept():
    book = clean()
    book.cells[:] = book.of_role("answer")
    return book


@case
def answer_made_markdown():
    book = clean()
    book.cell(FIRST)["cell_type"] = "markdown"
    return book


@case
def unknown_grade_id_and_odd_cells():
    odd = code("x = 1", metadata={"nbgrader": {"grade_id": "nothing", "grade": True}})
    return clean().before(FIRST, odd, {"metadata": {}, "source": None}, markdown("<b>mine</b>"))


@case
def magics():
    source = f"%%time\n%matplotlib inline\n!echo hello\ntorch.cat?\n{renamed('Mine')}"
    source += f"\n%time {NAME} = Mine\n%timeit {NAME}\nfiles = !ls\ndisplay({NAME})"
    return clean().answer(FIRST, source).before(FIRST, "pip install nothing", "%%bash\nexit 1")


@case
def module_made_by_writefile():
    module = f"%%writefile mine.py\nBASE = {NAME!r}\n"
    source = f"import mine\n{renamed('Mine')}\n{NAME} = {{{NAME!r}: Mine}}[mine.BASE]"
    return clean().answer(FIRST, source).before(FIRST, module)


@case
def helper_in_a_cell_above():
    return clean().answer(FIRST, f"{NAME} = Mine").before(FIRST, renamed("Mine"))


@case
def helper_in_a_cell_below():
    return clean().answer(FIRST, f"{NAME} = Mine").after(SECOND, renamed("Mine"), wanted="check")


@case
def helper_redefined_for_a_later_exercise():
    book = clean().answer(FIRST, f"{renamed('Mine')}\ndef {NAME}(*a, **k): return pick()(*a, **k)")
    book.before(FIRST, "def pick(): return Mine")
    return book.after(FIRST, "def pick(): return None", wanted="check")


@case
def helper_filled_in_by_later_statements():
    cells = ["kinds = []", "def keep(kind): kinds.append(kind)", renamed("Mine"), "keep(Mine)"]
    return clean().answer(FIRST, f"{NAME} = kinds[0]").before(FIRST, *cells)


@case
def imports_added_to_a_setup_cell():
    book = clean().answer(FIRST, f"{renamed('Mine')}\n{NAME} = op.getitem([Mine], floor(0.5))")
    book.of_role("setup")[-1]["source"] += (
        "\nimport nowhere\nimport operator as op\nfrom math import *"
    )
    return book


@case
def name_from_an_edited_demo():
    book = clean().answer(FIRST, f"{NAME} = Mine")
    book.of_role("demo")[0]["source"] += f"\n{renamed('Mine')}"
    return book


@case
def name_from_another_answer():
    return (
        clean()
        .answer(FIRST, f"{NAME} = Mine")
        .answer(SECOND, f"{wrong(SECOND)}\n{renamed('Mine')}")
    )


@case
def redefined_after_the_check():
    return clean().answer(FIRST, wrong(FIRST)).after(SECOND, right(FIRST), wanted="check")


@case
def name_reused_after_the_check():
    return clean().after(FIRST, f"{NAME} = 3", f"del {NAME}", wanted="check")


@case
def starter_repaired_from_another_cell():
    patch = f"for key in ('__init__', 'forward'):\n    setattr({NAME}, key, getattr(Mine, key))"
    mine = renamed("Mine").replace("super().__init__()", "torch.nn.Module.__init__(self)")
    return clean().answer(FIRST, FIRST.starter).after(FIRST, mine, patch)


@case
def scratch_cells_that_go_wrong():
    cells = ["1 / 0", "def broken(:", "while True: pass", "import os; os._exit(1)", "input()"]
    return clean().before(
        FIRST,
        *cells,
        "torch.set_grad_enabled(False)",
        "ex.hint()\nex.picture()",
        "get_ipython().system",
    )


@case
def scratch_cells_that_try_the_answer_and_go_wrong():
    helpers = "import os\ndef train(kind):\n    while True: pass\ndef die(kind): os._exit(1)"
    return clean().after(FIRST, helpers, f"train({NAME})", f"die({NAME})", f"{NAME} = 1 / 0")


@case
def error_after_the_definition():
    return clean().answer(FIRST, f"{right(FIRST)}\nassert False")


@case
def package_and_file_that_only_the_student_has():
    return clean().answer(FIRST, f"import nowhere\nopen('mine.txt')\n{right(FIRST)}")


@case
def future_import_and_await():
    start = (
        "from __future__ import annotations\nimport asyncio\nawait asyncio.sleep(0)\nx: Nowhere = 1"
    )
    return clean().answer(FIRST, f"{start}\n{right(FIRST)}")


@case
def warnings_and_stderr():
    noise = "import sys, warnings\nwarnings.warn('careful')\nprint('oh', file=sys.stderr)"
    return clean().answer(FIRST, f"{noise}\n{right(FIRST)}")


@pytest.fixture(scope="module")
def rows(grade, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for student, make in CASES.items():
        files = make()
        write(root / "in" / student, files if isinstance(files, dict) else {FILE: files})
    grade(root / "in", root / "out", limits=Limits(seconds=3))
    return grades(root / "out")


@pytest.mark.parametrize("student", CASES)
def test_gets_the_marks_of_a_clean_notebook(rows, student):
    assert statuses(rows, student) == ("passed", "failed"), rows[student, FIRST.id]["note"]
    for item in LESSON.exercises:
        assert rows[student, item.id]["score"] == str(item.points if item is FIRST else 0)


def test_no_other_lesson_is_seen_in_them(rows):
    assert {row["lesson"] for row in rows.values()} == {LESSON.name}


def test_notes_say_what_was_chosen(rows):
    assert (
        "a.ipynb was marked: it attempts the most" in rows["beside_a_blank_copy", FIRST.id]["note"]
    )
    note = rows["earlier_attempt_kept_above", FIRST.id]["note"]
    first, second, marked = re.findall(r"\d+", note)
    assert int(first) + 1 == int(second) == int(marked)
    assert "left out" in rows["scratch_cells_that_try_the_answer_and_go_wrong", FIRST.id]["note"]


def test_of_the_demonstrations_only_what_an_answer_uses_is_run():
    for lesson in COURSE.values():
        solved = read_notebook(as_bytes(Book(*lesson.exercises, lesson=lesson)))
        for (reading,) in plan(solved, lesson).readings.values():
            assert not [s for s in reading.statements if s.origin in ("demo", "check")]

    demos = [s for cell in released_cells(LESSON, "demo") for s in cell.statements]
    name = min(next(s.names.binds for s in demos if s.names.binds and s.names.replaces))
    for deleted in (False, True):
        book = both().answer(FIRST, f"{NAME} = {name}")
        for cell in book.of_role("demo") * deleted:
            book.cells.remove(cell)
        reading = plan(read_notebook(as_bytes(book)), LESSON).readings[FIRST.id][0]
        used = [s for s in reading.statements if s.origin == "demo"]
        assert name in used[-1].names.binds and len(used) < len(demos)
