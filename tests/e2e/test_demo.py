import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.browser import assert_opens_cleanly
from tests.support.process_cluster import has_exited, make_environment, run_command, wait_until

SMALL_STUDY_OPTIONS = [
    "--voxel-size",
    "8",
    "--source-scans",
    "80",
    "--site-scans",
    "32",
    "--test-scans",
    "40",
]


def find_processes_using(directory):
    return [
        p for p in psutil.process_iter(["cmdline"]) if str(directory) in " ".join(p.info["cmdline"] or ())
    ]


def test_demo_improves_site_accuracy_and_stops_all_processes(tmp_path):
    result = json.loads(
        run_command(
            "attune_server", "demo", "--out", tmp_path / "demo", *SMALL_STUDY_OPTIONS, "--json"
        ).stdout
    )
    assert [(site["name"], site["state"]) for site in result["sites"]] == [
        (name, "delivered") for name in ("north", "east", "west")
    ]
    assert [(site["protection"]["kind"], site["privacy"]["epsilon_budget"]) for site in result["sites"]] == [
        ("noise", 8)
    ] * 3
    assert result["gain"] > 0.03
    assert min(site["after"] for site in result["sites"]) > 0.7
    assert "are simulated" in (tmp_path / "demo" / "report.html").read_text()
    assert_opens_cleanly(tmp_path / "demo" / "report.html")
    assert not find_processes_using(tmp_path)
    for name in ("north", "east", "west"):
        assert "diagnosis" not in (tmp_path / "demo" / "study" / name / "participants.tsv").read_text()
    assert (
        "already exists"
        in run_command("attune_server", "demo", "--out", tmp_path / "demo", expected_exit_code=1).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_demo_stops_all_processes(tmp_path, signal_number):
    command = [
        sys.executable,
        "-m",
        "attune_server",
        "demo",
        "--out",
        tmp_path,
        *SMALL_STUDY_OPTIONS,
        "--test-scans",
        "1",
    ]
    # A shell's background job starts with SIGINT ignored; a terminal's does not.
    demo = psutil.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        env=make_environment(),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert any(text.startswith("3/4") for text in demo.stderr)
        children = demo.children(recursive=True)
        assert len(children) >= 5
    finally:
        demo.send_signal(signal_number)
    assert "Traceback" not in demo.stderr.read()
    assert demo.wait(60) == 130
    wait_until(lambda: all(map(has_exited, children)))
