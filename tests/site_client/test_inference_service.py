"""Drift monitoring."""

import json
import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from attune.bundle.serialization import Bundle
from attune.imaging.dataset.builder import open_cohort
from attune.schema.results import DescriptorProfile
from attune.simulate.cohort_generator import Hospital
from attune.simulate.scanners import Scanner
from attune.workflows.predict import predict
from attune_site.inference.drift_monitor import DRIFT_ADVICE
from attune_site.inference.service import monitor_drift
from attune_site.metrics import collect_site_metrics
from attune_site.model_registry import ModelRegistry
from attune_site.site_reporter import SiteReporter
from tests.support.in_process_site import (
    activate_model,
    connect_gateway,
    deliver_model,
    run_site_command,
    update_site_config,
)
from tests.support.simulated_study import NORTH, RECIPE, write_scans

UPGRADED = Hospital("upgraded", 14, Scanner(contrast=0.15, shading=0.12, seed=9))


@pytest.fixture
def site(federation, accept_all_models):
    site = federation.add_site()
    deliver_model(federation, site)
    return site


def record_scans(site, cohort):
    model = ModelRegistry(site.home).load_active_model()
    return monitor_drift(site.home, model, cohort, predict(model, cohort))


def name_scanner(cohort, name):
    return replace(
        cohort, scans=tuple(replace(item, scan=replace(item.scan, scanner=name)) for item in cohort.scans)
    )


def test_drift_is_detected_among_old_scans_and_cleared_by_new_round(federation, site, study, tmp_path):
    old_scans = open_cohort(study.north, RECIPE)
    similar = write_scans(tmp_path / "similar", Hospital("similar", 20, NORTH), labels=False)
    record_scans(site, old_scans)
    assert site.get_status().drift is None
    assert record_scans(site, open_cohort(similar, RECIPE)) is None
    assert not site.get_status().drift.detected

    new_scans = open_cohort(write_scans(tmp_path / "upgraded", UPGRADED, labels=False), RECIPE)
    for indices in (range(7), range(7, 14)):
        record_scans(site, new_scans.subset(indices))
        record_scans(site, old_scans)
    assert "request-round" in site.get_status().advice
    deliver_model(federation, site, seed=1)
    assert site.get_status().advice is None


@pytest.mark.usefixtures("accept_all_models")
def test_each_scanner_has_own_monitor_and_its_name_stays_local(federation, study, tmp_path, monkeypatch):
    """The second round covers only the second scanner."""
    site, requests = federation.add_site(), connect_gateway(monkeypatch, federation)
    exchanges = []
    for name, source in (("CANARY-A", study.north), ("CANARY-B", study.south)):
        data = shutil.copytree(source, tmp_path / name)
        table = pd.read_csv(data / "participants.tsv", sep="\t").assign(scanner=name)
        table.to_csv(data / "participants.tsv", sep="\t", index=False)
        update_site_config(site.home, data=data)
        federation.start_round()
        exchanges += federation.run_job(site)
    similar = write_scans(tmp_path / "similar", Hospital("similar", 20, NORTH), labels=False)
    upgraded = write_scans(tmp_path / "upgraded", UPGRADED, labels=False)
    record_scans(site, name_scanner(open_cohort(upgraded, RECIPE), "CANARY-B"))
    record_scans(site, name_scanner(open_cohort(similar, RECIPE), "CANARY-A"))

    (model,) = site.get_status().models
    assert {name: drift.detected for name, drift in model.scanner_drift.items()} == {
        "CANARY-A": False,
        "CANARY-B": True,
    }
    assert re.search(
        "Scanner CANARY-B: 32 participants, .*drift detected", run_site_command(site.home, "models").stdout
    )
    SiteReporter(site.home).send_report()
    assert federation.repository.find_site(site.name).report.models[0].drift
    metrics = repr(list(collect_site_metrics(site.home, site.store, connected=True))).encode()
    outgoing = [body for _, body in requests] + [sent.signed_body + sent.attachment for _, sent in exchanges]
    assert b"CANARY" not in b"".join([*outgoing, metrics, site.home.open_audit_log().path.read_bytes()])


def test_drift_monitor_extends_window_of_version_1(federation, study):
    profile = DescriptorProfile(centre=(0,) * 12, spread=(1,) * 12, scans=32)
    model, site = Bundle.load(study.model).with_manifest(profile=profile), federation.add_site()
    activate_model(site.home, model)
    state = {"version": 1, "model": model.id, "seen": [], "recent": [[50] * 12] * 9, "verdict": None}
    (site.home.root / "drift.json").write_text(json.dumps(state))
    assert record_scans(site, open_cohort(study.south, RECIPE).subset([0])) == DRIFT_ADVICE
