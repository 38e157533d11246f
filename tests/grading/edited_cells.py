"""Ways to edit `clean()` that leave its marks as they are."""

import copy
import random
import re

from tests.grading.handins import (
    FIRST,
    LESSON,
    SECOND,
    Book,
    clean,
    code,
    markdown,
    right,
    wrong,
)

NAME = FIRST.answer
DEMO_NAME = re.search(r"^(\w+) = ", "\n".join(LESSON.sources("demo")), re.M)[1]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def renamed(name):
    return re.sub(rf"\b{NAME}\b", name, right(FIRST))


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
    book = clean().before(FIRST, "pip install nothing", "%%bash\nexit 1")
    book.cell(FIRST)["source"] = source
    return book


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
def renamed_and_checked_under_that_name():
    return clean().answer(FIRST, renamed("Mine")).after(FIRST, "ex.check(Mine)", wanted="check")


@case
def answer_cell_that_plots_traces_and_loads_data():
    source = """
import matplotlib.pyplot as plt
(x,) = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=4)
dp_lessons.trace(torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda()), x.cuda())
plt.plot([1, 2])
plt.savefig("mine.png")
plt.show()
"""
    return clean().answer(FIRST, source + right(FIRST))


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


def starter_then(*cells):
    """The starter is left as it is, and `cells` turn it into the class `Mine`."""
    mine = renamed("Mine").replace("super().__init__()", "torch.nn.Module.__init__(self)")
    return clean().answer(FIRST, FIRST.starter).after(FIRST, mine, *cells)


@case
def patched_through_an_alias():
    return starter_then(
        f"kind = {NAME}", "kind.__init__, kind.forward = Mine.__init__, Mine.forward"
    )


@case
def patched_by_a_function():
    install = "def install(to):\n    to.__init__, to.forward = Mine.__init__, Mine.forward"
    return starter_then(install, f"install(to={NAME})")


@case
def bound_through_globals():
    return starter_then(f"def choose():\n    globals()[{NAME!r}] = Mine", "choose()")


@case
def checked_under_a_dotted_name():
    book = starter_then("import types\nhome = types.SimpleNamespace(kind=Mine)")
    book.cell(FIRST, "check")["source"] = f"dp_lessons.exercise({FIRST.id!r}).check(home.kind)"
    return book


@case
def module_written_into_a_new_folder_and_run():
    text = f"%%writefile src/mine.py\nimport torch\nfrom torch import Tensor, nn\n{right(FIRST)}"
    return clean().answer(FIRST, "%run src/mine.py").before(FIRST, "!mkdir src", text)


@case
def module_handed_in_beside_the_notebook():
    module = f"# Answer: {FIRST.id}\nimport torch\nfrom torch import Tensor, nn\n{right(FIRST)}"
    return {
        "w/x.ipynb": clean().answer(
            FIRST, f"from lib.mine import {NAME}\n{NAME} = eval(open('a.txt').read())"
        ),
        "w/a.txt": NAME,
        "w/lib/mine.py": module,
    }


@case
def a_demonstrations_variable_with_a_fallback():
    source = f"{renamed('Mine')}\ntry:\n    {DEMO_NAME}\nexcept NameError:\n    Mine = None"
    book = clean().answer(FIRST, f"{source}\n{NAME} = Mine")
    for cell in book.of_role("demo"):
        book.cells.remove(cell)
        book.before(FIRST, cell)
    return book


@case
def missing_package_used_in_the_answer_cell():
    return clean().answer(FIRST, f"plots.set_theme()\n{right(FIRST)}").before(FIRST, "import plots")


@case
def old_attempt_behind_a_failing_import():
    return clean().after(FIRST, f"import nowhere\n{wrong(FIRST)}")


@case
def old_attempts_switched_off():
    raw = {"cell_type": "raw", "metadata": {}, "source": f"# Answer: {FIRST.id}\n{wrong(FIRST)}"}
    return clean().after(FIRST, raw, f"%%script true\n{wrong(FIRST)}")


@case
def slow_experiment_after_the_definition(seconds=600):
    return clean().answer(FIRST, f"{right(FIRST)}\nimport time\ntime.sleep({seconds})")


@case
def a_first_attempt_that_hangs_its_check():
    hanging = f"def {NAME}(*args):\n    while True: pass"
    return clean().before(FIRST, hanging, f"dp_lessons.exercise({FIRST.id!r}).check({NAME})")


@case
def a_loader_with_a_worker():
    loader = "(x,) = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=4, num_workers=1)"
    return clean().answer(FIRST, f"{renamed('Mine')}\n{loader}\n{NAME} = [Mine][len(x) - 4]")


@case
def an_experiment_on_several_threads():
    return clean().before(
        FIRST, "torch.set_num_threads(2)\na = torch.randn(800, 800)\n(a @ a).sum()"
    )
