"""North has a model from rounds 1 and 2 of the fixture, and no site has one from round 3."""

from datetime import timedelta

import pytest

from attune.errors import ArgumentError, StateError
from attune.federation.protocol.error_codes import ErrorCode, JobError
from attune.utils.clock import get_utc_now
from attune_server.rounds.html_report import write_report
from attune_server.sites.evaluations import request_evaluations
from tests.server.site_messages import RESULT


def request_evaluation(context, hours=1, **options):
    (job,) = request_evaluations(context, 2, lifetime=timedelta(hours=hours), **options)
    return job.evaluation_request


def test_request_is_repeated_until_answered_and_not_charged_twice(context, north, tmp_path):
    request = request_evaluation(context)
    assert request_evaluation(context, repeat=True) == request
    assert [north.send_report().evaluation_requests for _ in range(2)] == [(request,)] * 2
    north.send_evaluation(2, request=request.nonce, result=RESULT, noise_multiplier=1.04)
    assert (north.send_report().evaluation_requests, request_evaluation(context)) == ((), None)
    evaluation = context.repository.find_job(2, "north").evaluation
    assert (evaluation.result, evaluation.balanced_accuracy, evaluation.participants) == (RESULT, 0.8765, 61)
    assert "0.8765" not in context.audit_log.path.read_text()
    write_report(context, 2, tmp_path / "round.html")
    for text in (
        'class="forest"',
        RESULT.difference.format(signed=True),
        "noise multiplier 1.04",
        "2.82 of 8",
    ):
        assert text in (tmp_path / "round.html").read_text()


def test_refusal_keeps_earlier_result(context, north):
    north.send_evaluation(2, result=RESULT)
    request = request_evaluation(context, repeat=True)
    north.send_evaluation(2, request=request.nonce, code=ErrorCode.BUDGET_EXHAUSTED)
    job = context.repository.find_job(2, "north")
    assert (job.evaluation_result, job.evaluation_reason) == (RESULT, ErrorCode.BUDGET_EXHAUSTED.description)
    assert request_evaluation(context, repeat=True).nonce != request.nonce


def test_expired_request_is_not_sent_and_keeps_its_nonce(context, north):
    request = request_evaluation(context, hours=0)
    assert north.send_report().evaluation_requests == ()
    assert "deadline" in context.repository.find_job(2, "north").evaluation_reason
    assert request_evaluation(context).nonce == request.nonce


def test_older_result_and_answer_to_other_request_change_nothing(context, north):
    north.send_evaluation(2, result=RESULT)
    request_evaluation(context, repeat=True)
    job = context.repository.find_job(2, "north")
    north.send_evaluation(2, result=RESULT.replace(participants=1), time=get_utc_now() - timedelta(hours=1))
    north.send_evaluation(2, request="0" * 64, code=ErrorCode.NO_LABELS)
    assert context.repository.find_job(2, "north") == job


def test_invalid_request_or_evaluation_is_rejected(context, north):
    with pytest.raises(StateError, match="none to evaluate"):
        request_evaluations(context, 3, lifetime=timedelta(hours=1))
    with pytest.raises(ArgumentError, match="'west' has a model"):
        request_evaluations(context, 2, ["west"], lifetime=timedelta(hours=1))
    with pytest.raises(StateError, match="no record of model"):
        north.send_evaluation(2, model="0" * 16, result=RESULT)
    with pytest.raises(JobError, match="either a result or a code"):
        north.send_evaluation(2)
