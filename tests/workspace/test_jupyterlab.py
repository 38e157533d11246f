"""A learner's first minutes, in real JupyterLab and headless Chromium."""

import sys

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import dp_lessons
from tests.browser import CHROMIUM, QUIET, jupyter_server, needs_chromium

CONFIG = """
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
c.LabApp.expose_app_in_browser = True
"""


@pytest.fixture
def lab(tmp_path):
    """`dp-lessons start` in an empty folder."""
    with jupyter_server([sys.executable, "-m", "dp_lessons", "start"], tmp_path, CONFIG) as (
        _,
        url,
    ):
        yield f"{url}/?token=test"


@needs_chromium
@pytest.mark.slow
def test_open_a_lesson_fail_a_check_and_fix_it(lab, tmp_path):
    ex = dp_lessons.exercise("lost-buffers/in-place")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        # Tall, because JupyterLab draws only the cells that are in view.
        page = browser.new_page(viewport={"width": 1300, "height": 9000})
        page.set_default_timeout(90_000)
        page.goto(lab)
        page.get_by_role("link", name="Lost buffers").click()
        notebook = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden)")
        answer = notebook.locator(".jp-CodeCell", has_text=f"# Answer: {ex.id}")
        check = notebook.locator(".jp-CodeCell", has_text=f'exercise("{ex.id}")')
        expect(answer).to_be_visible()
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")

        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
        expect(notebook.locator(".dp-lessons", has_text="Not attempted")).to_have_count(4)
        expect(notebook.locator(".jp-OutputArea img")).to_have_count(3)

        page.set_viewport_size({"width": 800, "height": 9000})
        trace = notebook.locator('.jp-OutputArea img[width="800"]').first
        page.wait_for_function("jupyterapp.shell.currentWidget.node.clientWidth < 600")
        expect(trace.locator("..")).to_have_css("overflow-x", "auto")
        expect(trace).to_have_js_property("clientWidth", 800)
        page.set_viewport_size({"width": 1300, "height": 9000})

        def submit(source):
            answer.locator(".cm-content").fill(f"# Answer: {ex.id}\n{source}")
            page.keyboard.press("Shift+Enter")
            check.locator(".cm-content").click()
            page.keyboard.press("Shift+Enter")

        submit(ex.reference().replace("lerp_", "lerp"))
        expect(check).to_contain_text("Not yet: running_mean was [0, 0, 0]")
        check.get_by_text("Hint 1").click()
        expect(check.get_by_text("Which of the six lines")).to_be_visible()
        page.screenshot(path=tmp_path / "failed.png")
        submit(ex.reference())
        expect(check).to_contain_text("Passed: your answer holds on 1, 2, 3 and 4 GPUs")
        page.evaluate("jupyterapp.commands.execute('docmanager:save')")

        page.evaluate("jupyterapp.commands.execute('terminal:create-new').then(() => 0)")
        page.locator(".xterm").click()
        page.keyboard.type("dp-lessons --help > found.txt; echo $? > status.txt\n", delay=20)
        status = tmp_path / "work" / "status.txt"
        for _ in range(600):
            if status.exists() and status.read_text():
                break
            page.wait_for_timeout(100)
        assert status.read_text() == "0\n"
        browser.close()

    saved = nbformat.read(tmp_path / "work" / "02_lost_buffers.ipynb", as_version=4)
    assert any("running_mean.lerp_(" in cell.source for cell in saved.cells)
    assert dp_lessons.status(tmp_path / "work").standings[2].earned == ex.points
