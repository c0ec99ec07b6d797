"""End-to-end tests on one shared federation. Each test leaves it working, until the last two remove its sites."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib

import grpc
import nibabel as nib
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.builder import open_cohort
from attune.schema.settings import TrainSettings
from attune.service.control_rpc import get_control_target
from attune.simulate.cohort_generator import Hospital
from attune.utils.sockets import find_free_port
from attune.workflows.train import train
from attune_site.model_registry import ModelRegistry
from tests.support import process_cluster
from tests.support.fault_proxy import FaultProxy
from tests.support.in_process_site import update_site_config
from tests.support.pacs_peers import is_listening, run_storescu
from tests.support.pacs_site import list_rows, load_volumes, write_study
from tests.support.process_cluster import (
    REPOSITORY_ROOT,
    ProcessCluster,
    make_environment,
    run_command,
    wait_until,
)
from tests.support.simulated_study import RECIPE, write_scans

CANARY_VOXELS = np.arange(1001, 1009, dtype=np.int16)


def copy_with_canaries(original, directory):
    """Copy a cohort, with recognizable values in its path, ids, table, scanner name and voxels."""
    data = directory / "CANARYPATH"
    for scan in original.rglob("*.nii.gz"):
        image = nib.load(scan)
        voxels = np.asarray(image.dataobj).copy()
        voxels[12, 14, 8:16] = voxels[8:16, 14, 12] = CANARY_VOXELS
        copy = data / str(scan.relative_to(original)).replace("north", "CANARYID")
        copy.parent.mkdir(parents=True)
        nib.Nifti1Image(voxels, image.affine, image.header).to_filename(copy)
    header, *rows = (original / "participants.tsv").read_text().replace("north", "CANARYID").splitlines()
    (data / "participants.tsv").write_text(
        "\n".join([f"{header}\tnote\tscanner", *(f"{row}\tCANARYNOTE\tCANARYSCANNER" for row in rows)])
    )
    shutil.copy(original / "dataset_description.json", data)
    return data


def find_canaries(cluster, canaries):
    """Search all that the coordinator has received, stored or logged, and the metrics of both sides."""
    coordinator = cluster.coordinator
    files = [coordinator.gate_directory / "wire", coordinator.log_file, *coordinator.home.root.rglob("*")]
    contents = {file: file.read_bytes() for file in files if file.is_file()}
    contents |= {daemon.name: daemon.scrape_metrics() for daemon in (coordinator, cluster.north)}
    return [(name, canary) for name, content in contents.items() for canary in canaries if canary in content]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, study):
    directory = tmp_path_factory.mktemp("round") / ("long-directory-name-" * 8)
    with ProcessCluster(directory, study) as cluster:
        cluster.proxy = FaultProxy(cluster.port)
        cluster.start_coordinator()
        cluster.data = copy_with_canaries(study.north, directory)
        cluster.north = cluster.add_site("north", cluster.data).start()
        cluster.south = cluster.add_site("south", study.south, "--proxy", cluster.proxy.url).start()
        for site in cluster.sites:
            update_site_config(site.home, max_rounds_per_day=100)
        wait_until(lambda: cluster.coordinator.get_status().sites_online == 2)
        cluster.first_round = cluster.start_round("--seed", 7, wait=True)
        yield cluster
        cluster.proxy.close()


def test_round_is_private_and_refits_same_head_as_adapt_command(cluster, tmp_path):
    assert [(job["site"], job["state"]) for job in cluster.first_round["sites"]] == [
        ("north", "delivered"),
        ("south", "delivered"),
    ]
    study, local_model = cluster.study, tmp_path / "local.attune"
    inputs = ["--site", study.south, "--source", study.source, "--epochs", 1, "--seed", 7]
    run_command("attune_server", "adapt", study.model, *inputs, "--out", local_model)
    job, model = cluster.first_round["sites"][1], cluster.south.load_active_model()
    assert (job["model"], job["protection"]["kind"], job["summary"]) == (model.id, "noise", None)
    assert 0 < job["privacy"]["epsilon_spent"] < job["privacy"]["epsilon_budget"]
    for name, tensor in Bundle.load(local_model).get_weights("diagnosis").items():
        np.testing.assert_allclose(model.get_weights("diagnosis")[name], tensor, atol=1e-5)
    assert cluster.south.run_json("predict", "--out", tmp_path / "own.csv")["scans"] == 32
    assert (tmp_path / "own.csv").read_text().startswith("participant_id,session_id,prediction,p_")
    assert cluster.proxy.tunnel_count > 0


def test_round_records_match_on_both_sides(cluster):
    job, round_ = cluster.first_round["sites"][0], cluster.first_round
    assert round_["base_bytes"] < job["bytes_to_site"] < 2 * round_["base_bytes"]
    assert round_["encoder_bytes"] < job["bytes_from_site"] < round_["base_bytes"] / 10
    assert [site["status"] for site in cluster.coordinator.run_json("site", "list")] == ["online", "online"]
    assert (
        cluster.coordinator.run_json("model", "show", "north")["job"]
        == cluster.north.run_json("models")[0]["job"]["nonce"]
    )
    (encoder_receipt,) = [
        entry["details"]["receipt"]
        for entry in cluster.north.run_json("audit", "show")
        if entry["details"].get("encoder")
    ]
    assert encoder_receipt in [
        entry["details"]["receipt"]
        for entry in cluster.coordinator.run_json("audit", "show")
        if entry["event"] == "received"
    ]
    assert len(cluster.north.run_json("check")["rows"]) == 32


def test_daemons_are_healthy_and_expose_only_gateway_and_metrics_ports(cluster):
    listening = []
    for daemon_process in (cluster.coordinator, *cluster.sites):
        with grpc.insecure_channel(get_control_target(daemon_process.home.root)) as channel:
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        assert all(json.loads(line)["message"] for line in daemon_process.log_file.read_text().splitlines())
        private_paths = [
            path
            for path in daemon_process.home.root.rglob("*")
            if not path.is_socket() and "cache" not in path.parts
        ]
        assert [path for path in private_paths if path.stat().st_mode & 0o077] == []
        for process in (daemon_process.process, daemon_process.get_flower_process()):
            listening += [
                item.laddr for item in process.net_connections() if item.status == psutil.CONN_LISTEN
            ]
    ports = [
        cluster.port,
        *(daemon_process.metrics_port for daemon_process in (cluster.coordinator, *cluster.sites)),
    ]
    assert sorted(listening) == sorted(("127.0.0.1", port) for port in ports)
    assert cluster.coordinator.run_json("doctor")["ok"]
    assert cluster.south.run_json("doctor")["ok"]


def test_refit_runs_in_worker_process_without_keys(cluster):
    coordinator = cluster.coordinator
    worker, signing_key = coordinator.get_worker_process(), coordinator.home.load_keys().signing
    for process, has_torch in ((coordinator.process, False), (worker, True)):
        assert any("libtorch" in mapping.path for mapping in process.memory_maps()) == has_torch
    assert signing_key not in repr((worker.cmdline(), worker.environ()))


def test_no_canary_reaches_coordinator_when_adaptation_crashes(cluster):
    (cluster.north.gate_directory / "adapt_at_site.crash").touch()
    cluster.start_round("--site", "north")
    wait_until(lambda: cluster.get_job(cluster.north)["code"] == "crashed")
    cluster.north.open_gates()
    assert cluster.wait_for_state(cluster.north, "delivered")["attempt"] > 1
    assert "CANARYID" in cluster.north.log_file.read_text()

    prepared = np.load(next(cluster.north.home.cache_directory.rglob("*.npy")))[12, 14, 8:16]
    rows = [
        row.astype(kind) for row in (CANARY_VOXELS, prepared) for kind in (row.dtype, np.float16, np.float32)
    ]
    assert find_canaries(cluster, [b"CANARY", b"canary", *(row.tobytes() for row in rows)]) == []
    assert b'"code":"crashed"' in (cluster.coordinator.gate_directory / "wire").read_bytes()
    for daemon_process in (cluster.coordinator, cluster.north):
        assert b'failures_total{code="crashed"} 0' not in daemon_process.scrape_metrics()


def test_no_dicom_identifier_or_scanner_name_reaches_coordinator(cluster, tmp_path):
    north, port = cluster.north, find_free_port()
    tags = {
        "StationName": "CANARYSTATION",
        "ManufacturerModelName": "CANARYMODEL",
        "InstitutionName": "CANARY",
    }
    volumes = load_volumes(cluster.study.north, 32)
    for number, volume in enumerate(volumes):
        write_study(volume, tmp_path / "dicom" / f"MRN{number:04}", number, **tags)
    original_config = north.home.config_file.read_text()
    pacs = {"pacs": f"ORTHANC@127.0.0.1:{find_free_port()}", "pacs_listen": f"127.0.0.1:{port}"}
    pacs |= {"pacs_quiet_seconds": 0.5, "pacs_min_free_bytes": 0}
    sharing = {"share_drift": True, "share_accuracy_estimate": True}
    update_site_config(north.home, data=tmp_path / "dicom", preprocessed=True, **pacs, **sharing)
    try:
        # Age and sex come from the headers.
        (job,) = cluster.start_round("--site", "north", wait=True)["sites"]
        assert "CANARY" in ModelRegistry(north.home).load_model(job["model"]).manifest.scanners[0].name
        wait_until(lambda: is_listening(port))
        assert run_storescu(port, write_study(volumes[0], tmp_path / "pushed", 99, **tags)).returncode == 0
        wait_until(lambda: any(row.delivery for row in list_rows(north.home)))
        north.run("request-round")
        wait_until(lambda: cluster.coordinator.get_status().sites[0].round_request)
        assert find_canaries(cluster, [b"CANARY", b"Canary", b"MRN00", b"ACC00", b"1.2.999.7777"]) == []
    finally:
        north.home.config_file.write_text(original_config)


def test_job_waits_for_approval_and_stops_on_cancel(cluster):
    north, model_id = cluster.north, cluster.north.load_active_model().id
    north.close_gate("adapt_at_site")
    update_site_config(north.home, approve_jobs=True)
    cluster.start_round("--site", "north")
    cluster.wait_for_state(north, "job_approval")
    assert "awaits approval" in north.run("status").stdout
    north.run("approve")
    north.wait_at_gate("adapt_at_site")
    cluster.coordinator.run("round", "cancel")
    wait_until(lambda: "computation stopped" in north.log_file.read_text())
    north.open_gates()
    update_site_config(north.home, approve_jobs=False)
    assert (cluster.get_job(north)["state"], north.load_active_model().id) == ("cancelled", model_id)
    cluster.coordinator.run("round", "status", "--follow", expected_exit_code=1)


def test_round_survives_key_and_certificate_rotation(cluster):
    north, old_key = cluster.north, cluster.north.home.load_keys()
    old_expiry, old_membership = (
        cluster.coordinator.get_status().certificate_expires,
        north.home.membership_file.read_text(),
    )
    north.close_gate("adapt_at_site")
    cluster.start_round("--site", "north", "--seed", 1)
    north.wait_at_gate("adapt_at_site")
    cluster.coordinator.run("rotate-certificate")
    wait_until(lambda: cluster.coordinator.get_status().certificate_expires != old_expiry)
    north.run("rotate-key")
    north.open_gates()
    job = cluster.wait_for_state(north, "delivered")
    assert north.home.load_keys().signing != old_key.signing
    assert north.home.membership_file.read_text() != old_membership
    assert north.load_active_model().id == job["model"]
    north.run("rollback")
    assert north.load_active_model().id != job["model"]
    (status,) = wait_until(
        lambda: [m for m in cluster.coordinator.get_status().sites[0].models if m.rollback_count]
    )
    assert status.model == north.load_active_model().id
    assert north.run_json("audit", "verify")["ok"]
    assert cluster.coordinator.run_json("audit", "verify")["ok"]


def test_site_explains_and_shares_evaluation_only_if_policy_allows(cluster, tmp_path):
    south = cluster.south
    reviewed = write_scans(tmp_path / "reviewed", Hospital("reviewed", 43), labels=True)
    assert "share_evaluations" in south.run("evaluate", reviewed, "--share", expected_exit_code=1).stderr
    # This preset has a scanner correction, and so only exact scores.
    update_site_config(south.home, share_evaluations=True, allow_unbounded=True)
    metrics = south.run_json("evaluate", reviewed, "--share")
    update_site_config(south.home, share_evaluations=False, allow_unbounded=False)
    shared = cluster.coordinator.run_json("model", "show", "south")["evaluation"]
    assert shared["balanced_accuracy"] == pytest.approx(metrics["balanced_accuracy"], abs=0.01)
    scan = next(cluster.study.south.rglob("*.nii.gz"))
    assert south.run_json("explain", scan, "--out", tmp_path / "why")["model"] == south.load_active_model().id


def test_commands_of_federated_evaluation_guide(cluster, tmp_path, monkeypatch):
    coordinator, study = cluster.coordinator, cluster.study
    train(open_cohort(study.source, RECIPE), TrainSettings()).save(tmp_path / "base.attune")
    coordinator.run(
        "round", "start", tmp_path / "base.attune", "--source", study.source, "--name", "dementia"
    )
    guide = (REPOSITORY_ROOT / "docs" / "federated-evaluation.md").read_text()
    (settings,), (commands,) = (
        re.findall(rf"```{kind}\n(.*?)```", guide, re.DOTALL) for kind in ("toml", "sh")
    )
    settings = tomllib.loads(settings.replace("/srv/mri/reviewed", str(study.source)))
    update_site_config(cluster.south.home, **settings)
    monkeypatch.chdir(tmp_path)
    output = " ".join(coordinator.run(*line.split()[1:]).stdout for line in commands.splitlines())
    assert all(
        text in output for text in ("Balanced accuracy", "north: The site's `share_evaluations`", "dementia")
    )
    for text in ('class="forest"', "differentially private", "imulated"):
        assert text in (tmp_path / "study.html").read_text()
    assert "dementia" in (tmp_path / "federation.html").read_text()

    budget = cluster.south.run_json("status")["privacy"]
    (answer,) = coordinator.run_json("round", "evaluate", "--site", "south")
    assert (answer["result"]["private"], cluster.south.run_json("status")["privacy"]) == (True, budget)
    coordinator.run("round", "evaluate", "--site", "north", expected_exit_code=1)


def test_watch_predicts_until_terminated(cluster, tmp_path):
    input_directory, output_directory = tmp_path / "inbox", tmp_path / "out"
    input_directory.mkdir()
    command = [
        sys.executable,
        "-m",
        "attune_site",
        "watch",
        input_directory,
        "--out",
        output_directory,
        "--preprocessed",
    ]
    command += ["--interval", "0.2", "--home", cluster.south.home.root]
    with subprocess.Popen(command, env=make_environment()) as watcher:
        try:
            shutil.copy(min(cluster.study.south.rglob("*.nii.gz")), input_directory)
            (result,) = wait_until(lambda: list(output_directory.glob("*.csv")))
        finally:
            watcher.terminate()
    assert (watcher.returncode, len(result.read_text().splitlines())) == (0, 2)


def test_restored_backup_keeps_sites_and_models(cluster, tmp_path):
    coordinator = cluster.coordinator
    coordinator.run("model", "export", "south", "--out", tmp_path / "before.attune")
    models = coordinator.run_json("model", "list")
    coordinator.run("backup", "--out", tmp_path / "backup.zip")
    coordinator.stop()
    shutil.rmtree(coordinator.home.root)
    assert "north, south" in coordinator.run("restore", tmp_path / "backup.zip").stdout
    cluster.start_coordinator()
    assert coordinator.run_json("model", "list") == models
    coordinator.run("model", "export", "south", "--out", tmp_path / "after.attune")
    assert (tmp_path / "after.attune").read_bytes() == (tmp_path / "before.attune").read_bytes()
    assert [job["state"] for job in cluster.start_round(wait=True)["sites"]] == ["delivered", "delivered"]


def test_invalid_commands_print_one_error_and_change_nothing(cluster, tmp_path):
    study, round_count = cluster.study, len(cluster.coordinator.run_json("round", "list"))
    Bundle.load(study.model).with_manifest(learned=False).save(tmp_path / "chance.attune")
    start, new_home = (
        ["round", "start", "--home", cluster.coordinator.home.root],
        ["--home", tmp_path / "new"],
    )
    for package, arguments, expected_text in [
        ("attune_server", [*start, tmp_path / "chance.attune", "--source", study.source], "--ship-unlearned"),
        ("attune_server", [*start, tmp_path / "absent", "--source", study.source], "no model file"),
        ("attune_server", [*start, study.model, "--source", study.south], "diagnos"),
        ("attune_server", ["serve", "--home", cluster.coordinator.home.root], "already running"),
        ("attune_server", ["init", "--address", "https://mri.test", *new_home], "HOST:PORT"),
        (
            "attune_site",
            ["join", cluster.directory / "north.invite", "--data", study.north, *new_home],
            "only once",
        ),
        ("attune_site", ["status", *new_home], "attune-site join"),
    ]:
        lines = run_command(package, *arguments, expected_exit_code=1).stderr.splitlines()
        assert [expected_text in line for line in lines if line.startswith("Error")] == [True], lines
    assert not (tmp_path / "new").exists()
    assert len(cluster.coordinator.run_json("round", "list")) == round_count


def test_revocation_takes_effect_immediately(cluster):
    south = cluster.south
    south.close_gate("adapt_at_site")
    cluster.start_round("--site", "south")
    south.wait_at_gate("adapt_at_site")
    cluster.coordinator.run("site", "revoke", "south")
    assert cluster.get_job(south)["code"] == "revoked"
    south.open_gates()
    wait_until(lambda: "revoked" in (south.get_status().connection_error or ""))
    failed = [
        result["check"]
        for result in south.run_json("doctor", expected_exit_code=1)["findings"]
        if result["result"] == "failed"
    ]
    assert failed == ["enrolment"]
    assert not cluster.coordinator.home.get_encoder_file(cluster.get_job(south)["round"], "south").exists()
    south.stop(signal.SIGINT)
    assert "attune-site run" in south.run("status", expected_exit_code=1).stderr


def test_site_leaves_and_running_coordinator_keeps_none_of_its_data(cluster):
    coordinator, north = cluster.coordinator, cluster.north
    models = [model for model in coordinator.run_json("model", "list") if model["site"] == "north"]
    # An empty update has the same digest at every site, so only the first update is searched for.
    canaries = [text.encode() for text in (models[0]["encoder"], *(model["id"] for model in models))]
    receipt = north.run_json("leave", "--yes")
    assert set(receipt["rounds"]) >= {model["round"] for model in models} > set()
    files = [path for path in coordinator.home.root.rglob("*") if path.is_file()]
    assert [(path, canary) for path in files for canary in canaries if canary in path.read_bytes()] == []
    assert coordinator.run_json("site", "erase", "north") == receipt
    assert coordinator.run_json("audit", "verify")["ok"]


def test_port_in_use_and_stopped_daemon_are_reported(tmp_path, study):
    with ProcessCluster(tmp_path, study, gated=False) as cluster:
        with socket.create_server(("127.0.0.1", cluster.port)):
            (line,) = cluster.coordinator.run("serve", expected_exit_code=1).stderr.splitlines()
        assert f"Port {cluster.port} is in use" in line
        (line,) = cluster.coordinator.run("site", "list", expected_exit_code=1).stderr.splitlines()
        assert "Start it with `attune serve`" in line
        with pytest.raises(AssertionError, match="Cannot reach the coordinator"):
            cluster.add_site("north", study.north)
        assert not (tmp_path / "north").exists()


def create_certificate_chain(directory):
    """Create a root, an intermediate and a server certificate with OpenSSL. Return the options for `init`."""
    directory.mkdir()
    ca = ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=critical,keyCertSign"]
    leaf = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
    for name, issuer, extensions in [
        ("root", None, ca),
        ("intermediate", "root", ca),
        ("server", "intermediate", leaf),
    ]:
        signer = ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"] if issuer else []
        request = (
            f"openssl req -x509 -config /dev/null -newkey rsa:2048 -nodes -days 90 -subj /CN={name}".split()
        )
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(
            [*request, *files, *signer, *extensions], cwd=directory, check=True, capture_output=True
        )
    (directory / "chain.pem").write_text(
        (directory / "server.pem").read_text() + (directory / "intermediate.pem").read_text()
    )
    return (
        "--certificate",
        directory / "chain.pem",
        "--private-key",
        directory / "server.key",
        "--authority",
        directory / "root.pem",
    )


@pytest.mark.slow
def test_site_accepts_institution_certificate_and_rejects_other_federation(tmp_path, study, monkeypatch):
    # httpx cannot parse these values. They do not apply to loopback, so every process must ignore them.
    environment = make_environment() | {"ALL_PROXY": "socks5://127.0.0.1:1", "NO_PROXY": "fd00::/8,127.0.0.1"}
    monkeypatch.setattr(process_cluster, "make_environment", lambda: environment)
    with ProcessCluster(tmp_path, study, *create_certificate_chain(tmp_path / "pki"), gated=False) as cluster:
        cluster.start_coordinator()
        site = cluster.add_site("north", study.north).start()
        wait_until(lambda: cluster.coordinator.run_json("site", "list")[0]["software"])
        cluster.coordinator.stop(signal.SIGINT)

        # Another federation at the same address, with a certificate of its own.
        membership, other_home = site.home.membership_file.read_text(), tmp_path / "other"
        run_command("attune_server", "init", "--address", f"127.0.0.1:{cluster.port}", "--home", other_home)
        cluster.coordinator.home = type(cluster.coordinator.home)(other_home)
        cluster.start_coordinator()
        wait_until(lambda: "not this federation" in (site.get_status().connection_error or ""))
        assert site.home.membership_file.read_text() == membership
