"""A Jupyter server with Formgrader's marking pages, and with no kernels, files or terminals."""

import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from nbconvert import HTMLExporter
from nbgrader.server_extensions.formgrader import handlers as stock_pages
from nbgrader.server_extensions.formgrader.formgrader import FormgradeExtension
from traitlets.config import Config

from autograder.formgrader.handlers import ReadResults, routes

_TEMPLATES = Path(__file__).with_name("templates")


class MarkingServer(ServerApp):
    default_services = ("auth", "security", "shutdown")  # type: ignore[assignment]

    def find_server_extensions(self) -> None:
        """Load none. JupyterLab and nbgrader's own have buttons that run a student's notebook."""
        self.jpserver_extensions = {}


def serve(out: Path, read_results: ReadResults, jupyter_options: Sequence[str]) -> None:
    """Run until the instructor stops the server."""
    defaults = {
        "default_url": "/formgrader/gradebook",
        "open_browser": True,
        "allow_root": True,  # nothing can be run through it
        "answer_yes": True,  # to "Shut down?" after Ctrl-C
    }
    # Jupyter replaces these, and Ctrl-C must work again once it has stopped.
    signal_handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    with contextlib.chdir(out):
        server = MarkingServer.instance(config=Config({"ServerApp": defaults}))
        server.initialize(list(jupyter_options))
        _add_formgrader(server, read_results)
        try:
            server.start()
        finally:
            for number, handler in signal_handlers.items():
                signal.signal(number, handler)


def _add_formgrader(server: Any, read_results: ReadResults) -> None:
    formgrader = FormgradeExtension(parent=server)
    formgrader.root_dir, formgrader.log = os.getcwd(), server.log
    formgrader.initialize([])
    formgrader.init_tornado_settings(server.web_app)
    settings = server.web_app.settings
    settings["dp_read_results"] = read_results
    settings["nbgrader_exporter"] = HTMLExporter(
        config=formgrader.config,
        extra_template_paths=[str(_TEMPLATES), stock_pages.template_path],
        template_file="submission.html.j2",
    )
    prefixed = [(url_path_join(settings["base_url"], path), *rest) for path, *rest in routes()]
    server.web_app.add_handlers(".*$", prefixed)
