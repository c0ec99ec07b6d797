"""The Dockerfile's commands, run without Docker in a temporary directory."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from attune.utils.sockets import find_free_port
from tests.support.process_cluster import REPOSITORY_ROOT, require_programs, wait_until


def read_instructions(keyword):
    text = (REPOSITORY_ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (?:--\S+ +)*(.*)", text, re.MULTILINE)


def copy_context(directory):
    for name in re.findall(
        r"^!(.*)", (REPOSITORY_ROOT / "deploy" / "Dockerfile.dockerignore").read_text(), re.MULTILINE
    ):
        if (REPOSITORY_ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (REPOSITORY_ROOT / name).is_dir() else shutil.copy)(
                REPOSITORY_ROOT / name, directory / name
            )


@pytest.mark.slow
def test_image_installs_offline_and_completes_round(tmp_path, study):
    require_programs("unshare")
    copy_context(tmp_path / "src")
    collect, install, _ = (
        re.sub(r"(?<= )/(?=src|wheels|opt)", f"{tmp_path}/", run) for run in read_instructions("RUN")
    )
    system_path = f"{Path(sys.base_prefix, 'bin')}:/usr/bin:/bin"
    build_environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(
        ["sh", "-c", collect], env=build_environment | {"PATH": system_path, "TORCH_INDEX": ""}, check=True
    )
    shutil.rmtree(tmp_path / "src")

    home = tmp_path / "var"
    home.mkdir()
    environment = {
        "PATH": f"{tmp_path}/opt/attune/bin:{system_path}",
        "HOME": str(home),
        "PIP_CONFIG_FILE": os.devnull,
    }
    subprocess.run(["unshare", "-rn", "sh", "-c", install], env=environment, check=True)
    shutil.rmtree(tmp_path / "wheels")

    def run_shell(command):
        return subprocess.run(command, shell=True, env=environment, cwd=home).returncode

    environment |= {"ATTUNE_METRICS": "off", "ATTUNE_SITE_METRICS": "off", "OMP_NUM_THREADS": "1"}
    health_check = read_instructions("HEALTHCHECK")[0].removeprefix("CMD ")
    assert run_shell(f"attune init --address 127.0.0.1:{find_free_port()}") == 0
    assert run_shell(health_check) == 1
    daemons = [subprocess.Popen(json.loads(read_instructions("CMD")[0]), env=environment, cwd=home)]
    try:
        wait_until(lambda: run_shell(health_check) == 0)
        assert (
            run_shell(f"attune site add north --out invite && attune-site join invite --data {study.north}")
            == 0
        )
        daemons.append(subprocess.Popen(["attune-site", "run"], env=environment, cwd=home))
        assert (
            run_shell(
                f"attune round start {study.model} --source {study.source} && attune report --out r.html"
            )
            == 0
        )
        assert run_shell("attune-site predict --out p.csv") == 0
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(tmp_path / "opt")
