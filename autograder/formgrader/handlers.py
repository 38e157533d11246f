"""Formgrader's own page for marking one notebook, and lists that show the report's results."""

from collections.abc import Callable
from typing import Any

from nbgrader.api import MissingEntry
from nbgrader.server_extensions.formgrader import apihandlers as stock_api
from nbgrader.server_extensions.formgrader import handlers as stock_pages
from nbgrader.server_extensions.formgrader.base import BaseHandler
from tornado import web

from autograder.results.compute import Results
from autograder.results.pages import templates
from autograder.results.scores import LessonScore, Sheet
from autograder.store.facts import number

ReadResults = Callable[[], Results]  # computes them afresh, with the latest manual marks

# The rest of Formgrader releases, collects and autogrades, or edits what the course file owns.
_KEPT = (
    *(stock_pages.SubmissionHandler, stock_pages.SubmissionNavigationHandler),
    *(stock_api.GradeCollectionHandler, stock_api.GradeHandler, stock_api.FlagSubmissionHandler),
    *(stock_api.CommentCollectionHandler, stock_api.CommentHandler, web.StaticFileHandler),
)


def routes() -> list[tuple[Any, ...]]:
    stock = [*stock_pages.default_handlers, *stock_api.default_handlers]
    return [
        (r"/formgrader/gradebook/?", _Lessons),
        (r"/formgrader/gradebook/([^/]+)(?:/[^/]+)?/?", _Submissions),
        (r"/formgrader/api/state/([^/]+)", _State),
        (r"/formgrader/static/(.*)", web.StaticFileHandler, {"path": stock_pages.static_path}),
        *(route for route in stock if route[1] in _KEPT),
        (r"/formgrader(?:/[a-z_]*)?/?", _ToTheLessons),
    ]


def state_of(sheet: Sheet, score: LessonScore, results: Results) -> list[str]:
    """What the report says of one notebook, beyond its points."""
    name, lines = score.lesson.name, []
    if score.late.days:
        lines.append(score.timing)
    for item in results.todo:
        if item.student == sheet.student.key and name in item.lessons:
            where = "" if item.where == name else f"{item.where}: "
            lines += [f"{where}{item.reason}", *item.evidence]
    return lines


class _ResultsHandler(BaseHandler):
    def results(self) -> Results:
        return self.settings["dp_read_results"]()

    def show(self, template: str, **values: Any) -> None:
        home = f"{self.base_url}/formgrader"
        self.write(templates().get_template(template).render(home=home, **values))


class _ToTheLessons(BaseHandler):
    @web.authenticated
    def get(self) -> None:
        self.redirect(f"{self.base_url}/formgrader/gradebook")


class _Lessons(_ResultsHandler):
    @web.authenticated
    def get(self) -> None:
        results = self.results()
        rows = []
        for lesson in results.lessons:
            scores = [sheet.lessons[lesson.name] for sheet in results.sheets]
            handed_in = [score for score in scores if score.place is not None]
            waiting = {item.student for item in results.todo if lesson.name in item.lessons}
            rows.append({"lesson": lesson, "handed_in": len(handed_in), "waiting": len(waiting)})
        self.show("formgrader_lessons.html", rows=rows)


class _Submissions(_ResultsHandler):
    @web.authenticated
    def get(self, name: str) -> None:
        results = self.results()
        lesson = next((each for each in results.lessons if each.name == name), None)
        if lesson is None:
            raise web.HTTPError(404)
        sheets = {sheet.student.safe_id: sheet for sheet in results.sheets}
        rows = []
        for submission in self.api.get_notebook_submissions(name, name):
            if sheet := sheets.get(submission["student"]):
                score = sheet.lessons[name]
                state = state_of(sheet, score, results)
                rows.append(submission | {"sheet": sheet, "result": score, "state": state})
        shows_names = self.get_argument("names", None) is not None
        self.show("formgrader_submissions.html", lesson=lesson, rows=rows, names=shows_names)


class _State(_ResultsHandler):
    @web.authenticated
    def get(self, submission_id: str) -> None:
        try:
            submission = self.gradebook.find_submission_notebook_by_id(submission_id)
        except MissingEntry:
            raise web.HTTPError(404) from None
        results, name = self.results(), submission.notebook.name
        lines = ["This work does not count: it has been forgotten, or its lesson has."]
        for sheet in results.sheets:
            if sheet.student.safe_id == submission.student.id and name in sheet.lessons:
                score = sheet.lessons[name]
                total = f"{number(score.points)} of {score.lesson.points} points"
                if score.pending:
                    total += f", with {score.pending} still to be marked"
                lines = [f"{total}.", *state_of(sheet, score, results)]
        self.write({"lines": lines})
