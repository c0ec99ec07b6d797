import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from attune.cohort.options import DataOptions
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.native import to_native
from attune.imaging.preprocessing.n4 import estimate_log_field
from attune.imaging.volume import Volume, apply_axis_matrices, dilate_mask, fill_holes, keep_largest_component
from attune.schema.recipe import Recipe
from attune.workflows.preprocess import preprocess
from benchmarks.preprocess_heads import save_volume
from tests.support.scan_files import AXIS_ORDERS, FORMATS, reorder_axes

LEFT_MARKER_MM = np.array([-32.0, -20, 30])
ANGLES = st.tuples(*[st.integers(-17, 17)] * 3)


def make_pose(angles, shift=(40, -300, 25)):
    return from_matvec(Rotation.from_euler("xyz", angles, degrees=True).as_matrix(), shift)


def add_marker(volume):
    coordinates = apply_affine(volume.affine, np.moveaxis(np.indices(volume.data.shape), 0, -1))
    return Volume(
        np.where(np.linalg.norm(coordinates - LEFT_MARKER_MM, axis=-1) < 7, 2500, volume.data), volume.affine
    )


def locate_marker(data, affine):
    data = np.asarray(data, dtype=np.float32)
    return apply_affine(affine, ndimage.center_of_mass(data > 0.75 * data.max()))


@pytest.mark.parametrize("file_format", FORMATS)
@settings(max_examples=5)
@given(order=st.sampled_from(AXIS_ORDERS))
def test_preprocessed_scan_preserves_laterality(tmp_path_factory, make_brain, file_format, order):
    directory = tmp_path_factory.mktemp("scan")
    FORMATS[file_format](reorder_axes(add_marker(make_brain()), order), directory)
    cohort = open_cohort(directory, Recipe(), DataOptions(preprocessed=True))
    assert (
        np.linalg.norm(locate_marker(cohort.scans[0].load_volume(), cohort.recipe.affine) - LEFT_MARKER_MM)
        < 2
    )


@settings(max_examples=6)
@given(file_format=st.sampled_from(list(FORMATS)), order=st.sampled_from(AXIS_ORDERS), angles=ANGLES)
def test_registration_and_inverse_preserve_laterality(
    tmp_path_factory, make_brain, file_format, order, angles
):
    directory = tmp_path_factory.mktemp("scan")
    FORMATS[file_format](
        reorder_axes(add_marker(make_brain()).apply_transform(make_pose(angles)), order), directory
    )
    cohort = open_cohort(directory, Recipe())
    (scan,) = cohort.scans
    assert np.linalg.norm(locate_marker(scan.load_volume(), cohort.recipe.affine) - LEFT_MARKER_MM) < 3
    native = to_native(scan.load_volume(), scan, cohort.recipe)
    assert (
        np.linalg.norm(
            locate_marker(native.dataobj, native.affine) - apply_affine(make_pose(angles), LEFT_MARKER_MM)
        )
        < 3
    )


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        (Recipe(voxel_size=1), (193, 229, 193)),
        (Recipe(voxel_size=1, grid="mni152", normalisation="minmax"), (182, 218, 182)),
        (Recipe(voxel_size=2), (97, 115, 97)),
    ],
)
def test_preprocess_writes_recipe_grid_and_itk_transform(tmp_path, make_brain, recipe, shape):
    scan = save_volume(add_marker(make_brain()).apply_transform(make_pose((15, -10, 5))), tmp_path / "a.nii")
    (image,) = preprocess(scan, tmp_path / "out", recipe).images
    written = nib.load(image)
    data = written.get_fdata()
    assert data.shape == shape
    assert np.linalg.norm(locate_marker(data, written.affine) - LEFT_MARKER_MM) < 3
    assert (data.max() if recipe.normalisation == "minmax" else data[data > 0].mean()) == pytest.approx(
        1, 1e-2
    )
    transform = sitk.ReadTransform(str(next(image.parent.glob("*_xfm.txt"))))
    itk_output = sitk.Resample(sitk.ReadImage(scan), sitk.ReadImage(image), transform)
    assert (
        np.linalg.norm(locate_marker(sitk.GetArrayFromImage(itk_output).T, written.affine) - LEFT_MARKER_MM)
        < 3
    )


@given(angles=ANGLES, size=st.floats(0.5, 3), shift=st.tuples(*[st.floats(-4, 4)] * 3))
def test_sample_is_trilinear_with_zero_padding(angles, size, shift):
    volume = Volume(np.random.default_rng(0).random((9, 10, 11), dtype=np.float32), np.eye(4))
    grid = make_pose(angles, shift) @ np.diag([size, size, size, 1])
    expected = ndimage.affine_transform(
        volume.data, grid, output_shape=(7, 8, 6), order=1, mode="grid-constant"
    )
    np.testing.assert_allclose(volume.sample((7, 8, 6), grid), expected, atol=5e-3)


@given(angles=ANGLES, size=st.floats(0.5, 3), seed=st.integers(0, 99))
def test_enclosing_box_contains_whole_mask(angles, size, seed):
    mask = Volume((np.random.default_rng(seed).random((6, 6, 6)) > 0.9).astype(np.float32), 2 * np.eye(4))
    mask.affine[3, 3] = 1
    grid = make_pose(angles, (-12, -12, -12)) @ np.diag([size, size, size, 1])
    sampled = Volume(mask.sample((50, 50, 50), grid), grid)
    assert np.count_nonzero(sampled.crop(sampled.compute_enclosing_box(mask)).data) == np.count_nonzero(
        sampled.data
    )


@pytest.mark.parametrize(("voxel_size", "shape"), [(1, (182, 218, 182)), (2, (91, 109, 91))])
def test_mni152_grid_matches_fsl(voxel_size, shape):
    fsl_affine = from_matvec(np.diag([-voxel_size, voxel_size, voxel_size]), [90, -126, -72])
    expected = nib.as_closest_canonical(nib.Nifti1Image(np.zeros(shape, np.uint8), fsl_affine.astype(float)))
    recipe = Recipe(grid="mni152", voxel_size=1).replace(voxel_size=voxel_size)
    assert recipe.shape == shape
    np.testing.assert_array_equal(recipe.affine, expected.affine)


@pytest.mark.parametrize(("voxel_size", "is_equivalent"), [(1, True), (2, False)])
def test_version_1_recipe_keeps_its_grid(voxel_size, is_equivalent):
    stored = Recipe.model_validate_json(f'{{"version": 1, "grid": "mni152", "voxel_size": {voxel_size}}}')
    assert stored.affine[:3, 3].tolist() == [-91, -126, -72]
    assert stored.is_equivalent(Recipe(grid="mni152", voxel_size=voxel_size)) == is_equivalent


@given(seed=st.integers(0, 1000), shape=st.tuples(*[st.integers(1, 70)] * 3), order=st.sampled_from("CF"))
def test_apply_axis_matrices_matches_dense_product(seed, shape, order):
    rng = np.random.default_rng(seed)
    data = np.asarray(rng.normal(size=shape), np.float32, order=order)
    matrices = [np.triu(np.tril(rng.normal(size=(rng.integers(1, 80), size)), 3), -2) for size in shape]
    expected = np.einsum("xyz,ix,jy,kz->ijk", data, *matrices, optimize=True)
    np.testing.assert_allclose(apply_axis_matrices(data, matrices), expected, atol=1e-3)


@given(seed=st.integers(0, 1000), shape=st.tuples(*[st.integers(1, 12)] * 3), density=st.floats(0, 1))
def test_mask_operations_match_scipy(seed, shape, density):
    mask = np.random.default_rng(seed).random(shape) < density
    np.testing.assert_array_equal(dilate_mask(mask), ndimage.binary_dilation(mask))
    np.testing.assert_array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))
    labels = ndimage.label(mask)[0]
    largest = keep_largest_component(mask)
    assert largest.sum() == np.bincount(labels[mask], minlength=1).max()
    assert ndimage.label(largest)[1] == mask.any()


@settings(max_examples=5)
@given(seed=st.integers(0, 1000), shape=st.tuples(*[st.integers(10, 18)] * 3))
def test_n4_matches_itk(seed, shape):
    rng, points = np.random.default_rng(seed), np.indices(shape).T / shape - 0.5
    mask = (np.linalg.norm(points, axis=-1) < 0.5).T
    tissues = rng.choice([0.4, 0.75, 1], shape) * rng.normal(1, 0.03, shape)
    image = np.ascontiguousarray(tissues * np.exp(points @ rng.normal(0, 0.3, 3)).T, np.float32)
    itk_image, n4 = sitk.GetImageFromArray(image), sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations([5, 5, 10])
    n4.Execute(itk_image, sitk.GetImageFromArray(mask.astype(np.uint8)))
    expected = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(itk_image))
    assert expected[mask].std() > 0.003
    np.testing.assert_allclose(estimate_log_field(image, mask, [5, 5, 10]), expected, atol=1e-4)
