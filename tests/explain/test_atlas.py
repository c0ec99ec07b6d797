import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from openpyxl import Workbook

from attune.bundle.serialization import Bundle
from attune.errors import DataError, ModelError
from attune.explain.atlas import load_bundle_atlas, read_atlas
from attune.explain.region_names import read_region_names
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe

GRID = Recipe(voxel_size=8)
AFFINE = from_matvec(2 * np.eye(3), [-40, -40, -20])
NAMES = {3: "Left lobe", 7: "Right lobe", 1200: "Speck"}


def make_labels():
    """Return two lobes, and a region of one 2 mm voxel."""
    data = np.zeros((40, 30, 20), np.int16)
    data[2:15, 5:25, 4:16], data[25:38, 5:25, 4:16], data[21, 13, 9] = 3, 7, 1200
    return data


def save_atlas(directory, data=None, affine=AFFINE):
    nib.Nifti1Image(make_labels() if data is None else data, affine).to_filename(directory / "own.nii.gz")
    return directory / "own.nii.gz"


@pytest.mark.parametrize("axes", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_compute_scores_equals_region_mean_for_any_region_size(tmp_path, axes):
    nib.Nifti1Image(make_labels(), AFFINE).as_reoriented(np.array(axes)).to_filename(tmp_path / "own.nii")
    atlas = read_atlas(tmp_path / "own.nii", GRID)
    maps = np.random.default_rng(0).normal(size=(2, *GRID.shape)).astype(np.float32)
    fine = [Volume(volume, GRID.affine).sample(make_labels().shape, AFFINE) for volume in maps]
    assert [region.number for region in atlas.regions] == list(NAMES)
    expected = [[volume[make_labels() == n].mean() for n in NAMES] for volume in fine]
    np.testing.assert_allclose(atlas.compute_scores(maps), expected, atol=1e-5)
    np.testing.assert_allclose(
        atlas.volumes_ml, [0.008 * (make_labels() == n).sum() for n in NAMES], rtol=1e-4
    )


@pytest.mark.parametrize(
    "text",
    [
        "index\tname\tcolor\n3\tLeft lobe\t#f00\n7\tRight lobe\t#0f0\n1200\tSpeck\t#00f\n",
        "\ufeffMy atlas;\r\n\r\nROI name;ID\r\nLeft lobe;3,0\r\nRight lobe;7\r\n;\r\nSpeck;1200\r\n",
        "label,region\n3,Left lobe\n7,Right lobe\n1200,Speck\n",
        "3,Left lobe\n7,Right lobe\n1200,Speck\n",
        "# A lookup table\n3   Left lobe  220 216 20 0\n7\tRight lobe\t1 2 3 0\n\n1200 Speck 0 0 0 0\n",
    ],
)
def test_read_atlas_parses_common_name_table_formats(tmp_path, text):
    (tmp_path / "own.txt").write_bytes(text.encode())
    assert {region.number: region.name for region in read_atlas(save_atlas(tmp_path), GRID).regions} == NAMES


def test_read_region_names_supports_hemisphere_columns(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Other ID", "Label Name", "RH Label", "LH Labels"])
    workbook.active.append([2002, "lobe", 7, 3])
    workbook.save(tmp_path / "names.xlsx")
    assert read_region_names(tmp_path / "names.xlsx") == {3: "Left lobe", 7: "Right lobe"}


def test_read_atlas_ignores_labels_table_of_another_atlas(tmp_path):
    rows = [f"{number},Other {number}" for number in (1, *NAMES)]
    (tmp_path / "labels.csv").write_text("\n".join(["index,name", *rows]))
    assert not read_atlas(save_atlas(tmp_path), GRID).has_names
    (tmp_path / "labels.csv").write_text("\n".join(["index,name", *rows[1:]]))
    assert read_atlas(save_atlas(tmp_path), GRID).regions[0].name == "Other 3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("index,name\n3,Right lobe\n7,Left lobe", "mirrored"),
        ("index,name\n1,a\n2,b\n3,c", "names 1 of the 3"),
        ("index,name\n3,a\n3,b", "row 3: region 3 has two names"),
        ("index,name\n3,a\nseven,b", "row 3: 'seven'"),
        ("lobe\nspeck", "names no region"),
        ("index,volume\n3,12.5\n7,11.9", "names no region"),
    ],
)
def test_read_atlas_rejects_invalid_names(tmp_path, text, message):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_atlas(save_atlas(tmp_path), GRID, tmp_path / "names.csv")


@pytest.mark.parametrize(
    ("data", "affine", "message"),
    [
        (make_labels() / np.float32(9), AFFINE, "not an atlas"),
        (0 * make_labels(), AFFINE, "not an atlas"),
        (np.random.default_rng(0).integers(1, 200, (20, 20, 20), np.int16), AFFINE, "not an atlas"),
        (np.stack([make_labels()] * 2, -1), AFFINE, "one 3D volume"),
        (make_labels(), np.diag([2.0, 2, 2, 1]) + np.eye(4, k=3) * 60, "MNI space"),
    ],
)
def test_read_atlas_rejects_invalid_volume(tmp_path, data, affine, message):
    with pytest.raises(DataError, match=message):
        read_atlas(save_atlas(tmp_path, data, affine), GRID)


def test_load_bundle_atlas_round_trips_and_rejects_corrupt_indices(model, study):
    original, stored = read_atlas(study.directory / "blocks.nii.gz", GRID), load_bundle_atlas(model)
    assert stored.regions == original.regions
    assert (stored.overlap_ml != original.overlap_ml).nnz == 0
    corrupt = Bundle(model.manifest, model.tensors | {"atlas.voxels": model.tensors["atlas.voxels"] + 10**6})
    with pytest.raises(ModelError, match="atlas is corrupt"):
        load_bundle_atlas(corrupt)


def test_read_atlas_finds_cerebra_names(real_data):
    names = {r.number: r.name for r in read_atlas(real_data / "cerebra/atlas.nii.gz", GRID).regions}
    assert (len(names), names[48], names[99]) == (102, "Right Hippocampus", "Left Hippocampus")
