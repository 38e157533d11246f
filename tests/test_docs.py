"""The docs' links lead somewhere, and the API page's example runs."""

import re
from pathlib import Path

import pytest

from dp_lessons import fixes

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "course/source/symptoms.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda p: p.name,
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_lists_every_fix_and_its_example_runs():
    assert [name for name in fixes.__all__ if f"`{name}(" not in API] == []
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", API, re.S)[1], namespace)
    assert namespace["out"].shape == (12, 4)
