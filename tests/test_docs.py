"""The docs' links lead somewhere, and the API page's example runs."""

import pkgutil
import re
from pathlib import Path

import pytest

from dp_lessons import fixes
from dp_lessons.gpus.torch_versions import NEWEST_TESTED, OLDEST

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [
        *sorted(ROOT.glob("[CR]*.md")),
        ROOT / "course/source/symptoms.md",
        *sorted(ROOT.glob("docs/*.md")),
    ],
    ids=lambda p: p.name,
)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor and target.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_range_of_torch_is_the_same_wherever_it_is_needed():
    for name, text in {
        "docs/installing.md": f"torch {OLDEST} to {NEWEST_TESTED}",
        "Makefile": f"TORCH_VERSIONS ?= {OLDEST}.0 {NEWEST_TESTED}.0\n",
        "pyproject.toml": f'"torch>={OLDEST}"',
        "environment.yml": f"pytorch>={OLDEST}\n",
    }.items():
        assert text in (ROOT / name).read_text(encoding="utf-8")


def test_the_api_page_lists_every_fix_and_its_example_runs(capsys):
    assert [name for name in fixes.__all__ if not re.search(rf"`{name}[(.]", API)] == []
    exec(re.search(r"```python\n(.*?)```", API, re.S)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", API, re.S)[1]


def test_the_architecture_page_maps_every_top_level_module():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    layout = page.partition("## Layout")[2].split("```")[1]
    grader, _, lessons = layout.partition("\ndp_lessons/")
    for package, text in (("autograder", grader), ("dp_lessons", lessons)):
        names = {module.name for module in pkgutil.iter_modules([ROOT / package])} - {"__main__"}
        assert names <= set(re.findall(r"(?m)^  (\w+)", text))
