"""Erasure of a site, mostly on the state of release 0.1.0, whose audit log holds the sites' values."""

import json
import shutil
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from attune.bundle.serialization import deserialize_weights
from attune.errors import ArgumentError, StateError
from attune.federation.protocol.error_codes import JobError
from attune.federation.protocol.site_messages import ModelStatus
from attune.federation.security.keys import PrivateKeys
from attune.workflows import adapt as adapt_workflow
from attune_server.backup import create_backup, restore_backup
from attune_server.cli.app import app
from attune_server.context import CoordinatorContext
from attune_server.erasure.service import complete_erasures, erase_site
from attune_server.rounds import response_handler
from attune_server.rounds.html_report import write_report
from attune_server.rounds.job_updates import record_transfer
from attune_server.rounds.model_catalog import export_model, list_models
from attune_server.sites import registry
from attune_server.state_directory import CoordinatorDirectory
from attune_server.storage.entities import State
from tests.server.site_messages import RESULT
from tests.support.in_process_federation import sign_registration


@pytest.fixture
def canaries(context, north):
    """Byte strings that came from north, in the spelling of release 0.1.0 and in the current one."""
    north.send_report(models=(ModelStatus(name="canary-name"),))
    north.send_evaluation(2, result=RESULT, noise_multiplier=1)
    canaries = [b"canary-name", b"0.8765", b'"before":8.69', b'"before":9.68', b'"auc":0.94']
    # Some of north's tensors equal those of the base model or of west.
    other_files = [
        path for pattern in ("models/*", "rounds/*/west/*") for path in context.directory.root.glob(pattern)
    ]
    other_content = b"".join(path.read_bytes() for path in other_files)
    for job in context.repository.list_site_jobs("north"):
        canaries += [
            job.model.encode(),
            job.encoder.encode(),
            repr(job.refit.calibration.temperature).encode(),
        ]
        for path in context.directory.get_job_directory(job.round, job.site).iterdir():
            tensors = deserialize_weights(path.read_bytes()).values()
            chunks = (tensor.tobytes()[:256] for tensor in tensors if tensor.size > 64)
            canaries += [chunk for chunk in chunks if chunk not in other_content][:1]
    assert find_canaries(context.directory, canaries) == set(canaries)
    return canaries


def find_canaries(directory, canaries):
    contents = [path.read_bytes() for path in directory.root.rglob("*") if path.is_file()]
    return {canary for canary in canaries if any(canary in content for content in contents)}


def run_attune(directory, *arguments, **options):
    return CliRunner().invoke(app, [*map(str, arguments), "--home", str(directory.root)], **options)


def test_withdrawal_leaves_no_canary_and_changes_no_other_site(context, north, canaries):
    def describe_west():
        entries = [entry for entry in context.audit_log.read_entries() if '"west"' in entry.model_dump_json()]
        files = [path.read_bytes() for path in context.directory.root.glob("rounds/*/west/*")]
        return context.repository.find_site("west"), context.repository.list_site_jobs("west"), entries, files

    west, entry_count = describe_west(), context.audit_log.verify()
    receipt = north.withdraw()

    assert find_canaries(context.directory, canaries) == set()
    assert (describe_west(), context.audit_log.verify()) == (west, entry_count + 1)
    assert (receipt.rounds, receipt.file_count, receipt.requested_by_site) == ((1, 2), 4, True)
    redacted_entries = [entry for entry in context.audit_log.read_entries() if entry.redacted]
    assert receipt.redacted_audit_entry_count == len(redacted_entries)
    assert "north" not in [model.site for model in list_models(context)]
    with pytest.raises(StateError, match="erased"):
        north.send_report()


def test_erased_model_cannot_be_exported_and_receipt_lists_earlier_copies(context, tmp_path):
    model_id = export_model(context, "north", tmp_path / "north.attune")[0].id
    export_model(context, context.repository.get_round().base, tmp_path / "base.attune")
    write_report(context, 1, tmp_path / "round-1.html")
    write_report(context, 3, tmp_path / "without-north.html")
    create_backup(context, tmp_path / "monday.zip")
    receipt = erase_site(context, "NORTH")
    assert [copy.file_name for copy in receipt.backups] == ["backup.zip", "monday.zip"]
    assert [copy.file_name for copy in receipt.exports] == ["north.attune", "round-1.html"]
    assert str(tmp_path) not in receipt.model_dump_json()
    for name, text in (("north", "was erased"), (model_id, "neither a model id")):
        with pytest.raises(ArgumentError, match=text):
            export_model(context, name, tmp_path / "again.attune")
    write_report(context, 2, tmp_path / "round-2.html")
    assert "Delivered to 0 of 0 sites" in (tmp_path / "round-2.html").read_text()


def test_repeated_withdrawal_returns_receipt_and_spares_new_site_of_same_name(context, north, tmp_path):
    receipt = erase_site(context, "north")
    assert north.withdraw() == erase_site(context, "north") == receipt
    invite = registry.create_invite(context, "north", tmp_path / "invite", timedelta(hours=1))
    registry.enroll_site(context, sign_registration(invite, PrivateKeys()))
    assert north.withdraw() == receipt
    assert context.repository.find_site("north").is_enrolled


def test_withdrawal_requires_key_of_enrolled_site(context, north):
    with pytest.raises(JobError, match="not signed"):
        north.withdraw(key=PrivateKeys().signing)
    with pytest.raises(StateError, match="another federation"):
        north.withdraw(federation="0" * 64)
    registry.revoke_site(context, "north")
    with pytest.raises(StateError, match="revoked"):
        north.withdraw()
    assert (context.repository.list_erasures(), len(context.repository.list_site_jobs("north"))) == ([], 2)


@pytest.mark.parametrize(
    "step",
    [
        "service.redact_entries",
        *(
            pytest.param(step, marks=pytest.mark.slow)
            for step in ("service.complete_erasures", "Database.purge_deleted_rows", "service.write_receipt")
        ),
    ],
)
def test_erasure_completes_after_sigkill(context, canaries, step):
    script = f"""
import os, pathlib, sys
from attune_server.context import CoordinatorContext, CoordinatorDirectory, Database
from attune_server.erasure import service
{step} = lambda *_, **__: os.kill(os.getpid(), 9)
service.erase_site(CoordinatorContext(CoordinatorDirectory(pathlib.Path(sys.argv[1]))), "north")
"""
    process = subprocess.run([sys.executable, "-c", script, context.directory.root])
    assert process.returncode == -signal.SIGKILL
    assert [erasure.is_complete for erasure in context.repository.list_erasures()] == [False]
    complete_erasures(context)
    assert find_canaries(context.directory, canaries) == set()
    assert context.audit_log.verify()
    assert erase_site(context, "north").file_count == 4


@pytest.mark.parametrize("receipt_location", ["beside_backup", "option"])
def test_restore_of_earlier_backup_erases_site_again(context, canaries, tmp_path, receipt_location):
    backup_file = tmp_path / "backups" / "monday.zip"
    create_backup(context, backup_file)
    receipt, receipt_paths = erase_site(context, "north"), []
    if receipt_location == "option":
        backup_file, receipt_paths = (
            backup_file.rename(tmp_path / "moved.zip"),
            [context.directory.receipts_directory],
        )
    restored = restore_backup(backup_file, CoordinatorDirectory(tmp_path / "restored"), receipt_paths)
    assert find_canaries(restored.directory, canaries) == set()
    assert erase_site(restored, "north") == receipt
    assert restored.audit_log.verify()


def test_restore_without_receipt_warns_and_rejects_modified_receipt(context, tmp_path):
    create_backup(context, tmp_path / "backups" / "monday.zip")
    erase_site(context, "north")
    backup_file = shutil.copy(tmp_path / "backups" / "monday.zip", tmp_path)
    (receipt_file,) = context.directory.receipts_directory.iterdir()
    receipt_file.write_bytes(receipt_file.read_bytes().replace(b'"north"', b'"west"'))
    restored = CoordinatorDirectory(tmp_path / "restored")
    result = run_attune(restored, "restore", backup_file, "--receipts", receipt_file)
    assert ("not an erasure receipt" in str(result.exception), restored.root.exists()) == (True, False)
    output = " ".join(run_attune(restored, "restore", backup_file).output.split())
    assert "Erased: no site." in output
    assert "its data is back" in output


def test_later_backup_has_no_canary_and_keeps_receipt(context, canaries, tmp_path):
    erase_site(context, "north")
    create_backup(context, tmp_path / "tuesday.zip")
    shutil.unpack_archive(tmp_path / "tuesday.zip", tmp_path / "members")
    assert find_canaries(CoordinatorDirectory(tmp_path / "members"), canaries) == set()
    restored = restore_backup(tmp_path / "tuesday.zip", CoordinatorDirectory(tmp_path / "restored"))
    assert len(list(restored.directory.receipts_directory.iterdir())) == 1


def test_erase_command_requires_confirmation(version_1_directory):
    assert run_attune(version_1_directory, "site", "erase", "north", input="n\n").exit_code == 1
    assert CoordinatorContext(version_1_directory).repository.find_site("north").is_enrolled
    assert "no site 'nord'" in str(run_attune(version_1_directory, "site", "erase", "nord").exception)
    output = run_attune(version_1_directory, "site", "erase", "north", input="y\n").output
    assert ("2 rounds, 4 files" in " ".join(output.split()), "backup.zip" in output) == (True, True)
    assert json.loads(run_attune(version_1_directory, "site", "erase", "north", "--json").stdout)[
        "rounds"
    ] == [1, 2]


def test_update_that_arrives_after_erasure_is_not_stored(federation):
    site = federation.add_site()
    federation.start_round()
    federation.run_job(site, until=State.PREPARING)
    site.run_pending_step()
    record = federation.repository.find_site("north")
    request, pending = federation.build_request(site)
    response = site.handle_request(request)
    assert response.attachment
    erase_site(federation.context, "north")
    record_transfer(federation.context, pending.job, to_site=1, from_site=1)
    response_handler.handle_response(federation.context, record, pending, response)
    assert federation.repository.list_site_jobs("north") == []
    assert federation.context.directory.list_job_directories("north") == []
    assert federation.repository.find_site("north").software is None


def test_refit_that_ends_after_erasure_is_not_stored(federation, monkeypatch):
    def refit_and_erase(*arguments):
        result = refit_on_source(*arguments)
        erase_site(federation.context, "north")
        return result

    site, refit_on_source = federation.add_site(), adapt_workflow.refit_on_source
    federation.start_round()
    federation.run_job(site, until=State.REFITTING)
    monkeypatch.setattr(adapt_workflow, "refit_on_source", refit_and_erase)
    federation.run_refit()
    assert federation.repository.list_site_jobs("north") == []
    assert federation.context.directory.list_job_directories("north") == []
