"""`dp-grade formgrader` in a real browser."""

import signal
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser import CHROMIUM, QUIET, jupyter_server, needs_chromium
from tests.grading.handins import COURSE, solving

BUFFERS = COURSE["02_lost_buffers"]
RULES = "late_penalty_per_day = 0.1\n[lessons.02]\ndue = 2027-02-01T23:59:00"


@needs_chromium
@pytest.mark.skipif(sys.platform == "win32", reason="uses signals")
@pytest.mark.slow
def test_it_shows_the_reports_state_runs_no_code_and_its_marks_are_published(term, monkeypatch):
    monkeypatch.chdir(term.home)
    (term.home / "course.toml").write_text(RULES)
    held = solving(1, BUFFERS).before(BUFFERS.exercises[0], "import autograder  # <b>")
    files = {"submitted/late/02/w.ipynb": solving(3, BUFFERS), "submitted/held/02/w.ipynb": held}
    term.grade(files | {"submitted/late/02/timestamp.txt": "2027-02-03 12:00:00 UTC"})
    command = [sys.executable, "-m", "autograder", "formgrader", "--out", "out", "--"]

    with jupyter_server(command, term.home) as (server, url), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(f"{url}/?token=test")
        page.get_by_role("link", name="Lost buffers").click()
        page.get_by_role("link", name="Show names").click()
        expect(page.locator("tr", has_text="held")).to_contain_text("import autograder # <b>")
        expect(page.locator("tr", has_text="late")).to_contain_text("penalty of 1.2 (20%)")

        page.get_by_role("link", name="late").click()
        expect(page.locator("#state")).to_contain_text("4.8 of 10 points")
        expect(page.locator("input.score").nth(2)).to_have_attribute("placeholder", "3")
        page.get_by_role("button", name="No credit").nth(2).click()
        expect(page.locator("#state")).to_contain_text("2.4 of 10 points")

        for link in page.locator("a[href]:not(.anchor-link)").all():
            assert page.request.get(url + link.get_attribute("href")).ok
        runs_code = ["/api/kernels", "/api/sessions", "/api/terminals", "/api/contents", "/lab"]
        runs_code.append(f"/formgrader/api/submission/{BUFFERS.name}/late/autograde")
        assert {page.request.get(url + path).status for path in runs_code} == {404}

        server.send_signal(signal.SIGINT)
        assert server.wait(120) == 0
    said = (term.home / "server.log").read_text()
    assert "Lowered for late: 02_lost_buffers from 4.8 to 2.4" in said and "Traceback" not in said
    assert term.totals() == {"held": 0, "late": 2.4}
