"""The course as a static site: the learner's notebooks, executed, through nbconvert."""

import re
import tempfile
from html import escape
from pathlib import Path

from nbclient import NotebookClient
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from autograder.course.notebooks import IMPORT_GUARD, learner_notebook, lesson_table
from autograder.course.source import source_folder
from dp_lessons.lessons import all_lessons

TITLE = "Why PyTorch models break on several GPUs"

HOME = f"""\
# {TITLE}

Your model works, you wrap it in `nn.DataParallel`, and it crashes or quietly goes wrong. These
lessons reproduce each way that happens, look inside, and have you fix it.

**Came here with a traceback?** Start at the [index of symptoms](symptoms.html).

These pages show each lesson before any exercise is answered. To do the exercises, run `make lab`
in a clone of the course, or follow the README in your instructor's bundle. You need no GPU.

"""

# nbconvert's page would fetch MathJax, RequireJS and Mermaid, and the lessons use none of them.
TEMPLATE = """\
{%- extends 'lab/index.html.j2' -%}
{%- block html_head_js -%}{%- endblock -%}
{%- block html_head_js_mathjax -%}{%- endblock -%}
{%- block html_head_js_mermaidjs -%}{%- endblock -%}
{%- block extra_css -%}
<style>
  main, nav { max-width: 62em; margin: auto; }
  nav { padding: .8em 1em; font-family: var(--jp-content-font-family); }
  nav a { color: var(--jp-content-link-color); margin-right: 1.5em; }
  .jp-InputArea-editor { overflow-x: auto !important; }
  .jp-RenderedHTMLCommon table { table-layout: auto; }
  .jp-RenderedMarkdown pre { margin: 1em 2em; }
</style>
{%- endblock -%}
{%- block body_header -%}
<body class="jp-Notebook" data-jp-theme-light="true" data-jp-theme-name="JupyterLab Light">
<nav><a href="index.html">All lessons</a><a href="symptoms.html">From symptom to fix</a></nav>
<main>
{%- endblock -%}
"""


def build_site(folder: Path) -> None:
    write_site(folder, {lesson.name: execute(learner_notebook(lesson)) for lesson in all_lessons()})


def execute(notebook: NotebookNode) -> NotebookNode:
    """Run a notebook from top to bottom in a real kernel. A cell that raises stops it."""
    with tempfile.TemporaryDirectory() as scratch:
        return NotebookClient(
            notebook,
            timeout=300,
            resources={"metadata": {"path": scratch}},
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        ).execute()


def write_site(folder: Path, executed: dict[str, NotebookNode]) -> None:
    symptoms = (source_folder() / "symptoms.md").read_text(encoding="utf-8")
    pages = {name: _without_checks(notebook) for name, notebook in executed.items()}
    for name, text in [("index", HOME + lesson_table(".html")), ("symptoms", symptoms)]:
        pages[name] = new_notebook(cells=[new_markdown_cell(text)])
    exporter = HTMLExporter(
        raw_template=TEMPLATE, exclude_input_prompt=True, exclude_output_prompt=True
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, notebook in pages.items():
        title = escape(notebook.cells[0].source.partition("\n")[0].removeprefix("# "))
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})
        page = re.sub(r'href="(?:\.\./notebooks/)?(\w+)\.ipynb"', r'href="\1.html"', page)
        (folder / f"{name}.html").write_text(page, encoding="utf-8")


def _without_checks(notebook: NotebookNode) -> NotebookNode:
    """A reader cannot run a check, and has no use for installation advice."""
    cells = [
        new_code_cell("import dp_lessons") if cell.source == IMPORT_GUARD else cell
        for cell in notebook.cells
        if cell.metadata.dp_lessons.role != "check"
    ]
    return new_notebook(cells=cells, metadata=notebook.metadata)
