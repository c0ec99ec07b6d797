"""Time and memory of the federation, with real daemons on loopback and simulated scans.

python -m benchmarks.federation overhead     three sites, default preset: private rounds, reports and erasure
python -m benchmarks.federation scale 5 50   tiny models: the coordinator's time and memory
python -m benchmarks.federation faults       how much one site's fault delays another
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from attune.service.logging_setup import LogFormat
from attune.utils.clock import get_utc_now
from attune_server.context import CoordinatorContext
from attune_server.sites import registry as site_registry
from attune_site import daemon
from attune_site.connection import enrollment
from attune_site.state_directory import SiteDirectory
from tests.support.fault_scenario import FaultScenario
from tests.support.in_process_site import update_site_config
from tests.support.process_cluster import ProcessCluster, run_command, wait_until
from tests.support.simulated_study import get_tiny_study

_MAX_CONCURRENT_DAEMONS = 10


def measure_compute_seconds(site: SiteDirectory, job: dict) -> float:
    """Return the seconds in which the site prepared, adapted or checked, or the coordinator was refitting for it."""
    site_transitions = [
        (entry.details["phase"], entry.time)
        for entry in site.open_audit_log().read_entries()
        if entry.event == "job moved" and entry.details["round"] == job["round"]
    ]
    coordinator_transitions = [
        (item["state"], datetime.fromisoformat(item["time"])) for item in job["timeline"]
    ]
    return sum(
        (end - start).total_seconds()
        for transitions, busy_states in (
            (site_transitions, ("preparing", "adapting", "checking")),
            (coordinator_transitions, ("refitting",)),
        )
        for (state, start), (_, end) in pairwise(transitions)
        if state in busy_states
    )


def time_round(cluster: ProcessCluster, *arguments: object) -> tuple[float, float]:
    """Return the seconds that `attune round start` takes, and the largest overhead of any site."""
    start = get_utc_now()
    jobs = cluster.coordinator.run_json("round", "start", *arguments)["sites"]
    end_times = [datetime.fromisoformat(job["timeline"][-1]["time"]) for job in jobs]
    homes, exit_delay = {site.name: site.home for site in cluster.sites}, get_utc_now() - max(end_times)
    overheads = [
        (end - start + exit_delay).total_seconds() - measure_compute_seconds(homes[job["site"]], job)
        for job, end in zip(jobs, end_times, strict=True)
    ]
    return (max(end_times) - start + exit_delay).total_seconds(), max(overheads)


def measure_overhead(directory: Path) -> None:
    study, model, site_names = directory / "study", directory / "base.attune", ("north", "east", "west")
    run_command("attune_server", "simulate", "--out", study, "--test-scans", 40)
    run_command("attune_server", "train", study / "source", "--out", model)
    with ProcessCluster(directory, None, gated=False) as cluster:
        cluster.start_coordinator()
        for name in site_names:
            site = cluster.add_site(name, study / name)
            update_site_config(site.home, share_evaluations=True, evaluation_data=study / f"{name}-test")
            site.start()
        wait_until(lambda: cluster.coordinator.get_status().sites_online == len(site_names))
        for name in ("first round", "second round"):
            total_seconds, overhead_seconds = time_round(cluster, model, "--source", study / "source")
            print(f"{name}: {total_seconds:.1f} s, of which {overhead_seconds:.1f} s outside computation")
        coordinator, participant = cluster.coordinator, min(study.glob(f"{site.name}/sub-*")).name
        for daemon_process, *arguments in [
            (coordinator, "status"),
            (site, "status"),
            (coordinator, "round", "evaluate"),
            (coordinator, "report", "--out", directory / "round.html"),
            (coordinator, "status", "--out", directory / "status.html"),
            (site, "audit", "show"),
            (site, "erase", participant, "--yes"),
            (coordinator, "site", "erase", site.name, "--yes"),
        ]:
            start = time.perf_counter()
            daemon_process.run(*arguments)
            command = " ".join(map(str, [daemon_process.home.start_command.split()[0], *arguments[:2]]))
            print(f"{command}: {time.perf_counter() - start:.2f} s")


def _run_site(home: Path) -> None:
    os.dup2(os.open(home.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), 2)
    daemon.run_daemon(SiteDirectory(home), LogFormat.TEXT)


def measure_scaling(directory: Path, study, site_count: int) -> None:
    """Each site has its own daemon, SuperNode and worker process, so only a few sites run at a time."""
    process_context = multiprocessing.get_context("forkserver")
    process_context.set_forkserver_preload(["__main__"])
    with ProcessCluster(directory / str(site_count), study, gated=False) as cluster:
        cluster.start_coordinator()
        context, waiting, running = CoordinatorContext(cluster.coordinator.home), [], {}
        for index in range(site_count):
            waiting.append(home := SiteDirectory(cluster.directory / f"site-{index}"))
            invite = site_registry.create_invite(
                context, home.root.name, cluster.directory / f"{index}.invite", timedelta(1)
            )
            enrollment.join_federation(home, invite, {"data": study.north, "metrics": "off"})
        processes = [cluster.coordinator.process, cluster.coordinator.get_flower_process()]
        initial_cpu_seconds, start = (
            [sum(process.cpu_times()[:2]) for process in processes],
            time.perf_counter(),
        )
        cluster.start_round()
        processes.append(cluster.coordinator.get_worker_process())
        try:
            while waiting or running:
                while waiting and len(running) < _MAX_CONCURRENT_DAEMONS:
                    root = waiting.pop().root
                    running[root.name] = process_context.Process(target=_run_site, args=(root,))
                    running[root.name].start()
                time.sleep(0.5)
                for job in context.repository.list_jobs(1):
                    if not job.state.is_open and job.site in running:
                        running.pop(job.site).terminate()
            seconds, states = (
                time.perf_counter() - start,
                [job.state for job in context.repository.list_jobs(1)],
            )
        finally:
            for site in multiprocessing.active_children():
                site.terminate()
                site.join()
        print(f"{site_count} sites: {states.count('delivered')} delivered in {seconds:.0f} s")
        for name, process, initial_seconds in zip(
            ("daemon", "SuperLink", "worker"), processes, [*initial_cpu_seconds, 0], strict=True
        ):
            peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            print(
                f"  {name}: {sum(process.cpu_times()[:2]) - initial_seconds:.1f} CPU s, peak {peak / 1024:.0f} MiB"
            )


def measure_fault_isolation(directory: Path, study) -> None:
    with ProcessCluster(directory, study) as cluster:
        scenario = FaultScenario(cluster)
        for site in cluster.sites:
            site.start()
        healthy = [study.model, "--source", study.source, "--epochs", 1, "--site", scenario.healthy_site.name]
        time_round(cluster, *healthy)
        print(f"no fault: {time_round(cluster, *healthy)[0]:.1f} s")
        for name, phase, inject_fault in [
            ("network cut", "uploading", lambda: None),
            ("SuperNode killed", "shipping", lambda: scenario.site.get_flower_process().kill()),
            ("daemon killed", "uploading", lambda: scenario.site.stop(signal.SIGKILL)),
        ]:
            scenario.start_round(phase, with_healthy_site=False)
            inject_fault()
            print(f"other site's {name} while {phase}: {time_round(cluster, *healthy)[0]:.1f} s")
            scenario.clear_faults()
            if scenario.site.process.poll() is None:
                wait_until(lambda: not cluster.coordinator.get_status().open_rounds)
        scenario.proxy.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["overhead", "scale", "faults"])
    parser.add_argument("sites", type=int, nargs="*", default=[5, 50])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ |= {"ATTUNE_CACHE": str(directory / "cache"), "OMP_NUM_THREADS": "1"}
        if arguments.benchmark == "overhead":
            measure_overhead(directory)
        elif arguments.benchmark == "faults":
            measure_fault_isolation(directory, get_tiny_study(directory))
        else:
            for site_count in arguments.sites:
                measure_scaling(directory, get_tiny_study(directory), site_count)


if __name__ == "__main__":
    main()
