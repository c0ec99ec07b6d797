"""Evaluations that the coordinator requests, or that the operator shares."""

import threading
from dataclasses import replace
from datetime import timedelta

import pytest

from attune.errors import ConfigError
from attune.federation.protocol.envelope import parse_unverified_message
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.site_messages import EVALUATION_PATH, Evaluation
from attune.imaging.dataset.builder import open_cohort
from attune.service.worker_process import InlineWorker
from attune.simulate.cohort_generator import Hospital
from attune.workflows.train import train
from attune_server.sites.evaluations import request_evaluations
from attune_site.connection import gateway_client
from attune_site.jobs.evaluation import EvaluationExecutor
from attune_site.privacy.ledger import PrivacyLedger
from attune_site.site_reporter import SiteReporter
from tests.support.in_process_site import connect_gateway, deliver_model, run_site_command, update_site_config
from tests.support.simulated_study import NORTH, RECIPE, write_scans

pytestmark = pytest.mark.usefixtures("accept_all_models")


@pytest.fixture
def site(federation, study, monkeypatch, accept_all_models):
    """A site with a `compact` model, whose evaluation has no privacy bound."""
    connect_gateway(monkeypatch, federation)
    site = federation.add_site(share_evaluations=True)
    deliver_model(federation, site)
    return site


@pytest.fixture(scope="module")
def labeled_data(tmp_path_factory):
    return write_scans(
        tmp_path_factory.mktemp("labeled") / "data", Hospital("labeled", 20, NORTH), labels=True
    )


@pytest.fixture(scope="module")
def default_model_file(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("default") / "base.attune"
    train(open_cohort(study.source, RECIPE)).with_manifest(learned=True).save(path)
    return path


def answer_request(federation, site):
    request_evaluations(federation.context, None, lifetime=timedelta(hours=1), repeat=True)
    reporter = SiteReporter(site.home)
    reporter.send_report()
    EvaluationExecutor(site.home, InlineWorker(), threading.Event()).answer_requests(
        reporter.take_evaluation_requests()
    )
    return federation.get_job(site)


def test_private_evaluation_is_charged_once_until_budget_ends(
    federation, default_model_file, labeled_data, monkeypatch
):
    def lose_evaluation(membership, config, path, envelope):
        if path != EVALUATION_PATH:
            return send_message(membership, config, path, envelope)
        lost_results.append(parse_unverified_message(Evaluation, envelope).result)
        raise gateway_client.GatewayUnreachableError("Lost.")

    connect_gateway(monkeypatch, federation)
    federation.study, send_message, lost_results = (
        replace(federation.study, model=default_model_file),
        gateway_client.send_message,
        [],
    )
    site = federation.add_site(share_evaluations=True, evaluation_data=labeled_data)
    deliver_model(federation, site)
    with monkeypatch.context() as patch:
        patch.setattr(gateway_client, "send_message", lose_evaluation)
        with pytest.raises(gateway_client.GatewayUnreachableError):
            answer_request(federation, site)
        run_site_command(site.home, "evaluate", labeled_data, "--share")

    assert answer_request(federation, site).evaluation.result == lost_results[0]
    assert "with random noise" in run_site_command(site.home, "evaluate", labeled_data, "--share").stderr
    assert federation.get_job(site).evaluation.result == lost_results[1]
    assert [charge.kind for charge in PrivacyLedger(site.home).load_state().charges] == [
        "update",
        "evaluation",
        "evaluation",
    ]
    assert answer_request(federation, site).evaluation_code is ErrorCode.BUDGET_EXHAUSTED
    assert "Results sent with noise: 3" in run_site_command(site.home, "audit", "show").stdout


def test_request_is_refused_until_policy_and_labels_allow_it(federation, site, labeled_data):
    steps = [
        ({"share_evaluations": False}, ErrorCode.EVALUATION_NOT_ALLOWED),
        ({"share_evaluations": True, "approve_results": True}, ErrorCode.EVALUATION_NOT_ALLOWED),
        ({"approve_results": False}, ErrorCode.UNBOUNDED_NOT_ALLOWED),
        ({"allow_unbounded": True}, ErrorCode.NO_LABELS),
        ({"evaluation_data": labeled_data, "min_count": 11}, ErrorCode.NO_LABELS),
        ({"min_count": 5}, None),
    ]
    for settings, code in steps:
        update_site_config(site.home, **settings)
        assert answer_request(federation, site).evaluation_code is code
    assert not federation.get_job(site).evaluation.result.private
    assert "without a privacy bound: 1, which" in run_site_command(site.home, "audit", "show").stdout


def test_share_requires_policy(federation, labeled_data):
    error = run_site_command(federation.add_site().home, "evaluate", labeled_data, "--share").exception
    assert isinstance(error, ConfigError)
    assert "share_evaluations" in str(error)
