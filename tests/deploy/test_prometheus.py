"""Runs Prometheus with the shipped configuration against a live round."""

import json
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from attune.simulate.cohort_generator import Hospital
from attune.simulate.scanners import Scanner
from attune.utils.sockets import find_free_port
from tests.support.in_process_site import update_site_config
from tests.support.process_cluster import (
    REPOSITORY_ROOT,
    ProcessCluster,
    require_programs,
    wait_until,
)
from tests.support.simulated_study import write_scans


@contextmanager
def run_prometheus(role, daemon, *, short_delays):
    """Yields a function that runs a query. Only ports and intervals differ from the shipped files."""
    directory = shutil.copytree(
        REPOSITORY_ROOT / "deploy" / "prometheus", daemon.home.root.with_suffix(".prometheus")
    )
    config, alerts, address = (
        directory / f"{role}.yml",
        directory / "alerts.yml",
        f"127.0.0.1:{find_free_port()}",
    )
    config.write_text(re.sub(r":947\d", f":{daemon.metrics_port}", config.read_text()).replace("15s", "1s"))
    if short_delays:
        alerts.write_text(alerts.read_text().replace("for: 5m", "for: 2s"))
    command = ["prometheus", "--config.file", config, "--web.listen-address", address, "--log.level", "warn"]

    def query(expression):
        expression = expression.replace("$instance", f"127.0.0.1:{daemon.metrics_port}")
        try:
            response = client.get("/api/v1/query", params={"query": expression})
        except httpx.ConnectError:
            return []
        return [] if response.status_code == 503 else response.raise_for_status().json()["data"]["result"]

    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
        subprocess.Popen([*command, "--storage.tsdb.path", directory / "data"]) as server,
    ):
        try:
            yield query
        finally:
            server.kill()


def get_firing_alerts(query):
    return {alert["metric"]["alertname"] for alert in query('ALERTS{alertstate="firing"}')} - {
        "AttuneDiskLow"
    }


@pytest.mark.parametrize("short_delays", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_dashboards_have_data_and_alerts_fire(tmp_path, study, short_delays):
    require_programs("prometheus", "promtool")
    data = shutil.copytree(study.north, tmp_path / "data")
    next(data.rglob("*.nii.gz")).write_bytes(b"not a scan")
    with ProcessCluster(tmp_path, study) as cluster:
        cluster.start_coordinator()
        site = cluster.add_site("north", data).start()
        update_site_config(site.home, allow_unbounded=True, share_drift=True)
        with (
            run_prometheus(
                "coordinator", cluster.coordinator, short_delays=short_delays
            ) as query_coordinator,
            run_prometheus("site", site, short_delays=short_delays) as query_site,
        ):
            wait_until(
                lambda: query_coordinator("attune_coordinator_site_online == 1") and query_site("up == 1")
            )
            cluster.start_round("--method", "paper", "--epochs", 101, wait=True, expected_exit_code=1)
            site.close_gate("adapt_at_site")
            # Only this method trains at the site, which the panels for loss and throughput need.
            cluster.start_round("--method", "paper", "--epochs", 2)
            wait_until(
                lambda: query_coordinator('attune_coordinator_part_since_timestamp_seconds{state="adapting"}')
            )
            wait_until(lambda: query_site('attune_site_job_phase{phase="adapting"}'))
            site.open_gates()
            model = cluster.wait_for_state(site, "delivered")["model"]
            wait_until(lambda: query_coordinator(f'attune_coordinator_site_model_info{{model="{model}"}}'))
            wait_until(lambda: query_site(f'attune_site_model_info{{model="{model}"}}'))

            wait_until(
                lambda: query_coordinator(f'attune_coordinator_site_active_model_info{{model="{model}"}}')
            )

            empty_panels = []
            for role, query in {"coordinator": query_coordinator, "site": query_site}.items():
                for panel in json.loads(
                    (REPOSITORY_ROOT / "deploy" / "grafana" / f"{role}.json").read_text()
                )["panels"]:
                    if not all(query(target["expr"]) for target in panel["targets"]):
                        empty_panels.append((role, panel["title"], panel.get("description")))
            assert empty_panels == [
                ("coordinator", "Scans that failed quality control", "Empty unless a scan has failed."),
                ("coordinator", "GPU memory", "Empty unless a GPU is in use."),
                ("coordinator", "Drift", "Empty until a site has scored new scans and shares drift."),
                ("coordinator", "Estimated accuracy", "Empty unless a site shares its estimate."),
                ("site", "GPU memory", "Empty unless a GPU is in use."),
                *(
                    ("site", f"PACS {title}", "Empty unless a PACS is configured.")
                    for title in ("queues", "instances per hour", "results per hour")
                ),
            ]
            manual = (REPOSITORY_ROOT / "docs" / "monitoring.md").read_text()
            for daemon in (cluster.coordinator, site):
                subprocess.run(["promtool", "check", "metrics"], input=daemon.scrape_metrics(), check=True)
                for name in re.findall(r"# TYPE (attune_\w+)", daemon.scrape_metrics().decode()):
                    assert f"`{re.sub('^attune_(coordinator|site)_', '', name)}`" in manual

            upgraded = Hospital("upgraded", 12, Scanner(contrast=0.15, shading=0.12, seed=9))
            write_scans(tmp_path / "new", upgraded, labels=False)
            assert (
                "request-round" in site.run("predict", tmp_path / "new", "--out", tmp_path / "new.csv").stderr
            )
            wait_until(lambda: get_firing_alerts(query_site) == {"AttuneDrift"})
            wait_until(lambda: get_firing_alerts(query_coordinator) == {"AttuneRoundFailed", "AttuneDrift"})
            site.stop(signal.SIGKILL)
            wait_until(lambda: "AttuneSiteSilent" in get_firing_alerts(query_coordinator), 420)
            wait_until(lambda: "AttuneDaemonDown" in get_firing_alerts(query_site))
