"""Output path checks and output detection, on files from the real writers of both versions."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, StorageError
from attune.schema.results import PredictionStatus
from attune.utils.atomic_io import create_directory_atomically
from attune.utils.output_detection import FileKind, detect_file_kind, is_attune_output
from attune.utils.output_paths import check_directory_empty, check_output_file
from attune.workflows.prediction_table import PredictionRow, write_predictions

REPOSITORY_ROOT = Path(__file__).parents[2]
FOREIGN_FILES = {
    "participants.csv": b"participant_id,session_id,diagnosis,age\nsub-01,ses-1,AD,71\n",
    "merged.csv": b"participant_id,session_id,prediction,diagnosis\nsub-01,ses-1,AD,AD\n",
    "table.xlsx": b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml",
    "index.html": b"<!doctype html><title>Lab notes</title>",
    "other.safetensors": bytes(8) + b'{"__metadata__":{"format":"pt"}}',
    "scan.nii.gz": b"\x1f\x8b\x08" + bytes(100),
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """One file of each kind, in the format of version 0.1.0 where it has that kind."""
    directory = tmp_path_factory.mktemp("outputs")
    for name in ("federation", "preprocessing"):
        with tarfile.open(REPOSITORY_ROOT / f"tests/fixtures/v1/{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    predictions = directory / "predictions.csv"
    predictions.write_text("participant_id,session_id,prediction,p_AD,p_CN,unusual\nsub-01,,AD,0.9,0.1,0\n")
    (directory / "worklist.csv").write_text("accession_number,study_uid,date\n")
    return {
        FileKind.WORKLIST: directory / "worklist.csv",
        FileKind.MODEL: next(directory.rglob("*.attune")),
        FileKind.PREDICTIONS: predictions,
        FileKind.PAGE: next(directory.rglob("quality.html")),
        FileKind.BACKUP: directory / "backup.zip",
        FileKind.INVITE: next(directory.rglob("*.invite")),
    }


@pytest.mark.parametrize("existing_kind", FileKind)
def test_check_output_file_allows_replacing_only_same_kind(tmp_path, outputs, existing_kind):
    path = Path(shutil.copy(outputs[existing_kind], tmp_path / "no-suffix"))
    check_output_file(path, existing_kind)
    for kind in set(FileKind) - {existing_kind}:
        with pytest.raises(ArgumentError, match=f"is {existing_kind.value}, not {kind.value}"):
            check_output_file(path, kind)


def test_detect_file_kind_recognizes_current_formats(tmp_path, outputs):
    v1_model = Bundle.load(outputs[FileKind.MODEL])
    Bundle(v1_model.manifest, dict(v1_model.tensors)).save(tmp_path / "model")
    assert detect_file_kind(tmp_path / "model") is FileKind.MODEL
    row = PredictionRow("sub-01", None, tmp_path / "scan.nii", PredictionStatus.REJECTED, "unreadable")
    for name in ("predictions.csv", "predictions.tsv"):
        write_predictions(tmp_path / name, ("AD", "CN"), v1_model.id, [row])
        assert detect_file_kind(tmp_path / name) is FileKind.PREDICTIONS


@pytest.mark.parametrize("name", FOREIGN_FILES)
def test_check_output_file_rejects_foreign_file(tmp_path, name):
    (tmp_path / name).write_bytes(FOREIGN_FILES[name])
    assert not is_attune_output(tmp_path / name)
    for kind in FileKind:
        with pytest.raises(ArgumentError, match="already exists"):
            check_output_file(tmp_path / name, kind)


@pytest.mark.parametrize("alias", ["data/model", "data/../data/model", "symlink", "hardlink", "linked/model"])
def test_check_output_file_rejects_input_under_any_name(tmp_path, outputs, alias):
    (tmp_path / "data").mkdir()
    model = shutil.copy(outputs[FileKind.MODEL], tmp_path / "data" / "model")
    (tmp_path / "symlink").symlink_to(model)
    (tmp_path / "hardlink").hardlink_to(model)
    (tmp_path / "linked").symlink_to(tmp_path / "data")
    with pytest.raises(ArgumentError, match="same file as the input"):
        check_output_file(tmp_path / alias, FileKind.MODEL, inputs=[None, tmp_path / "missing", model])


def test_check_output_file_accepts_new_or_empty_file_and_rejects_special_files(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "new" / "file", tmp_path / "empty"):
        check_output_file(path, FileKind.PREDICTIONS, inputs=[tmp_path])
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "empty" / "file"):
        with pytest.raises(StorageError):
            check_output_file(path, FileKind.PREDICTIONS)


def test_check_directory_empty_rejects_file_and_populated_directory(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file"):
        with pytest.raises(ArgumentError, match="not an empty directory"):
            check_directory_empty(path)


def test_is_attune_output_recognizes_copied_directory(tmp_path):
    with create_directory_atomically(tmp_path / "why"):
        pass
    assert is_attune_output(shutil.copytree(tmp_path / "why", tmp_path / "copy"))
    assert not is_attune_output(tmp_path)


@pytest.mark.parametrize(
    "header",
    [
        '"participant_id";"session_id";"prediction";"p_AD";"unusual"',
        "\ufeffparticipant_id,session_id,prediction,p_AD,unusual",
    ],
)
def test_is_attune_output_recognizes_predictions_saved_by_spreadsheet(tmp_path, header):
    (tmp_path / "results.csv").write_text(f"{header}\r\n", encoding="utf-8")
    assert is_attune_output(tmp_path / "results.csv")
