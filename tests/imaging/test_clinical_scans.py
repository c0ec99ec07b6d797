import warnings
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from attune.cohort.options import DataOptions
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.preprocessing import brain_extraction
from attune.imaging.preprocessing.deepbet_network import DeepbetNetwork, read_weights
from attune.imaging.preprocessing.outliers import MAX_RATIO_IN_BRAIN, MAX_RATIO_IN_HEAD, replace_outliers
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.template import load_brain_mask
from attune.imaging.volume import Volume, compute_bounding_box, compute_dice
from attune.schema.recipe import Recipe
from benchmarks import preprocess_heads as heads

GRID = Recipe()


@pytest.fixture(scope="module")
def clean_brain(head):
    return run_pipeline(head.volume, GRID, preprocessed=False)[1].astype(np.float32)


def resample_to_thick_slices(volume, thickness_factor):
    affine = volume.affine @ np.diag([1, 1, thickness_factor, 1])
    shape = (*volume.data.shape[:2], int(volume.data.shape[2] / thickness_factor))
    return Volume(volume.resample(shape, affine), affine)


@pytest.mark.parametrize(
    ("thickness_factor", "preprocessed"),
    [(1, False), (2.5, False), (1, True)],
    ids=["raw", "5 mm", "aligned"],
)
def test_real_flair_is_rejected_as_not_t1(real_data, thickness_factor, preprocessed):
    flair = heads.load_volume(real_data / "clinical" / "flair_brain.nii.gz")
    flair = resample_to_thick_slices(flair, thickness_factor)
    if preprocessed:
        flair = Volume(run_pipeline(flair, GRID, preprocessed=False)[1].astype(np.float32), GRID.affine)
    assert run_pipeline(flair, GRID, preprocessed=preprocessed)[0].code == "not_t1"


def test_real_axial_head_is_extracted(real_data):
    axial_head = heads.load_volume(real_data / "clinical" / "axial_t1_head.nii.gz")
    result, data = run_pipeline(axial_head, GRID, preprocessed=False)
    assert result.code is None
    assert compute_dice(data > 0, load_brain_mask(GRID)) > 0.93


def test_masked_slab_gives_same_brain_as_whole_head(head, clean_brain):
    masked = head.replace_data(head.volume.data * ndimage.binary_dilation(head.brain, iterations=7))
    slab = masked.crop((slice(None), slice(None), compute_bounding_box(head.brain, margin=2)[2]))
    result, data = run_pipeline(slab, GRID, preprocessed=False)
    assert result.code is None
    assert np.corrcoef(data.ravel(), clean_brain.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("factor", [6, 1e33, -30])
def test_extreme_voxels_do_not_change_raw_head(head, clean_brain, factor):
    data = head.volume.data.copy()
    x, y, z = np.argwhere(head.brain).mean(axis=0).astype(int) + 12
    data[x : x + 2, y : y + 2, z] = factor * head.median_intensity
    result, brain = run_pipeline(head.replace_data(data), GRID, preprocessed=False)
    assert (result.code, result.clipped_voxels) == (None, 4)
    difference = np.abs(brain - clean_brain)[load_brain_mask(GRID)]
    assert difference.max() < 0.25
    assert difference.mean() < 0.02


def test_overflowed_voxels_are_noted(aligned_directory, make_brain):
    overflowed = (make_brain(1).data * 30).clip(0, 32767).astype(np.int16)
    overflowed[20, 30, 22:25] = -32000
    heads.save_volume(Volume(overflowed, GRID.affine), aligned_directory / "001_T1.nii.gz")
    cohort = open_cohort(aligned_directory, GRID, DataOptions(preprocessed=True))
    assert [(problem.code, "3 voxels" in problem.message) for problem in cohort.problems] == [
        ("clipped", True)
    ]
    assert len(cohort) == 3


@settings(max_examples=20, derandomize=True)
@given(
    scale=st.sampled_from([1e-6, 1, 1e6]),
    offset=st.sampled_from([0, -1024, 32768]),
    spike=st.sampled_from([-1e5, 1e5, 1e20]),
    block_size=st.integers(1, 4),
    corner=st.tuples(*[st.integers(0, 45)] * 3),
)
def test_replace_outliers_changes_only_extreme_voxels(make_brain, scale, offset, spike, block_size, corner):
    clean = (make_brain().data + offset) * np.float32(scale)
    block = tuple(slice(start, start + block_size) for start in corner)
    data = clean.copy()
    data[block] = spike * scale
    corrected, clipped_count = replace_outliers(Volume(data, GRID.affine), MAX_RATIO_IN_HEAD)
    assert clipped_count == block_size**3
    assert clean.min() <= corrected.data.min() <= corrected.data.max() <= clean.max()
    corrected.data[block] = clean[block]
    np.testing.assert_array_equal(corrected.data, clean)


def test_bright_lesion_is_not_replaced(make_brain):
    brain = make_brain()
    brain.data[15:18, 28:31, 26:29] = 4000
    assert replace_outliers(brain, MAX_RATIO_IN_BRAIN)[1] == 0


def test_brain_extraction_works_without_torchscript(head, clean_brain, monkeypatch):
    monkeypatch.delattr(torch.jit, "load", raising=False)
    brain_extraction.load_network.cache_clear()
    np.testing.assert_allclose(run_pipeline(head.volume, GRID, preprocessed=False)[1], clean_brain, atol=0.01)


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="needs TorchScript as the reference")
@pytest.mark.parametrize("has_onednn", [True, False])
def test_deepbet_network_matches_torchscript(head, monkeypatch, has_onednn):
    if not has_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    inputs = torch.from_numpy(head.volume.data / head.volume.data.max())[None, None]
    inputs = torch.nn.functional.interpolate(inputs, 64)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode():
        reference = torch.jit.load(str(distribution("deepbet").locate_file("data/models/bbox_model.pt")))
        expected = reference.eval()(inputs)[0, 1]
        actual = DeepbetNetwork(read_weights(), torch.device("cpu"))(inputs)
    assert 0.02 < expected.mean() < 0.5
    np.testing.assert_allclose(actual, expected, atol=1e-3)
