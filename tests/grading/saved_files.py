"""Ways to save and hand in `clean()`. Each gives a notebook, or a student's files by name."""

import io
import json
import re
import tarfile

from tests.grading.handins import (
    FILE,
    FIRST,
    LESSON,
    OTHER,
    SECOND,
    Book,
    as_bytes,
    both,
    clean,
    code,
    right,
    wrong,
    zipped,
)

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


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
def beside_a_copy_that_reset_set_aside():
    return {FILE: clean(), f"old/{LESSON.name}.1.ipynb": Book(*LESSON.exercises)}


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
