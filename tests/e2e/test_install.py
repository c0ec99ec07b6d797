"""Installation outside the checkout. The git URL installs the latest commit."""

import json
import subprocess
import sys

import pytest

from tests.e2e.test_demo import SMALL_STUDY_OPTIONS
from tests.support.process_cluster import REPOSITORY_ROOT, make_environment


def build_wheel(output_directory):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", output_directory, REPOSITORY_ROOT], check=True
    )
    return next(output_directory.glob("*.whl"))


def create_environment(directory, package):
    """Install `package` in a new virtual environment, and return its `bin` directory."""
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    constraints = REPOSITORY_ROOT / "constraints.txt"
    subprocess.run([directory / "bin" / "pip", "install", "-q", "-c", constraints, package], check=True)
    return directory / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_demo_runs_from_fresh_install(tmp_path, origin):
    package = build_wheel(tmp_path) if origin == "wheel" else f"git+{REPOSITORY_ROOT.as_uri()}"
    bin_directory = create_environment(tmp_path / "venv", package)
    demo = [bin_directory / "attune", "demo", *SMALL_STUDY_OPTIONS, "--json"]
    result = subprocess.run(demo, cwd=tmp_path, env=make_environment(), stdout=subprocess.PIPE, check=True)
    assert min(site["after"] for site in json.loads(result.stdout)["sites"]) > 0.7
