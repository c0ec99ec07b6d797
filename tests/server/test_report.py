import re

import pytest

from attune.bundle.serialization import Bundle
from attune.cohort.options import DataOptions
from attune.federation.protocol.error_codes import ErrorCode
from attune.federation.protocol.messages import SharedCheck
from attune.imaging.dataset.builder import open_cohort
from attune.schema.settings import TrainSettings
from attune.workflows.train import train
from attune_server.context import CoordinatorContext
from attune_server.rounds.html_report import write_report
from attune_server.rounds.job_updates import fail_attempt
from attune_server.rounds.service import open_round
from tests.support.browser import open_in_chromium
from tests.support.simulated_study import RECIPE

pytestmark = pytest.mark.usefixtures("accept_all_models")


MARKUP = "<img src=x onerror=alert(1)>"


def test_report_shows_outcomes_escapes_markup_and_requests_nothing(federation, tmp_path):
    north, south, _ = (federation.add_site(name, allow_unbounded=True) for name in ("north", "south", "west"))
    round_ = federation.start_round(epochs=2, method="paper")
    federation.run_job(north)
    fail_attempt(federation.context, federation.get_job(south), ErrorCode.DECLINED)
    # Task names and class names are untrusted text.
    job = federation.get_job(north)
    errors = tuple(error.replace(task=MARKUP) for error in job.summary.auxiliary)
    federation.repository.save(job.replace(summary=job.summary.replace(auxiliary=errors)))
    base = Bundle.load(federation.study.model).with_manifest(classes=(MARKUP, "CN"))
    base.save(federation.context.directory.get_base_model_file(base.id))
    federation.repository.save(round_.replace(base=base.id))

    page = tmp_path / "round.html"
    assert write_report(federation.context, None, page) == 1
    dom, console_messages = open_in_chromium(page)
    assert (console_messages, "<img" in dom, dom.count("&lt;img src=x") > len(errors)) == ([], False, True)
    for text in (
        "Delivered to 1 of 3",
        "operator declined",
        "has been open for",
        "no privacy bound",
        job.model,
        job.encoder,
    ):
        assert text in dom

    page.write_text(page.read_text().replace("</main>", '<img src="absent.png"></main>'))
    assert open_in_chromium(page)[1], "a request must appear in the console"


def test_report_shows_estimate_of_method_without_training(version_1_directory, tmp_path):
    context = CoordinatorContext(version_1_directory)
    job = context.repository.find_job(1, "north")
    checks = (
        SharedCheck(name="estimated_accuracy", passed=True, value=0.87, limit=0.6),
        SharedCheck(name="class_balance", passed=None, value=None, limit=None),
    )
    summary = job.summary.replace(epochs=0, losses=(), auxiliary=())
    context.repository.save(
        job.replace(summary=summary, acceptance=job.acceptance.replace(checks=checks), evaluation=None)
    )
    write_report(context, 1, tmp_path / "round.html")
    text = " ".join(re.sub(r"<[^>]+>", " ", (tmp_path / "round.html").read_text()).split())
    for expected in ("87% estimated", "class balance not checked", "without gradient training"):
        assert expected in text
    assert "no epoch" not in text


def test_regression_model_goes_through_round_and_report(federation, tmp_path):
    options = DataOptions(label_column="age")
    source = open_cohort(federation.study.source, RECIPE, options)
    base = train(source, TrainSettings(objective="regression"))
    site = federation.add_site()
    round_ = open_round(federation.context, federation.make_round_spec().replace(options=options), base)
    federation.run_job(site)
    job = federation.get_job(site)
    assert (round_.name, job.state, job.protection.kind) == ("age", "delivered", "noise")
    write_report(federation.context, None, tmp_path / "round.html")
    for text in (
        "mean absolute error",
        f"→ {job.refit.mean_absolute_error_after:.3g}",
        job.privacy.description,
    ):
        assert text in (tmp_path / "round.html").read_text()
