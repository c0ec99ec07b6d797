"""Runs the guides' commands, with each host in its own network namespace and each site behind a firewall."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.process_cluster import (
    REPOSITORY_ROOT,
    is_in_own_namespace,
    make_environment,
    require_programs,
    wait_until,
)

DEFAULT_DENY_RULESET = """
table inet filter {
    chain input { type filter hook input priority 0; policy drop; iif lo accept; ct state established accept; }
    chain output { type filter hook output priority 0; policy drop; oif lo accept; }
}
"""


def run_shell(line, **options):
    return subprocess.run(line, shell=True, check=True, text=True, **options)


def read_shell_blocks(page):
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    return [block.splitlines() for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)]


class Host:
    def __init__(self, name, address, directory, daemons):
        self.name, self.directory, self._daemons = name, directory / name, daemons
        self.directory.mkdir()
        run_shell(
            f"ip netns add {name} && ip link add {name} type veth peer name eth0 netns {name}"
            f" && ip link set {name} master wan up && ip -n {name} address add {address}/24 dev eth0"
            f" && ip -n {name} link set eth0 up && ip -n {name} link set lo up"
        )

    def run_commands(self, *lines):
        variables = {key: value for key, value in make_environment().items() if not key.startswith("ATTUNE")}
        variables |= {"HOME": str(self.directory), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
        options = {"cwd": self.directory, "env": variables, "text": True}
        for line in lines:
            command = ["ip", "netns", "exec", self.name, "sh", "-c", f"exec {line}"]
            if line in ("attune serve", "attune-site run"):
                self._daemons.append(subprocess.Popen(command, **options))
                status_command = [*command[:-1], f"{line.split()[0]} status"]
                wait_until(lambda command=status_command: not subprocess.run(command, **options).returncode)
            else:
                result = subprocess.run(command, capture_output=True, timeout=300, **options)
                assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        return None if line in ("attune serve", "attune-site run") else result.stdout


@pytest.mark.slow
def test_guide_commands_complete_round_without_inbound_connections(request, tmp_path, study):
    require_programs("ip", "nft")
    if not is_in_own_namespace(request, "-rmn"):
        return
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n192.0.2.10 attune.example.org\n")
    run_shell(
        f"mount -t tmpfs none /run && mount -t tmpfs none /srv && mount --bind {tmp_path}/hosts /etc/hosts"
    )
    run_shell("ip link add wan type bridge && ip link set wan up && mkdir /srv/study /srv/mri")
    links = {"study/base.attune": study.model, "study/source": study.source, "mri/reviewed": study.source}
    for link_path, content in (links | {"mri/bids": study.north, "mri/new": study.south}).items():
        Path("/srv", link_path).symlink_to(content)

    initialize, invite, run_round, back_up = read_shell_blocks("coordinators.md")
    firewall, join, inspect, predict = read_shell_blocks("operators.md")
    daemons = []
    try:
        coordinator = Host("coordinator", "192.0.2.10", tmp_path, daemons)
        coordinator.run_commands(*initialize, *invite)
        sites = [
            Host(name, f"192.0.2.{n}", tmp_path, daemons)
            for n, name in enumerate(["st-marys", "riverside"], 21)
        ]
        for site in sites:
            shutil.move(coordinator.directory / f"{site.name}.invite", site.directory / "st-marys.invite")
            run_shell(f"ip netns exec {site.name} nft -f -", input=DEFAULT_DENY_RULESET)
        with pytest.raises(AssertionError, match="Cannot reach the coordinator"):
            sites[0].run_commands(join[0])
        for site in sites:
            site.run_commands(*firewall, *join)
        sites[0].run_commands(*inspect)
        assert coordinator.run_commands(*run_round).count("delivered") == 2
        sites[0].run_commands(*predict)
        assert len((sites[0].directory / "predictions.csv").read_text().splitlines()) == 33
        assert "riverside, st-marys" in coordinator.run_commands(*back_up)
    finally:
        for daemon in daemons:
            daemon.send_signal(signal.SIGTERM)
    assert [daemon.wait() for daemon in daemons] == [0, 0, 0]
