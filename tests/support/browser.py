"""Rendering of pages in headless Chromium."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.process_cluster import require_programs


def open_in_chromium(page):
    """Return the rendered DOM and the console messages, which include every blocked request."""
    require_programs("chromium")
    profile = tempfile.mkdtemp(dir=Path(os.environ["ATTUNE_CACHE"]).parent)
    command = ["chromium", "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    command += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={profile}"]
    command += ["--enable-logging=stderr", "--dump-dom", page.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return result.stdout, [entry for entry in result.stderr.splitlines() if ":CONSOLE" in entry]


def assert_opens_cleanly(page):
    dom, console = open_in_chromium(page)
    assert "not a medical device" in dom
    assert not console
