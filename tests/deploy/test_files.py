"""Validates the deployment files with promtool, docker-compose, systemd-analyze and helm."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from attune.utils.sockets import find_free_port
from attune_site.config import SiteConfig
from tests.support.process_cluster import (
    REPOSITORY_ROOT,
    make_environment,
    require_programs,
    wait_until,
)

DEPLOY = REPOSITORY_ROOT / "deploy"


def run_tool(*command, **variables):
    require_programs(command[0])
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_every_alert_fires_and_has_runbook_entry():
    cases = REPOSITORY_ROOT / "tests" / "deploy" / "alerts_test.yml"
    run_tool(
        "promtool", "check", "config", DEPLOY / "prometheus/coordinator.yml", DEPLOY / "prometheus/site.yml"
    )
    run_tool("promtool", "test", "rules", cases)
    for rule in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"### {rule['alert']}\n" in (REPOSITORY_ROOT / page).read_text()
        assert f'alertname="{rule["alert"]}"' in cases.read_text()


def load_compose_config(*names):
    files = [option for name in names for option in ("-f", DEPLOY / "compose" / f"{name}.yml")]
    variables = {
        "STUDY": "/srv/study",
        "SCANS": "/srv/mri",
        "GRAFANA_PASSWORD": "x",
        "PACS": "PACS@pacs.test:104",
    }
    return json.loads(run_tool("docker-compose", *files, "config", "--format", "json", **variables))


def test_compose_and_chart_expose_dicom_port_only_with_pacs():
    service = load_compose_config("site", "site-pacs")["services"]["site"]
    assert service["environment"]["ATTUNE_SITE_PACS_LISTEN"] == f"0.0.0.0:{service['ports'][0]['target']}"

    assert "Service" not in render_chart("role=site,dataClaim=x")
    objects = render_chart("role=site,dataClaim=x,config.pacs=PACS@pacs.test:104")
    service, pod = objects["Service"]["spec"], objects["StatefulSet"]["spec"]["template"]
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    listen = {"name": "ATTUNE_SITE_PACS_LISTEN", "value": f"0.0.0.0:{service['ports'][0]['port']}"}
    assert listen in pod["spec"]["containers"][0]["env"]


def test_compose_publishes_only_the_gateway_and_mounts_nothing_writable(tmp_path):
    coordinator, site = load_compose_config("coordinator"), load_compose_config("site")
    services = [*coordinator["services"].values(), *site["services"].values()]
    ports = [port for service in services for port in service.get("ports", [])]
    assert [port["target"] for port in ports if port.get("host_ip") != "127.0.0.1"] == [8443]
    mounts = [mount for service in services for mount in service["volumes"] if mount["type"] == "bind"]
    assert all(mount["read_only"] for mount in mounts)
    assert all(
        os.access(mount["source"], os.R_OK) for mount in mounts if not mount["source"].startswith("/srv")
    )
    (tmp_path / "prometheus.yml").write_text(coordinator["configs"]["scrape"]["content"])
    shutil.copy(DEPLOY / "prometheus/alerts.yml", tmp_path)
    run_tool("promtool", "check", "config", tmp_path / "prometheus.yml")


def test_systemd_units_are_valid_and_hardened(tmp_path):
    units = shutil.copytree(DEPLOY / "systemd", tmp_path / "units")
    for unit in units.glob("*.service"):
        unit.write_text(unit.read_text().replace("/opt/attune", sys.prefix))
    for unit in units.glob("*.service"):
        assert run_tool("systemd-analyze", "verify", unit) == ""
        # An exposure of 3.0 out of 10. A unit with no hardening has 9.
        run_tool("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)


def render_chart(values):
    chart = DEPLOY / "helm" / "attune"
    run_tool("helm", "lint", "--strict", chart, "--set", values)
    objects = yaml.safe_load_all(run_tool("helm", "template", "test", chart, "--set", values))
    return {item["kind"]: item for item in objects if item}


def render_pod_template(values):
    return render_chart(values)["StatefulSet"]["spec"]["template"]


def render_pod_spec(values):
    return render_pod_template(values)["spec"]


@pytest.mark.parametrize("role", ["coordinator", "site"])
def test_chart_runs_as_non_root_with_read_only_data(role):
    spec = render_pod_spec(f"role={role},dataClaim=scans")
    assert spec["securityContext"]["runAsNonRoot"]
    for container in (*spec["initContainers"], *spec["containers"]):
        assert {"name": "data", "mountPath": "/data", "readOnly": True} in container["volumeMounts"]


@pytest.mark.slow
def test_chart_commands_initialize_once_and_start_both_roles(tmp_path, study):
    port = find_free_port()
    roles = {
        "coordinator": render_pod_spec(f"coordinator.address=127.0.0.1:{port},config.metrics=off"),
        "site": render_pod_spec(
            "role=site,dataClaim=x,config.metrics=off,config.min_count=7,config.allowed_columns={age}"
        ),
    }
    # Local equivalents of the pod's mounts and port.
    substitutions = {
        "/invite/invite": tmp_path / "invite",
        "/data": study.north,
        "0.0.0.0:8443": f"127.0.0.1:{port}",
    }

    def start_container(container, command=None):
        def substitute(text):
            return re.sub("|".join(substitutions), lambda match: str(substitutions[match[0]]), text)

        variables = {key: value for key, value in make_environment().items() if not key.startswith("ATTUNE")}
        variables |= {"HOME": str(tmp_path), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
        variables |= {entry["name"]: substitute(entry["value"]) for entry in container["env"]}
        return subprocess.Popen([substitute(word) for word in command or container["command"]], env=variables)

    daemons = []
    try:
        for role, spec in roles.items():
            (init_container,), (main,) = spec["initContainers"], spec["containers"]
            assert [start_container(init_container).wait() for _ in range(2)] == [0, 0]
            daemons.append(start_container(main))
            wait_until(
                lambda main=main: start_container(main, main["readinessProbe"]["exec"]["command"]).wait() == 0
            )
            if role == "coordinator":
                assert (
                    start_container(
                        main, ["attune", "site", "add", "north", "--out", "/invite/invite"]
                    ).wait()
                    == 0
                )
    finally:
        for daemon in daemons:
            daemon.terminate()
    assert [daemon.wait() for daemon in daemons] == [0, 0]
    config = SiteConfig.load(tmp_path / ".attune-site" / "config.toml")
    assert (config.min_count, config.allowed_columns) == (7, ("age",))


@pytest.mark.parametrize("name", ["coordinator", "site"])
def test_compose_keeps_tmp_on_disk(name):
    service = load_compose_config(name)["services"][name]
    assert "tmpfs" not in service
    assert [mount["type"] for mount in service["volumes"] if mount["target"] == "/tmp"] == ["volume"]


def read_unit_values(path, key):
    return re.findall(rf"^{key}=(.*)", (DEPLOY / "systemd" / path).read_text(), re.MULTILINE)


def test_watch_unit_creates_its_output_directory(tmp_path):
    unit = "attune-site-watch.service"
    (writable_path,), (command,) = (
        read_unit_values(unit, "ReadWritePaths"),
        read_unit_values(unit, "ExecStartPre"),
    )
    output_directory = read_unit_values(unit, "ExecStart")[0].partition("--out ")[2]
    # Without "-", systemd fails to build the mount namespace. Without "+", the command cannot write to /srv.
    assert (writable_path, command[0]) == (f"-{output_directory}", "+")

    local_directory = tmp_path / "mri" / "predictions"
    command = command[1:].replace("$$", "$").replace(output_directory, str(local_directory))
    arguments = shlex.split(command.replace("-o attune-site", f"-o {os.getuid()}"))
    run_tool(*arguments, ATTUNE_OUTPUT_GROUP=str(os.getgid()))
    assert local_directory.stat().st_mode & 0o777 == 0o750
    local_directory.chmod(0o770)
    run_tool(*arguments, ATTUNE_OUTPUT_GROUP=str(os.getgid()))
    assert local_directory.stat().st_mode & 0o777 == 0o770


def test_units_load_nvidia_uvm_outside_no_new_privileges():
    drop_in = "attune-.service.d/hardening.conf"
    assert read_unit_values(drop_in, "NoNewPrivileges") == ["yes"]
    commands = read_unit_values(drop_in, "ExecStartPre")
    assert any("nvidia-modprobe --unified-memory" in command for command in commands)
    assert all(command.startswith("-+/") for command in commands)


@pytest.mark.parametrize("role", ["coordinator", "site"])
def test_chart_scrape_target_has_job_name_of_alerts_and_dashboards(tmp_path, role):
    metadata = render_pod_template(f"role={role},dataClaim=scans,metrics=true")["metadata"]
    discovered_labels = {
        f"__meta_kubernetes_pod_{kind}_{re.sub('[^a-z]', '_', key)}": value
        for kind in ("label", "annotation")
        for key, value in metadata[f"{kind}s"].items()
    }
    # The relevant rules of the kubernetes-pods job in the Prometheus chart.
    scrape_annotation = "__meta_kubernetes_pod_annotation_prometheus_io_scrape"
    job = {
        "job_name": "kubernetes-pods",
        "static_configs": [{"targets": ["127.0.0.1:9470"], "labels": discovered_labels}],
        "relabel_configs": [
            {"action": "keep", "source_labels": [scrape_annotation], "regex": "true"},
            {"action": "labelmap", "regex": "__meta_kubernetes_pod_label_(.+)"},
        ],
    }
    config = tmp_path / "prometheus.yml"
    config.write_text(yaml.safe_dump({"scrape_configs": [job]}))
    # This command applies the relabeling and scrapes nothing.
    output = run_tool("promtool", "check", "service-discovery", "--timeout=6s", config, "kubernetes-pods")
    job_name = json.JSONDecoder().raw_decode(output)[0][0]["labels"]["job"]
    alert_pattern = re.search(r'up\{job=~"(.+?)"', (DEPLOY / "prometheus/alerts.yml").read_text())[1]
    assert re.fullmatch(alert_pattern, job_name)
    assert set(re.findall(r'job=\\"(.+?)\\"', (DEPLOY / f"grafana/{role}.json").read_text())) == {job_name}
