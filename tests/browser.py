"""Headless Chromium, and a server of ours for it to visit."""

import contextlib
import os
import shutil
import socket
import time

import psutil
import pytest

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

needs_chromium = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH"
)


@contextlib.contextmanager
def jupyter_server(command, folder, config=""):
    """Yields the process and its address. It has no settings of the user's."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "config").mkdir()
    (folder / "config" / "jupyter_server_config.py").write_text(config)
    settings = {"JUPYTER_TOKEN": "test", "JUPYTER_CONFIG_DIR": str(folder / "config")}
    with (folder / "server.log").open("w") as log:
        server = psutil.Popen(
            [*command, "--no-browser", f"--port={port}"],
            cwd=folder,
            env=os.environ | settings,
            stdout=log,
            stderr=log,
        )
    try:
        while server.poll() is None and not _listening(port):
            time.sleep(0.2)
        assert _listening(port), (folder / "server.log").read_text()
        yield server, f"http://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def _listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
