"""The course as a static site: the learner's notebooks, executed, through nbconvert."""

import base64
import re
import tempfile
from html import escape
from pathlib import Path

from bs4 import BeautifulSoup
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from autograder.course.notebooks import IMPORT_GUARD, learner_notebook, lesson_table
from dp_lessons.lessons import all_lessons
from dp_lessons.sources import source_folder

TITLE = "Why PyTorch models break on several GPUs"

HOME = f"""\
# {TITLE}

Your model works. You move it to several GPUs, and it crashes, hangs or quietly learns the wrong
thing. These lessons reproduce each way that happens under DataParallel, DDP and FSDP, look inside,
and have you fix it.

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
{%- block data_png scoped -%}
{%- set alt = cell.metadata.dp_lessons.alt or output | get_metadata('alt', 'image/png') or '' -%}
{{ super() | replace('<img ', '<img alt="' ~ alt | escape_html ~ '" ') }}
{%- endblock -%}
{%- block extra_css -%}
<style>
  main, nav { max-width: 62em; margin: auto; }
  nav { padding: .8em 1em; font-family: var(--jp-content-font-family); }
  nav a { color: var(--jp-content-link-color); margin-right: 1.5em; }
  .jp-InputArea-editor { overflow-x: auto !important; }
  .jp-RenderedHTMLCommon table { table-layout: auto; }
  .jp-RenderedMarkdown pre { margin: 1em 2em; overflow-x: auto; white-space: pre; }
  .jp-RenderedHTMLCommon :not(pre) > code { overflow-wrap: anywhere; }
  .jp-OutputArea-output pre { word-break: normal; overflow-wrap: anywhere; }
  .enlarge { cursor: zoom-in; }
  .enlarge img { max-width: 100% !important; height: auto; }
  @media (max-width: 40em) {
    body.jp-Notebook, .jp-Notebook .jp-Cell { padding-left: 2px; padding-right: 2px; }
    .jp-Collapser, .jp-InputPrompt, .jp-OutputPrompt { display: none !important; }
    .jp-RenderedMarkdown pre { margin: 1em 0; }
    .stacked thead { display: none; }
    .stacked tr, .jp-RenderedHTMLCommon .stacked td { display: block; max-width: none; }
    .stacked td[data-label]::before { content: attr(data-label) ": "; font-weight: bold; }
  }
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
    pages = {name: _for_reading(notebook) for name, notebook in executed.items()}
    for name, text in [("index", HOME + lesson_table(".html")), ("symptoms", symptoms)]:
        pages[name] = new_notebook(cells=[new_markdown_cell(text)])
    exporter = HTMLExporter(
        raw_template=TEMPLATE, exclude_input_prompt=True, exclude_output_prompt=True
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, notebook in pages.items():
        title = escape(notebook.cells[0].source.partition("\n")[0].removeprefix("# "))
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})
        soup = BeautifulSoup(page, "html.parser")
        _link_pages(soup)
        _link_figures(soup, folder, name)
        _label_wide_tables(soup)
        (folder / f"{name}.html").write_text(str(soup), encoding="utf-8")


def _for_reading(notebook: NotebookNode) -> NotebookNode:
    """A reader cannot run a check, and has no use for installation advice."""
    cells = []
    for cell in notebook.cells:
        about = cell.metadata.dp_lessons
        if about.role != "check" and "only" not in about:
            is_guard = cell.source == IMPORT_GUARD
            cells.append(new_code_cell("import dp_lessons") if is_guard else cell)
    return new_notebook(cells=cells, metadata=notebook.metadata)


def _link_pages(soup: BeautifulSoup) -> None:
    for link in soup.select("a[href]"):
        link["href"] = re.sub(r"^(?:\.\./notebooks/)?(\w+)\.ipynb", r"\1.html", str(link["href"]))


def _link_figures(soup: BeautifulSoup, folder: Path, page: str) -> None:
    """Each figure gets a file and links to it, so that the browser can enlarge it."""
    for number, image in enumerate(soup.select('img[src^="data:image/png"]'), 1):
        name = f"{page}-{number}.png"
        (folder / name).write_bytes(base64.b64decode(str(image["src"]).partition(",")[2]))
        image["src"] = name
        image.wrap(soup.new_tag("a", attrs={"href": name, "class": "enlarge", "title": "Enlarge"}))


def _label_wide_tables(soup: BeautifulSoup) -> None:
    """On a phone, each row of a wide table becomes a block of labelled lines."""
    for table in soup.select(".jp-RenderedMarkdown table"):
        labels = [heading.get_text() for heading in table.select("th")]
        if len(labels) > 2:
            table["class"] = "stacked"
            for row in table.select("tbody tr"):
                for label, cell in zip(labels, row.select("td"), strict=True):
                    if label:
                        cell["data-label"] = label
