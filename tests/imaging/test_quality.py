from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from attune.imaging.dataset.resampling import resample_to_grid
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.volume import Volume, compute_dice
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import generate_cohort
from attune.simulate.diseases import DISEASES
from attune.simulate.settings import StudySettings
from attune.simulate.study import make_hospitals
from benchmarks import preprocess_heads as heads

GRID = Recipe()
EXPECTED_CODES = dict.fromkeys(
    ("T2", "FLAIR", "proton density", "one fMRI volume", "CT", "mask", "soft mask"), "not_t1"
)
EXPECTED_CODES |= {name: "cut_off" for name in heads.INVALID_ALTERATIONS if "cut off" in name} | {
    "blank slices": "cut_off"
}


def get_raw_code(volume, directory):
    heads.save_volume(volume, directory / "a.nii")
    return heads.get_qc_codes(directory)["a.nii"]


def get_preprocessed_code(volume):
    return run_pipeline(volume, GRID, preprocessed=True)[0].code


@pytest.mark.parametrize("name", heads.VALID_ALTERATIONS)
def test_valid_alteration_passes(tmp_path, head, name):
    assert get_raw_code(heads.VALID_ALTERATIONS[name](head), tmp_path) == "passed"


@pytest.mark.parametrize("name", heads.INVALID_ALTERATIONS)
def test_invalid_alteration_is_rejected(tmp_path, head, name):
    code = get_raw_code(heads.INVALID_ALTERATIONS[name](head), tmp_path)
    assert code not in ("passed", "failed")
    assert code == EXPECTED_CODES.get(name, code)


def test_real_head_matches_template_and_reference_mask(real_data, head):
    recipe = Recipe(voxel_size=2)
    result, data = run_pipeline(head.volume, recipe, preprocessed=False)
    assert (
        compute_dice(data > 0, resample_to_grid(real_data / "cerebra" / "brain_mask.nii.gz", recipe) > 0.5)
        >= 0.93
    )
    reference = (
        head.replace_data(head.brain)
        .apply_transform(np.array(result.to_mni))
        .sample(recipe.shape, recipe.affine)
    )
    assert compute_dice(data > 0, reference > 0.5) >= 0.95


def test_registration_recovers_known_rotation(head):
    assert np.max(heads.measure_rotation_errors(head, 30, [(1, 0, 0), (0, 1, 1)])) < 1


def test_bias_correction_removes_known_field(head):
    applied, residual = heads.measure_residual_bias(head)
    assert residual < applied / 5


def test_aligned_real_scan_passes_and_label_map_is_rejected(real_data):
    directory = real_data / "ixi_mni_2mm" / "sub-IXI096" / "anat"
    scan, labels = (heads.load_volume(directory / f"sub-IXI096_{kind}.nii.gz") for kind in ("T1w", "dseg"))
    assert run_pipeline(scan, GRID, preprocessed=False)[0].code is None
    assert get_preprocessed_code(scan) is None
    assert get_preprocessed_code(labels) == "not_t1"


def test_simulated_sites_pass():
    for seed in range(6):
        for site in make_hospitals(StudySettings(seed=seed)):
            random = np.random.default_rng(seed)
            participants = generate_cohort(
                replace(site, scan_count=3), DISEASES["alzheimer"], [load_template_brain()], GRID, random
            )
            assert [
                get_preprocessed_code(Volume(participant.volume, GRID.affine)) for participant in participants
            ] == [None] * 3


@pytest.mark.parametrize(
    "misalign",
    [
        lambda data: np.roll(data, 5, axis=1),
        lambda data: ndimage.rotate(data, 25, (1, 2), reshape=False, order=1),
        lambda data: ndimage.rotate(data, 25, (0, 1), reshape=False, order=1),
        lambda data: data[:, ::-1],
    ],
    ids=["shifted", "pitched", "yawed", "back to front"],
)
def test_preprocessed_scan_outside_mni_space_is_rejected(make_brain, misalign):
    assert get_preprocessed_code(Volume(misalign(make_brain().data), GRID.affine)) in ("not_mni", "cut_off")


def test_raw_head_is_rejected_as_preprocessed(head):
    assert get_preprocessed_code(head.volume) == "not_mni"


def test_preprocessed_scan_coarser_than_recipe_is_rejected(make_brain):
    assert run_pipeline(make_brain(), Recipe(voxel_size=2), preprocessed=True)[0].code == "too_coarse"
