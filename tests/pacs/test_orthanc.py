"""The site with Orthanc as its PACS."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from pydicom import dcmread, uid

from attune.cohort.loader import load_cohort
from attune.errors import ArgumentError
from attune.service.diagnostics import run_checks
from attune.utils.sockets import find_free_port
from attune_site.config import load_site_config
from attune_site.pacs import cohort_retrieval
from attune_site.pacs.diagnostics import make_pacs_checks
from attune_site.pacs.network import PacsError
from tests.support.in_process_site import activate_model, run_site_command, update_site_config
from tests.support.pacs_peers import Orthanc, is_listening, isolate_network, list_iod_errors
from tests.support.pacs_site import (
    create_pacs_site,
    list_rows,
    load_volumes,
    read_report,
    run_soak_test,
    start_site_daemon,
    wait_for_empty_queues,
    write_study,
)
from tests.support.process_cluster import ProcessCluster, wait_until


@pytest.fixture(scope="module", autouse=True)
def _isolated_network():
    with isolate_network():
        yield


@contextmanager
def connect_site(directory, orthanc_settings=None, **site_settings):
    home, port = create_pacs_site(directory, **site_settings)
    with Orthanc(directory / "orthanc", port, **orthanc_settings or {}) as orthanc:
        update_site_config(home, pacs=orthanc.address)
        yield SimpleNamespace(home=home, port=port, orthanc=orthanc)


@pytest.fixture(scope="module")
def running_site(tmp_path_factory, model, _isolated_network):
    with connect_site(tmp_path_factory.mktemp("pacs")) as site:
        activate_model(site.home, model)
        site.daemon = start_site_daemon(site.home, site.port)
        try:
            yield site
        finally:
            site.daemon.stop()


def gather_cohort(home, directory, *options):
    result = run_site_command(home, "pacs", "gather", directory, "--since", "2025-01-01", "--json", *options)
    return json.loads(result.stdout) if result.exit_code == 0 else result.exception


def test_pushed_study_returns_as_report_and_overlay(running_site, volumes, tmp_path):
    home, orthanc = running_site.home, running_site.orthanc
    study_id = orthanc.upload_files(files := write_study(volumes[0], tmp_path / "in", 900))
    orthanc.push_study(study_id)
    wait_for_empty_queues(home)
    (row,) = [row for row in list_rows(home) if row.accession_number == "ACC0900"]
    (report,) = orthanc.download_instances(tmp_path, StudyInstanceUID=row.study_uid, Modality="SR")
    overlay = orthanc.download_instances(tmp_path, StudyInstanceUID=row.study_uid, Modality="OT")
    assert (read_report(report)["Prediction"], row.delivery) == (row.prediction, "delivered")
    assert len(orthanc.http.get(f"/studies/{study_id}").json()["Series"]) == 3
    assert not [error for file in (report, *overlay) for error in list_iod_errors(file)]
    source_positions = {item.SOPInstanceUID: item.ImagePositionPatient for item in map(dcmread, files)}
    overlay_positions = {
        item.SourceImageSequence[0].ReferencedSOPInstanceUID: item.ImagePositionPatient
        for item in map(dcmread, overlay)
    }
    assert len(overlay_positions) > len(files) / 2  # slices outside the map are left out
    assert all(source_positions[source_uid] == position for source_uid, position in overlay_positions.items())

    orthanc.push_study(study_id)  # now with Attune's results
    wait_for_empty_queues(home)
    assert len(orthanc.find_instances(StudyInstanceUID=row.study_uid)) == len(files) + len(overlay) + 1
    metrics, log = running_site.daemon.scrape_metrics().decode(), running_site.daemon.log_file.read_text()
    assert f'attune_site_pacs_instances_total{{outcome="ignored"}} {len(overlay) + 1}' in metrics
    assert 'attune_site_pacs_queued_studies{queue="delivery"} 0' in metrics
    assert not [text for text in ("MRN0", "ACC0", "Canary", "1.2.999") if text in metrics + log]


def test_gather_through_the_daemon_scores_nothing(running_site, volumes, tmp_path):
    running_site.orthanc.upload_files(
        write_study(volumes[0], tmp_path / "in", 901, StudyDescription="MR BRAIN")
    )
    assert gather_cohort(running_site.home, tmp_path / "cohort", "--description", "*BRAIN")["retrieved"] == 1
    assert "ACC0901" not in [row.accession_number for row in list_rows(running_site.home)]


def test_each_study_has_one_result_after_kills_and_an_outage(running_site, volumes, tmp_path):
    directories = [tmp_path / str(number) for number in range(len(volumes))]
    for number, volume in enumerate(volumes):
        write_study(volume, directories[number], number)
    reports, overlays = run_soak_test(
        running_site.daemon, running_site.port, running_site.orthanc, directories
    )
    rows = list_rows(running_site.home)
    assert {f"1.2.999.7777.{number}" for number in range(len(volumes))} <= reports.keys()
    assert sorted(reports.elements()) == sorted(row.study_uid for row in rows)
    assert sorted(overlays.elements()) == sorted(row.study_uid for row in rows if row.prediction)
    assert "rejected" not in {row.status for row in rows}


def test_port_follows_the_config_without_a_restart(running_site):
    update_site_config(running_site.home, pacs=None)
    wait_until(lambda: not is_listening(running_site.port))
    update_site_config(running_site.home, pacs=running_site.orthanc.address)
    wait_until(lambda: is_listening(running_site.port))


def test_gather_over_tls_resumes_and_keeps_one_t1_per_patient(
    volumes, tmp_path, tls_files, tls_settings, monkeypatch
):
    orthanc_settings = {
        "use_tls": True,
        "DicomTlsCertificate": str(tls_files["pacs"][0]),
        "DicomTlsPrivateKey": str(tls_files["pacs"][1]),
        "DicomTlsTrustedCertificates": str(tls_files["site"][0]),
    }
    studies = [
        (1, {"StudyDate": "20260501"}),
        (1, {"StudyDate": "20260501", "SeriesDescription": "t2_flair", "SeriesNumber": 4}),
        (1, {"StudyDate": "20260501", "SOPClassUID": uid.BasicTextSRStorage, "Modality": "SR"}),
        (1, {"StudyDate": "20260401", "StudyInstanceUID": "1.5"}),
        (2, {"StudyDate": "20260301", "SeriesDescription": "t2_flair"}),
        (3, {"StudyDate": "20260201", "PatientSex": "M"}),
        (4, {"StudyDate": "20240101"}),
    ]
    with connect_site(tmp_path, orthanc_settings, **tls_settings) as site:
        for index, (number, tags) in enumerate(studies):
            site.orthanc.upload_files(write_study(volumes[0], tmp_path / str(index), number, **tags))
        assert [check.result for check in run_checks(make_pacs_checks(load_site_config(site.home)))] == [
            "ok"
        ] * 2
        assert isinstance(gather_cohort(site.home, tmp_path / "0"), ArgumentError)
        cohort_directory = tmp_path / "cohort"
        assert gather_cohort(site.home, cohort_directory, "--limit", 1)["retrieved"] == 1
        expected = {
            "matched": 4,
            "retrieved": 1,
            "already_present": 1,
            "unusable": {"not_t1": 1},
            "failed": 0,
        }
        assert gather_cohort(site.home, cohort_directory) == expected
        monkeypatch.delattr(cohort_retrieval, "_move_study")
        assert gather_cohort(site.home, cohort_directory) == expected | {"retrieved": 0, "already_present": 2}
        update_site_config(site.home, pacs_authority=tls_files["untrusted"][0])
        assert isinstance(gather_cohort(site.home, cohort_directory), PacsError)
        assert run_checks(make_pacs_checks(load_site_config(site.home)))[0].result == "failed"
    cohort = load_cohort(cohort_directory, labels=False)
    assert sorted((scan.participant_id, scan.age, scan.sex) for scan in cohort.scans) == [
        ("sub-MRN0001", 71, "F"),
        ("sub-MRN0003", 71, "M"),
    ]
    assert len(list(cohort_directory.rglob("*.dcm"))) == 2 * volumes[0].data.shape[2]
    assert not list_rows(site.home)


def test_gather_reports_a_pacs_that_cannot_reach_the_site(volumes, tmp_path):
    with connect_site(tmp_path) as site:
        site.orthanc.upload_files(write_study(volumes[0], tmp_path / "in"))
        update_site_config(site.home, pacs_listen=f"127.0.0.1:{find_free_port()}")
        assert "Check that the PACS sends to ATTUNE" in str(gather_cohort(site.home, tmp_path / "cohort"))
        update_site_config(site.home, pacs_listen=f"127.0.0.1:{site.port}")
        assert gather_cohort(site.home, tmp_path / "cohort")["retrieved"] == 1


@pytest.mark.slow
def test_no_dicom_identifier_reaches_the_coordinator_from_invite_to_result(study, tmp_path):
    port, data = find_free_port(), tmp_path / "cohort"
    device = {
        "Manufacturer": "CanaryVendor",
        "StationName": "CanaryStation",
        "InstitutionName": "CanaryClinic",
    }
    with ProcessCluster(tmp_path, study) as cluster, Orthanc(tmp_path / "orthanc", port) as orthanc:
        for number, volume in enumerate(load_volumes(study.north, 32)):
            tags = device | {"PatientAge": f"0{50 + number}Y", "PatientSex": "FM"[number % 2]}
            study_id = orthanc.upload_files(
                write_study(volume, tmp_path / "in" / str(number), number, **tags)
            )
        cluster.start_coordinator()
        site = cluster.add_site("north", data, "--preprocessed", "--pacs", orthanc.address)
        update_site_config(site.home, pacs_listen=f"127.0.0.1:{port}", pacs_quiet_seconds=1)
        assert site.run_json("pacs", "gather", data, "--since", "2026-01-01")["retrieved"] == 32
        site.start()
        wait_until(lambda: cluster.coordinator.get_status().sites_online == 1)
        orthanc.push_study(study_id)  # before there is a model
        cluster.start_round()
        cluster.wait_for_state(site, "delivered")
        wait_for_empty_queues(site.home)
        (row,) = site.run_json("pacs", "worklist")
        assert (row["accession_number"], row["delivery"]) == ("ACC0031", "delivered")
        assert "Canary" in row["scanner"]
        assert len(orthanc.find_instances(Modality="SR")) == 1
        coordinator = cluster.coordinator
        wait_until(lambda: row["model_id"] in coordinator.run("status", "--json").stdout)
        contents = [coordinator.scrape_metrics(), site.scrape_metrics()]
    files = [coordinator.gate_directory / "wire", coordinator.log_file, *coordinator.home.root.rglob("*")]
    content = b"".join([*contents, *(file.read_bytes() for file in files if file.is_file())])
    assert not [text for text in (b"Canary", b"MRN00", b"ACC00", b"1.2.999.7777") if text in content]
