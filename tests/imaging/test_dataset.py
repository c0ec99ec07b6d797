import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from attune.cohort.options import DataOptions
from attune.errors import ArgumentError, DataError, DeviceError
from attune.imaging.dataset import scan_preparation
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.dataset.cache import VolumeCache, prune_cache
from attune.imaging.result import PreprocessingResult
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe
from attune.workflows.preprocess import preprocess
from benchmarks import preprocess_heads as heads
from tests.support.scan_files import AXIS_ORDERS, FORMATS, reorder_axes

GRID, PREPROCESSED = Recipe(), DataOptions(preprocessed=True)


@pytest.fixture
def pipeline_calls(monkeypatch):
    """Return a list that gains one entry for each `run_pipeline` call."""
    calls, run_pipeline = [], scan_preparation.run_pipeline
    monkeypatch.setattr(
        scan_preparation, "run_pipeline", lambda *a, **k: calls.append(1) or run_pipeline(*a, **k)
    )
    return calls


def test_cache_recomputes_only_new_content_or_recipe(aligned_directory, make_brain, pipeline_calls):
    open_cohort(aligned_directory, GRID, PREPROCESSED)
    moved = aligned_directory.rename(aligned_directory.with_name("moved"))
    before = open_cohort(moved, GRID, PREPROCESSED).scans[0].load_volume()
    assert len(pipeline_calls) == 3
    heads.save_volume(make_brain(9), moved / "001_T1.nii.gz")
    assert not np.array_equal(open_cohort(moved, GRID, PREPROCESSED).scans[0].load_volume(), before)
    assert len(pipeline_calls) == 4
    open_cohort(moved, Recipe(voxel_size=8), PREPROCESSED)
    assert len(pipeline_calls) == 7


def test_interrupted_run_resumes_from_cache(aligned_directory, pipeline_calls):
    def interrupt(event):
        if event.done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_cohort(aligned_directory, GRID, PREPROCESSED, progress=interrupt)
    assert len(open_cohort(aligned_directory, GRID, PREPROCESSED)) == len(pipeline_calls) == 3


def test_cache_rebuilds_truncated_entry(aligned_directory):
    scan = open_cohort(aligned_directory, GRID, PREPROCESSED).scans[0]
    expected = np.array(scan.load_volume())
    scan.volume_path.write_bytes(b"")
    np.testing.assert_array_equal(
        open_cohort(aligned_directory, GRID, PREPROCESSED).scans[0].load_volume(), expected
    )


def test_unreadable_scan_does_not_stop_cohort(aligned_directory, make_brain):
    (aligned_directory / "002_T1.nii.gz").write_bytes(b"not a scan")
    with_nans = make_brain(3)
    with_nans.data[24, 28, 22:25] = np.nan
    heads.save_volume(with_nans, aligned_directory / "003_T1.nii.gz")
    cohort = open_cohort(aligned_directory, GRID, PREPROCESSED)
    assert [item.scan.participant_id for item in cohort.scans] == ["sub-001", "sub-003"]
    assert [problem.code for problem in cohort.problems] == ["unreadable", "non_finite"]
    assert np.isfinite(cohort.scans[1].load_volume()).all()


def test_converted_and_rescaled_duplicate_shares_split_group(aligned_directory, make_brain):
    FORMATS["mgz"](
        reorder_axes(Volume(make_brain(2).data * 3.7, GRID.affine), AXIS_ORDERS[29]), aligned_directory
    )
    cohort = open_cohort(aligned_directory, GRID, PREPROCESSED)
    assert [item.split_group for item in cohort.scans] == ["sub-001", "sub-002", "sub-003", "sub-002"]
    assert "duplicate" in [problem.code for problem in cohort.problems]


def test_defaced_or_rotated_duplicate_shares_split_group(tmp_path, real_data, head):
    heads.save_volume(head.volume, tmp_path / "a.nii")
    heads.save_volume(heads.deface(head), tmp_path / "b.nii")
    heads.save_volume(heads.rotate_head(head, head.make_rotation(10, (1, 0, 0))), tmp_path / "c.nii")
    shutil.copy(heads.list_real_heads(real_data)[0][0], tmp_path / "d.nii.gz")
    assert [item.split_group for item in open_cohort(tmp_path, GRID).scans] == ["sub-a"] * 3 + ["sub-d"]


def test_derivative_loads_as_same_cohort(tmp_path, aligned_directory, pipeline_calls):
    result = preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED)
    reloaded = open_cohort(tmp_path / "out", GRID, cache=tmp_path / "other cache")
    assert len(pipeline_calls) == 3
    for first, second in zip(result.cohort.scans, reloaded.scans, strict=True):
        assert replace(first.scan, path=None) == replace(second.scan, path=None, entities={})
        np.testing.assert_array_equal(first.load_volume(), second.load_volume())
    assert json.loads((tmp_path / "out/dataset_description.json").read_text())["DatasetType"] == "derivative"
    assert "\t=1+1" not in (tmp_path / "out/participants.tsv").read_text()


def test_derivative_update_removes_withdrawn_scan(tmp_path, aligned_directory):
    preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED)
    (aligned_directory / "002_T1.nii.gz").unlink()
    images = preprocess(aligned_directory, tmp_path / "out", GRID, PREPROCESSED).images
    assert sorted((tmp_path / "out").rglob("*_desc-preproc_T1w.nii.gz")) == images
    assert len(images) == 2


def test_preprocess_rejects_directory_with_other_files(aligned_directory):
    before = sorted(aligned_directory.iterdir())
    with pytest.raises(ArgumentError, match="Choose another --out"):
        preprocess(aligned_directory, aligned_directory, GRID, PREPROCESSED)
    assert sorted(aligned_directory.iterdir()) == before


@pytest.mark.parametrize("is_verified", [False, True])
@pytest.mark.parametrize(
    "zeroed", [slice(128, None), slice(140_000, 140_512)], ids=["all voxels", "one sector"]
)
def test_cache_rebuilds_zeroed_entry_of_right_size(aligned_directory, zeroed, is_verified):
    for _ in range(1 + is_verified):
        scan = open_cohort(aligned_directory, GRID, PREPROCESSED).scans[0]
    expected = np.array(scan.load_volume())
    content = np.fromfile(scan.volume_path, np.uint8)
    assert content[zeroed].any()
    content[zeroed] = 0
    content.tofile(scan.volume_path)
    np.testing.assert_array_equal(
        open_cohort(aligned_directory, GRID, PREPROCESSED).scans[0].load_volume(), expected
    )


def test_cache_reads_verified_volumes_again_only_after_reboot(aligned_directory, monkeypatch):
    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    for _ in range(2):
        open_cohort(aligned_directory, GRID, PREPROCESSED)
    suffixes, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: suffixes.append(path.suffix) or read_bytes(path))
    open_cohort(aligned_directory, GRID, PREPROCESSED)
    assert suffixes.count(".npy") == 0
    monkeypatch.setattr(psutil, "boot_time", lambda: 2.0)
    open_cohort(aligned_directory, GRID, PREPROCESSED)
    assert suffixes.count(".npy") == 3


def test_cohort_members_select_and_remove_labels(aligned_directory):
    cohort = open_cohort(aligned_directory, GRID, PREPROCESSED)
    assert cohort.select_labeled().split_groups == ["sub-001", "sub-002"]
    assert cohort.subset([0, 0, 2]).participant_count == 2
    with pytest.raises(DataError, match="No scan has a diagnosis"):
        cohort.remove_labels().select_labeled()
    with pytest.raises(DataError, match="model's recipe"):
        cohort.check_recipe(Recipe(voxel_size=8))


def test_device_is_resolved_for_raw_scans(tmp_path, make_brain):
    scan = heads.save_volume(make_brain(), tmp_path / "a.nii")
    with pytest.raises(DeviceError, match="cuda:99"):
        open_cohort(scan, GRID, device="cuda:99")


def test_prune_cache_keeps_used_entries_and_their_volumes(tmp_path):
    cache = VolumeCache(tmp_path, Recipe(), preprocessed=True)
    checksums = [cache.put_volume(np.full(2, value, np.float16)) for value in (1, 2)]
    for key, checksum in zip(("used", "unused", "shared"), [*checksums, checksums[0]], strict=True):
        cache.put(key, PreprocessingResult(volume=checksum))
    for path in tmp_path.rglob("*.*"):
        os.utime(path, (0, 0))
    assert cache.get("used")
    assert prune_cache(tmp_path, 30) == 3
    assert cache.get("used")
    assert not cache.get_volume_path(checksums[1]).exists()
