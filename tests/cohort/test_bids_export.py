import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.cohort.bids_export import assign_sessions, get_session_directory, write_tables
from attune.cohort.loader import load_cohort
from attune.cohort.records import Scan, count_participants
from attune.errors import StorageError
from tests.support.scan_files import write_files

SCANS = st.builds(
    Scan,
    participant_id=st.sampled_from(["sub-A1", "sub-A-1", "sub-A_1", "sub-007", "sub-x" + "9" * 300]),
    session_id=st.sampled_from([None, "ses-1.1", "ses-11", "ses-?", "ses-20100105", "ses-20200105"]),
    age=st.sampled_from([None, 70.0, 73.5]),
    label=st.sampled_from([None, "AD", "CN"]),
)


def write_derivative(directory, scans):
    """Write the tables and an empty image for each scan, and return the images' paths."""
    scans = assign_sessions(scans)
    write_tables(directory, scans, "dx")
    session_directories = map(get_session_directory, scans)
    names = [d / "anat" / f"{'_'.join(d.parts)}_run-{n}_T1w.nii" for n, d in enumerate(session_directories)]
    write_files(directory, dict.fromkeys(names, ""))
    return [directory / name for name in names]


def append_column(path, *cells):
    lines = path.read_text().splitlines()
    path.write_text("".join(f"{line}\t{cell}\n" for line, cell in zip(lines, cells, strict=True)))


@given(st.lists(SCANS, min_size=1, max_size=6))
def test_derivative_reads_back_with_each_scans_own_values(scans):
    with tempfile.TemporaryDirectory() as directory:
        paths = write_derivative(Path(directory), scans)
        loaded = {s.path: (s.participant_id, s.age, s.label) for s in load_cohort(Path(directory)).scans}
        assert loaded == {p: (s.participant_id, s.age, s.label) for p, s in zip(paths, scans, strict=True)}


def test_id_without_letters_gets_a_label(tmp_path):
    write_derivative(tmp_path, [Scan("sub-***"), Scan("sub-???"), Scan("sub-P01", age=70)])
    assert len({scan.participant_id for scan in load_cohort(tmp_path).scans}) == 3


def test_derivative_keeps_participant_count_of_uncertain_ids(tmp_path):
    write_derivative(tmp_path, [Scan(f"sub-P{number}", id_source="unmatched") for number in range(3)])
    assert count_participants(load_cohort(tmp_path).scans) == 0


def test_update_keeps_added_column_and_drops_withdrawn_one(tmp_path):
    write_derivative(tmp_path, [Scan("sub-1", age=70, columns={"name": "Smith"})])
    append_column(tmp_path / "participants.tsv", "MMSE", "28")
    sidecar = tmp_path / "participants.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"MMSE": {"Description": "score"}}))
    for _ in range(2):
        write_derivative(tmp_path, [Scan("sub-1", age=71), Scan("sub-2", age=60)])
    assert [(scan.age, scan.columns) for scan in load_cohort(tmp_path).scans] == [
        (71, {"mmse": "28"}),
        (60, {}),
    ]
    assert json.loads(sidecar.read_text())["MMSE"] == {"Description": "score"}


def test_update_keeps_ages_that_source_lacks(tmp_path):
    write_derivative(tmp_path, [Scan("sub-1")])
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-1\t70\n")
    write_derivative(tmp_path, [Scan("sub-1")])
    assert load_cohort(tmp_path).scans[0].age == 70


def test_update_refuses_to_overwrite_added_column(tmp_path):
    write_derivative(tmp_path, [Scan("sub-1", age=70)])
    append_column(tmp_path / "participants.tsv", "dx", "AD")
    with pytest.raises(StorageError, match="column 'dx'"):
        write_derivative(tmp_path, [Scan("sub-1", age=70, label="CN")])
    assert load_cohort(tmp_path).scans[0].label == "AD"


def test_scan_exposes_bids_entities(load_directory):
    cohort = load_directory("sub-01/ses-1/anat/sub-01_ses-1_acq-fast_run-10_T1w.nii.gz")
    assert list(cohort.scans[0].entities.items()) == [("acq", "fast"), ("run", "10")]
