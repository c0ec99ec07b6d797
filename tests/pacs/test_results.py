"""From received instances to the report and the overlay, with the scheduler stepped in this process."""

import csv
import os
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
from pydicom import dcmread, uid
from pynetdicom import AE, evt

from attune.errors import ArgumentError
from attune.imaging.volume import Volume
from attune.service.worker_process import InlineWorker, WorkerCrashedError
from attune_site.config import load_site_config
from attune_site.erasure.participant import erase_participant
from attune_site.inference.drift_monitor import DriftMonitor
from attune_site.pacs import retry_schedule, tasks
from attune_site.pacs import scheduler as scheduler_module
from attune_site.pacs.delivery import ResultSender
from attune_site.pacs.network import PacsError
from attune_site.pacs.source_headers import list_frames
from attune_site.pacs.study_store import StudyStore
from tests.support.browser import open_in_chromium
from tests.support.in_process_site import activate_model, run_site_command
from tests.support.pacs_peers import list_iod_errors, run_storescu
from tests.support.pacs_site import list_rows, read_report, write_study
from tests.support.scan_files import AXIS_ORDERS, create_dataset, reorder_axes

QUIET_SECONDS = 100
REJECTION_SECONDS = QUIET_SECONDS * scheduler_module.REJECTION_QUIET_PERIODS


class SteppedSite:
    """A site whose scheduler has a clock that only `advance` moves."""

    def __init__(self, home, port, monkeypatch):
        self.home, self.port, self.store, self._offset = home, port, StudyStore(home), 0
        self.config = load_site_config(home)
        self.scheduler = scheduler_module.StudyScheduler(home, InlineWorker())
        clock = SimpleNamespace(time=lambda: time.time() + self._offset, monotonic=lambda: self._offset)
        monkeypatch.setattr(scheduler_module, "time", clock)
        monkeypatch.setattr(retry_schedule, "time", clock)

    def send(self, files, *options):
        self._offset = 0
        assert run_storescu(self.port, files, *options).returncode == 0

    def advance(self, seconds=QUIET_SECONDS, listening_since=0):
        self._offset += seconds
        while self.scheduler.score_next_study(self.config, listening_since):
            pass
        return list_rows(self.home)

    def list_outbox(self, kind="*"):
        """Return the report first."""
        return sorted(self.store.root.glob(f"studies/*/outbox/*-{kind}/*.dcm"))


@pytest.fixture
def empty_site(start_receiver, monkeypatch):
    return SteppedSite(*start_receiver(pacs_quiet_seconds=QUIET_SECONDS), monkeypatch)


@pytest.fixture
def site(empty_site, model):
    activate_model(empty_site.home, model)
    return empty_site


def convert_to_enhanced(files, path):
    """Write the slices as one Enhanced MR object, in reverse order."""
    slices = list(map(dcmread, reversed(files)))
    image = dcmread(files[0])
    image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID = uid.EnhancedMRImageStorage
    image.NumberOfFrames, image.PixelData = len(slices), b"".join(item.PixelData for item in slices)
    measures = create_dataset(PixelSpacing=image.PixelSpacing, SliceThickness=image.SliceThickness)
    orientation = create_dataset(ImageOrientationPatient=image.ImageOrientationPatient)
    image.SharedFunctionalGroupsSequence = [
        create_dataset(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
    ]
    image.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            FrameContentSequence=[
                create_dataset(InStackPositionNumber=number, DimensionIndexValues=[1, number])
            ],
            PlanePositionSequence=[create_dataset(ImagePositionPatient=item.ImagePositionPatient)],
        )
        for number, item in enumerate(slices, 1)
    ]
    del image.PixelSpacing, image.SliceThickness, image.ImageOrientationPatient, image.ImagePositionPatient
    image.save_as(path)
    return [path]


def test_study_waits_for_quiet_period_and_model(empty_site, model, volumes, tmp_path):
    site = empty_site
    site.send(write_study(volumes[0], tmp_path / "in"))
    assert [row.status for row in site.advance(REJECTION_SECONDS)] == ["waiting"]
    activate_model(site.home, model)
    assert [row.status for row in site.advance(0, time.time() + REJECTION_SECONDS)] == ["waiting"]
    (row,) = site.advance(0)
    assert row.prediction in model.manifest.classes
    assert (row.model_id, row.study_date, row.delivery) == (model.id, "2026-03-14", "queued")


def test_results_are_valid_dicom_despite_invalid_source_attributes(site, volumes, tmp_path):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller^Zoë", "PatientSex": "U"}
    site.send(write_study(volumes[0], tmp_path / "in", PatientBirthDate="00000000", **tags))
    (row,) = site.advance()
    report, *overlay = site.list_outbox()
    values = read_report(report)
    assert (values["Prediction"], values["Status"]) == (row.prediction, row.status)
    assert values[row.prediction] == pytest.approx(row.probability, abs=1e-3)
    assert "RESEARCH USE ONLY" in values["Notice"]
    for file in (report, overlay[0]):
        assert not list_iod_errors(file)
        instance = dcmread(file)
        assert (instance.PatientName, instance.AccessionNumber) == ("Müller^Zoë", "ACC0001")
        assert instance.SeriesDescription.startswith("RESEARCH ONLY")


def test_encodings_and_orientations_give_the_same_result(site, volumes, tmp_path):
    volume = volumes[0]
    reference = write_study(volume, tmp_path / "0", 0)
    site.send(reference)
    site.send(convert_to_enhanced(write_study(volume, tmp_path / "1", 1), tmp_path / "enhanced.dcm"))
    site.send(write_study(reorder_axes(volume, AXIS_ORDERS[29]), tmp_path / "2", 2))
    encoders = {"-xs": ["dcmcjpeg"], "-xt": ["dcmcjpls"], "-xr": ["dcmcrle"], "-xb": ["dcmconv", "+tb"]}
    for number, (option, encoder) in enumerate(encoders.items(), 3):
        files = convert_to_enhanced(
            write_study(volume, tmp_path / option, number), tmp_path / f"{number}.dcm"
        )
        files = write_study(volume, tmp_path / "classic", number) if option == "-xs" else files
        for file in files:
            subprocess.run([*encoder, file, file], check=True)
        site.send(files, option)
    stored_syntaxes = {
        dcmread(f).file_meta.TransferSyntaxUID for f in site.store.root.glob("studies/*/images/*")
    }
    assert {uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.RLELossless} <= stored_syntaxes
    probabilities = [row.probability for row in site.advance(REJECTION_SECONDS)]
    assert probabilities == pytest.approx([probabilities[0]] * 7, abs=1e-4)

    # Every overlay has the same color at the same position, and is black where the source is.
    colors_by_study = {}
    for instance in map(dcmread, site.list_outbox()):
        if instance.Modality == "OT":
            indices = np.argwhere(instance.pixel_array.any(axis=2))
            affine = list_frames([instance])[0].affine
            positions = map(tuple, np.rint(indices @ affine[:3, :2].T + affine[:3, 3]).tolist())
            colors = instance.pixel_array[tuple(indices.T)].astype(int)
            colors_by_study.setdefault(instance.PatientID, {}).update(zip(positions, colors, strict=True))
    expected = colors_by_study["MRN0000"]
    bright_voxels = np.argwhere(volume.data > 50) @ volume.affine[:3, :3].T + volume.affine[:3, 3]
    assert set(map(tuple, np.rint(bright_voxels).tolist())) <= expected.keys()
    assert any(np.ptp(color) > 0 for color in expected.values())
    for colors in colors_by_study.values():
        assert max(np.abs(colors.get(position, 0) - color).max() for position, color in expected.items()) <= 8


def test_preprocessing_during_the_quiet_period_is_reused(site, volumes, tmp_path, monkeypatch):
    site.send(write_study(volumes[0], tmp_path / "in"))
    assert [row.status for row in site.advance(5)] == ["waiting"]
    monkeypatch.delattr("attune.imaging.dataset.scan_preparation.run_pipeline")
    assert site.advance()[0].prediction
    assert not list(site.store.root.glob("studies/*/cache"))


def test_resend_and_late_series_do_not_repeat_a_result(site, volumes, tmp_path):
    files = write_study(volumes[0], tmp_path / "in")
    site.send(files)
    rows, outbox = site.advance(), site.list_outbox()
    site.send(files + write_study(volumes[1], tmp_path / "late", SeriesNumber=9))
    assert (site.advance(REJECTION_SECONDS), site.list_outbox()) == (rows, outbox)
    assert not site.store.list_queue("scoring")


def test_incomplete_study_is_not_rejected_if_it_completes_in_time(site, volumes, tmp_path):
    files = write_study(volumes[0], tmp_path / "in")
    site.send(files[:5])
    assert [row.status for row in site.advance()] == ["waiting"]
    site.send(files[5:])
    assert site.advance()[0].prediction
    assert not site.list_outbox("rejected")


def test_rejection_has_a_reason_and_is_replaced_once_by_a_score(site, volumes, tmp_path):
    files = write_study(volumes[0], tmp_path / "in")
    for part in (files[:5], files[5:7]):
        site.send(part)
        assert [row.status for row in site.advance(REJECTION_SECONDS)] == ["rejected"]
    (rejection,) = site.list_outbox()
    assert "too few slices" in read_report(rejection)["Reason"]
    assert "Prediction" not in read_report(rejection)
    site.send(files[7:])
    (row,) = site.advance()
    report = site.list_outbox("scored")[0]
    predecessor = dcmread(report).PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    assert predecessor.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == dcmread(rejection).SOPInstanceUID
    assert row.prediction
    assert not list_iod_errors(rejection) + list_iod_errors(report)


def test_out_of_distribution_study_has_no_diagnosis(empty_site, model, volumes, tmp_path):
    activate_model(empty_site.home, model.with_manifest(preparation="attune"))
    empty_site.send(write_study(volumes[0], tmp_path / "in"))
    (row,) = empty_site.advance()
    (report,) = empty_site.list_outbox()
    assert (row.status, row.prediction, row.probability) == ("out_of_distribution", None, None)
    assert read_report(report)["Reason"] == row.reason
    assert not read_report(report).keys() & {"Prediction", *model.manifest.classes}


def test_each_named_model_reports_and_feeds_its_drift_monitor(site, study, model, volumes, tmp_path):
    import attune

    cohort = attune.open_cohort(study.source, model.manifest.recipe, attune.DataOptions(label_column="age"))
    settings = attune.TrainSettings(preset="compact", epochs=1, objective="regression", priors=False)
    activate_model(site.home, age_model := attune.train(cohort, settings))
    site.send(write_study(volumes[0], tmp_path / "in"))
    rows = {row.model_id: row for row in site.advance()}
    assert rows.keys() == {model.id, age_model.id}
    row, report = rows[age_model.id], next(f for f in site.list_outbox() if age_model.id in str(f))
    values = read_report(report)
    assert (
        values["Lower end of the 90% interval"] < values["Estimate"] < values["Upper end of the 90% interval"]
    )
    assert values["Estimate"] == pytest.approx(row.estimate, rel=1e-3)
    assert not list_iod_errors(report)
    assert all(DriftMonitor(site.home).get_drift_result(model_id) for model_id in rows)


def test_crashing_study_is_rejected_and_blocks_no_other(site, volumes, tmp_path, monkeypatch):
    def crash_for_first_patient(request, *, progress):
        if request.study.patient_id == "MRN0001":
            raise WorkerCrashedError("The worker process exited with code -11.")
        return score_study(request, progress=progress)

    score_study = tasks.score_study
    monkeypatch.setattr(tasks, "score_study", crash_for_first_patient)
    for number in (1, 2):
        site.send(write_study(volumes[0], tmp_path / str(number), number))
    assert {row.patient_id for row in site.advance() if row.prediction} == {"MRN0002"}
    for _ in range(3):
        site.advance(REJECTION_SECONDS)
    assert read_report(*site.list_outbox("rejected"))["Reason"].startswith("failed: ")
    assert not site.store.list_queue("scoring")


def test_damaged_model_rejects_no_study(site, model, volumes, tmp_path):
    model_file = site.home.models_directory / f"{model.id}.attune"
    model_file.write_bytes(b"damaged")
    site.send(write_study(volumes[0], tmp_path / "in"))
    for _ in range(8):
        assert [row.status for row in site.advance(REJECTION_SECONDS)] == ["waiting"]
    model_file.write_bytes(model.to_bytes())
    assert site.advance(REJECTION_SECONDS)[0].prediction


def test_delivery_survives_an_outage_and_a_refused_study(site, volumes, tmp_path):
    def handle_store(event):
        if event.dataset.PatientID in refused_patients and event.dataset.Modality == "OT":
            return 0xA700
        received_uids.append(event.dataset.SOPInstanceUID)
        return 0

    for number in (1, 2):
        site.send(write_study(volumes[0], tmp_path / str(number), number))
    site.advance()
    expected_uids = sorted(dcmread(file).SOPInstanceUID for file in site.list_outbox())
    sender, refused_patients, received_uids = ResultSender(site.store), {"MRN0001"}, []
    with pytest.raises(PacsError, match="does not respond"):
        sender.send_results(site.config)
    entity = AE("ORTHANC")
    for sop_class in (uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage):
        entity.add_supported_context(sop_class, uid.ImplicitVRLittleEndian)
    address = "127.0.0.1", site.config.get_archive().port
    entity.start_server(address, block=False, evt_handlers=[(evt.EVT_C_STORE, handle_store)])
    try:
        sender.send_results(site.config)
        assert {row.patient_id: row.delivery for row in site.advance()} == {
            "MRN0001": "queued",
            "MRN0002": "delivered",
        }
        refused_patients.clear()
        sender.send_results(site.config)
    finally:
        entity.shutdown()
    assert sorted(received_uids) == expected_uids
    assert not site.list_outbox()
    assert not site.store.list_queue("delivery")


def test_retention_deletes_images_and_keeps_results(site, volumes, tmp_path):
    site.send(write_study(volumes[0], tmp_path / "scored", 1))
    site.advance()
    site.send(write_study(volumes[0], tmp_path / "unscored", 2))
    for directory in site.store.root.glob("studies/*/images"):
        os.utime(directory, (0, 0))
    site.send(write_study(volumes[0], tmp_path / "recent", 3))
    site.store.remove_expired_images(86400)
    assert {dcmread(file).PatientID for file in site.store.root.glob("studies/*/images/*")} == {"MRN0003"}
    rows = {row.patient_id: row for row in list_rows(site.home)}
    assert (rows["MRN0001"].delivery, rows["MRN0002"].status) == ("queued", "expired")


def test_erasure_leaves_no_trace_of_the_patient(site, volumes, tmp_path):
    for number in (1, 2):
        site.send(write_study(volumes[number], tmp_path / str(number), number))
    site.advance()
    site.store.get_retrieval_directory("1.5").mkdir(parents=True)
    site.send(write_study(volumes[0], tmp_path / "retrieved", 1, StudyInstanceUID="1.5"))
    exports = [tmp_path / "worklist.csv", tmp_path / "worklist.html"]
    for path in exports:
        run_site_command(site.home, "pacs", "worklist", "--out", path)
    assert erase_participant(site.home, "sub-mrn0001").pacs_studies == 1
    content = b"".join(file.read_bytes() for file in [*site.home.root.rglob("*"), *exports] if file.is_file())
    assert all("MRN0002" in path.read_text() for path in exports)
    assert not [text for text in (b"MRN0001", b"ACC0001", b"Patient1", b"1.2.999.7777.1") if text in content]
    assert len(site.store.list_queue("delivery")) == 1


def test_worklist_keeps_header_text_as_text(site, tmp_path):
    volume = Volume(np.zeros((4, 4, 1)), np.eye(4))
    for number, accession in enumerate(["=1+1", "<img src=x>"]):
        site.send(write_study(volume, tmp_path / str(number), number, AccessionNumber=accession))
    table, page, other = tmp_path / "worklist.csv", tmp_path / "worklist.html", tmp_path / "other.csv"
    for path in (table, table, page):
        assert run_site_command(site.home, "pacs", "worklist", "--out", path).exit_code == 0
    assert {row["accession_number"] for row in csv.DictReader(table.open())} == {"'=1+1", "<img src=x>"}
    dom, console = open_in_chromium(page)
    assert "&lt;img src=x&gt;" in dom
    assert not console  # which would report a wrong script hash
    other.write_text("participant_id\n")
    assert isinstance(
        run_site_command(site.home, "pacs", "worklist", "--out", other).exception, ArgumentError
    )
