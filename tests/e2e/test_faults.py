"""The fault matrix. To run all of it: pytest tests/e2e/test_faults.py -m "slow or not slow"

After each fault, a restart must be enough for the round to complete, with the same model id as a round
without faults that has the same noise, and with one update and one charge. During the fault,
the site's previous model must stay intact.
"""

import signal
import subprocess
import time
from contextlib import suppress

import pytest

from tests.support.fault_scenario import FaultScenario
from tests.support.process_cluster import ProcessCluster, is_in_own_namespace, require_programs, wait_until

TARGETS = ["coordinator", "superlink", "site", "supernode"]
PHASES = ["shipping", "adapting", "charged", "uploading", "refitting", "delivering", "checking"]
DEFAULT_CASES = [
    ("coordinator", "refitting"),
    ("superlink", "uploading"),
    ("site", "charged"),
    ("supernode", "shipping"),
]


@pytest.fixture(scope="module")
def single_thread():
    """Use one thread, as the daemons do, so that floating-point sums are identical."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory, study, single_thread):
    with ProcessCluster(tmp_path_factory.mktemp("faults"), study) as cluster:
        scenario = FaultScenario(cluster)
        for site in cluster.sites:
            site.start()
        yield scenario
        scenario.proxy.close()


@pytest.mark.parametrize(
    ("target", "phase"),
    [
        pytest.param(target, phase, marks=[] if (target, phase) in DEFAULT_CASES else pytest.mark.slow)
        for target in TARGETS
        for phase in PHASES
    ],
)
def test_round_completes_after_sigkill(scenario, target, phase):
    at_site = target in ("site", "supernode")
    daemon = scenario.site if at_site else scenario.cluster.coordinator
    # The gate on refits would block the healthy site too.
    scenario.start_round(phase, with_healthy_site=at_site and phase != "refitting")
    if target in ("coordinator", "site"):
        daemon.stop(signal.SIGKILL)
    else:
        daemon.get_flower_process().kill()
    scenario.assert_other_site_completes()
    scenario.clear_faults()
    if target in ("coordinator", "site"):
        daemon.start()
    scenario.assert_round_completes()


# The slow case outlasts Flower's upload session, which is 180 s.
@pytest.mark.parametrize("seconds", [1, pytest.param(190, marks=pytest.mark.slow)])
def test_round_completes_after_outage_during_upload(scenario, seconds):
    scenario.start_round("uploading", with_healthy_site=True)
    scenario.assert_other_site_completes()
    time.sleep(seconds)
    scenario.clear_faults()
    scenario.assert_round_completes()


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["adapting", "checking"])
def test_round_completes_after_worker_is_killed(scenario, phase):
    scenario.start_round(phase, with_healthy_site=False)
    scenario.site.get_worker_process().kill()
    scenario.clear_faults()
    scenario.assert_round_completes(expected_attempt=2)


@pytest.mark.slow
def test_site_keeps_adapting_during_long_outage(scenario):
    scenario.start_round("adapting", with_healthy_site=True)
    scenario.proxy.is_dropping = True
    scenario.site.open_gates()
    scenario.assert_other_site_completes()
    time.sleep(180)
    assert not scenario.cluster.get_job(scenario.site)["online"]
    assert scenario.site.get_status().job.phase == "adapted"
    scenario.clear_faults()
    scenario.assert_round_completes()


def fill_disk(directory):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


@pytest.mark.slow
def test_round_completes_after_full_disk(request, tmp_path, study, single_thread):
    if not is_in_own_namespace(request, "-rm"):
        return
    for name in ("coordinator", "north"):
        (tmp_path / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "small", tmp_path / name], check=True)
    with ProcessCluster(tmp_path, study) as cluster:
        scenario = FaultScenario(cluster)
        scenario.site.start()
        for daemon, phases in [
            (scenario.site, ["shipping", "adapting", "delivering", "checking"]),
            (cluster.coordinator, ["shipping", "uploading", "refitting", "checking"]),
        ]:
            for phase in phases:
                scenario.start_round(phase, with_healthy_site=False)
                log_offset = len(daemon.log_file.read_text())
                fill_disk(daemon.home.root)
                scenario.clear_faults()
                wait_until(
                    lambda log=daemon.log_file, log_offset=log_offset: any(
                        text in log.read_text()[log_offset:] for text in ("No space", "is full")
                    )
                )
                time.sleep(5)
                (daemon.home.root / "filler").unlink()
                scenario.assert_round_completes()


@pytest.mark.slow
def test_processes_connect_only_to_peers(request, tmp_path, study):
    """In a network namespace that has only loopback, where even a failed attempt shows in the trace."""
    require_programs("strace", "ip")
    if not is_in_own_namespace(request, "-rn"):
        return
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ProcessCluster(tmp_path, study, gated=False) as cluster:
        trace = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,sendto,sendmsg,sendmmsg",
            "-s",
            "0",
            "-o",
        ]
        cluster.coordinator.command_prefix = [*trace, tmp_path / "coordinator.trace"]
        cluster.start_coordinator()
        site = cluster.add_site("north", study.north)
        site.command_prefix = [*trace, tmp_path / "site.trace"]
        site.start()
        cluster.start_round(wait=True)
    connections = {
        name: [line for line in (tmp_path / f"{name}.trace").read_text().splitlines() if "AF_INET" in line]
        for name in ("coordinator", "site")
    }
    assert connections["coordinator"] == []
    assert {
        f'htons({cluster.port}), sin_addr=inet_addr("127.0.0.1")' in line for line in connections["site"]
    } == {True}
