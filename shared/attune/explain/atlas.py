"""Atlases of labeled regions, and the mean of a map in each region."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray
from scipy import sparse

from attune.bundle.serialization import Bundle
from attune.cohort.tables.column_detection import split_words
from attune.errors import DataError, DataUnavailableError, ModelError
from attune.explain.region_names import find_names_file, read_region_names
from attune.imaging.errors import ScanRejectedError
from attune.imaging.io.reader import open_image, read_voxels
from attune.imaging.template import load_brain_mask
from attune.imaging.volume import Volume, Voxels
from attune.schema.manifest import MAX_REGIONS, Region
from attune.schema.recipe import Recipe

# Minimum fraction of an atlas's volume inside the template's brain mask.
_MIN_INSIDE_FRACTION = 0.75
# Minimum fraction of labeled voxels whose neighbor has the same label. An intensity image has far fewer.
_MIN_CONTIGUOUS_FRACTION = 0.25
_DEFAULT_NAME_FORMAT = "Region {}"


@dataclass(frozen=True)
class Atlas:
    """An atlas on a model's grid.

    Attributes:
        regions: The number and name of each region.
        overlap_ml: The volume that each region shares with each voxel of the grid, as (regions, voxels).
            Unlike resampled labels, this preserves the size and position of a region smaller than a voxel.
    """

    regions: tuple[Region, ...]
    overlap_ml: sparse.csr_array

    @cached_property
    def volumes_ml(self) -> NDArray[np.float32]:
        return np.asarray(self.overlap_ml.sum(1))

    @property
    def has_names(self) -> bool:
        return any(region.name != _DEFAULT_NAME_FORMAT.format(region.number) for region in self.regions)

    def compute_scores(self, maps: Voxels) -> NDArray[np.float32]:
        """Return the mean of `maps` (classes, X, Y, Z) in each region, as (classes, regions)."""
        return np.asarray((self.overlap_ml @ maps.reshape(len(maps), -1).T).T / self.volumes_ml)


def _read_labels(path: Path) -> Volume:
    if not path.is_file():
        raise DataUnavailableError(f"There is no atlas at {path}.")
    try:
        labels = read_voxels(open_image(path))[0]
    except ScanRejectedError as error:
        reason = "An atlas must be one 3D volume of region numbers." if error.code == "not_3d" else error
        raise DataError(f"{path}: {reason}") from error
    data = labels.data.round()
    is_labeled = data[1:] > 0
    contiguous_count = np.count_nonzero(is_labeled & (data[1:] == data[:-1]))
    if (
        data.min() < 0
        or np.abs(data - labels.data).max() > 0.05
        or contiguous_count <= _MIN_CONTIGUOUS_FRACTION * np.count_nonzero(is_labeled)
    ):
        raise DataError(
            f"{path} is not an atlas: each region must be a positive integer, with 0 as background."
        )
    return Volume(data, labels.affine)


def _compute_overlap(labels: Volume, numbers: NDArray[np.int64], recipe: Recipe) -> sparse.csr_array:
    """Distribute each atlas voxel over the eight nearest grid voxels, with trilinear weights."""
    rows = np.searchsorted(numbers, labels.data[labels.data > 0])
    to_grid = np.linalg.inv(recipe.affine) @ labels.affine
    coordinates = apply_affine(to_grid, np.argwhere(labels.data)).round(4).T
    overlap = sparse.csr_array((len(numbers), prod(recipe.shape)), dtype=np.float32)
    for offset in product((0, 1), repeat=3):
        corner = np.floor(coordinates).astype(np.intp) + np.array(offset)[:, None]
        weights = (1 - np.abs(coordinates - corner)).prod(0) * labels.voxel_volume / 1000
        columns = np.ravel_multi_index(tuple(corner), recipe.shape, mode="clip")
        overlap += sparse.csr_array((weights.astype(np.float32), (rows, columns)), shape=overlap.shape)
    return overlap


def _check_alignment(atlas: Atlas, recipe: Recipe, path: Path) -> None:
    inside = atlas.compute_scores(load_brain_mask(recipe)[None].astype(np.float32))[0]
    if (fraction := np.average(inside, weights=atlas.volumes_ml)) < _MIN_INSIDE_FRACTION:
        raise DataError(f"Only {fraction:.0%} of {path} lies in the brain. Give an atlas in MNI space.")
    x = recipe.affine[0, 3] + recipe.voxel_size * np.indices(recipe.shape, dtype=np.float32)[:1]
    name_words = [set(split_words(region.name)) for region in atlas.regions]
    sides = np.array([bool(w & {"right", "rh", "r"}) - bool(w & {"left", "lh", "l"}) for w in name_words])
    if sides @ np.sign(atlas.compute_scores(x)[0]) < 0:
        raise DataError(
            f"The regions of {path} that are named left lie on the right. Check if it is mirrored."
        )


def read_atlas(path: Path, recipe: Recipe, names_path: Path | None = None) -> Atlas:
    """Read an atlas onto a recipe's grid.

    Args:
        path: A volume of region numbers in MNI space, on any grid.
        recipe: The model's recipe.
        names_path: The table of region names. The default is a matching table beside `path`, if there is one.

    Raises:
        DataError: `path` is not an atlas in MNI space, or the names belong to another atlas.
    """
    labels = _read_labels(path)
    numbers = np.unique(labels.data[labels.data > 0]).astype(np.int64)
    if len(numbers) > MAX_REGIONS:
        raise DataError(f"An atlas must have at most {MAX_REGIONS} regions, but {path} has {len(numbers)}.")
    number_set = set(numbers.tolist())
    names_path = names_path or find_names_file(path, number_set)
    names = read_region_names(names_path) if names_path else {}
    if names_path and 2 * (named_count := len(number_set & names.keys())) <= len(numbers):
        raise DataError(
            f"{names_path} names {named_count} of the {len(numbers)} regions in {path}. Give that atlas's table."
        )
    regions = tuple(
        Region(number=n, name=names.get(n, _DEFAULT_NAME_FORMAT.format(n))) for n in numbers.tolist()
    )
    atlas = Atlas(regions, _compute_overlap(labels, numbers, recipe))
    _check_alignment(atlas, recipe, path)
    return atlas


def attach_atlas(model: Bundle, atlas: Atlas) -> Bundle:
    """Return a copy of `model` that stores `atlas`."""
    tensors = {
        "atlas.millilitres": atlas.overlap_ml.data,
        "atlas.voxels": atlas.overlap_ml.indices.astype(np.int32),
        "atlas.starts": atlas.overlap_ml.indptr.astype(np.int32),
    }
    return Bundle(model.manifest, model.tensors | tensors).with_manifest(regions=atlas.regions)


def load_bundle_atlas(model: Bundle) -> Atlas | None:
    """Return the atlas stored in `model`, or None. Raises `ModelError` if its tensors are invalid."""
    regions, tensors = model.manifest.regions, model.get_weights("atlas")
    if not regions:
        return None
    shape = len(regions), prod(model.manifest.recipe.shape)
    try:
        arrays = tensors["millilitres"], tensors["voxels"], tensors["starts"]
        overlap = sparse.csr_array(arrays, shape=shape, copy=True)  # SciPy sorts the indices in place
        overlap.check_format()  # SciPy does not check the bounds of indices in a product
    except (KeyError, ValueError) as error:
        raise ModelError("The model's atlas is corrupt. Give another with --atlas.") from error
    return Atlas(regions, overlap)
