"""Known alterations of a real head: valid ones that must pass quality control, and invalid ones that must not.

Other contrasts are simulated by mapping the T1 intensity of each tissue to its value in that contrast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import linalg, ndimage
from scipy.spatial.transform import Rotation

from attune.cohort.loader import load_cohort
from attune.imaging.dataset.builder import prepare_cohort
from attune.imaging.io.reader import open_image, read_voxels
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.volume import Affine, Mask, Volume, Voxels, compute_bounding_box
from attune.schema.recipe import Recipe


def load_volume(path: Path) -> Volume:
    return read_voxels(open_image(path))[0]


def save_volume(volume: Volume, path: Path) -> Path:
    nib.Nifti1Image(volume.data, volume.affine).to_filename(path)
    return path


@dataclass(frozen=True)
class Head:
    name: str
    volume: Volume
    brain: Mask

    @property
    def center(self) -> Voxels:
        return apply_affine(self.volume.affine, ndimage.center_of_mass(self.brain))

    @property
    def offsets(self) -> Voxels:
        """Offsets from the brain's center in mm, with shape (3, *shape)."""
        indices = np.moveaxis(np.indices(self.brain.shape), 0, -1)
        return np.moveaxis(apply_affine(self.volume.affine, indices) - self.center, -1, 0)

    @property
    def median_intensity(self) -> float:
        return float(np.median(self.volume.data[self.brain]))

    def replace_data(self, data: Voxels) -> Volume:
        return Volume(data.astype(np.float32), self.volume.affine)

    def make_centered_transform(self, linear: Affine) -> Affine:
        return from_matvec(linear, self.center - linear @ self.center)

    def make_rotation(self, degrees: float, axis: tuple[float, ...]) -> Affine:
        rotation = Rotation.from_rotvec(degrees * np.array(axis) / np.linalg.norm(axis), degrees=True)
        return self.make_centered_transform(rotation.as_matrix())


def list_real_heads(data: Path) -> list[tuple[Path, Path]]:
    """Return the path of each raw head and of its reference brain mask."""
    scans = sorted((data / "ixi_raw" / "scans").glob("*.nii.gz"))
    return [(scan, data / "ixi_raw_masks" / scan.name.replace("_T1", "_mask")) for scan in scans]


def read_head(scan: Path, mask: Path) -> Head:
    return Head(scan.name.partition("_")[0], load_volume(scan), load_volume(mask).data > 0)


def rotate_head(head: Head, rotation: Affine) -> Volume:
    """Rotate the head inside the scanner: the voxels are resampled, and the grid is only padded."""
    grid = head.volume.affine @ from_matvec(np.eye(3), [-16] * 3)
    return Volume(
        head.volume.apply_transform(rotation).sample(tuple(np.add(head.brain.shape, 32)), grid), grid
    )


def make_bias_field(head: Head) -> Voxels:
    """Return the gain of two surface coils. It is not polynomial, and varies twofold across the brain."""
    offsets = np.moveaxis(head.offsets, 0, -1) / 80
    coils = [(1.3, -0.6, 0.2), (-0.4, 1.4, 0.9)]
    return 1 + sum(1.2 / (0.4 + ((offsets - coil) ** 2).sum(axis=-1)) for coil in coils)


def _make_noise(head: Head) -> Voxels:
    return np.random.default_rng(0).standard_normal(head.brain.shape, dtype=np.float32)


def add_neck(head: Head) -> Volume:
    """Extend the field of view by 20 cm of neck and shoulders."""
    data = head.volume.data[
        :, :, compute_bounding_box(head.volume.data > head.median_intensity / 2)[2].start + 3 :
    ]
    neck = np.repeat(data[:, :, :1], 100, axis=2)
    neck[:, 30:-30, :50] = head.median_intensity * (1 + 0.2 * _make_noise(head)[:, 30:-30, :50])
    start = head.brain.shape[2] - data.shape[2] - 100
    return Volume(np.abs(np.dstack([neck, data])), head.volume.affine @ from_matvec(np.eye(3), [0, 0, start]))


def deface(head: Head) -> Volume:
    _, y, z = head.offsets
    return head.replace_data(
        head.volume.data * ((y - z < 90) | ndimage.binary_dilation(head.brain, iterations=3))
    )


def thicken_slices(head: Head) -> Volume:
    affine = head.volume.affine @ np.diag([1, 1, 2.5, 1])
    return Volume(
        head.volume.resample((*head.brain.shape[:2], int(head.brain.shape[2] / 2.5)), affine), affine
    )


def add_background_noise(head: Head) -> Volume:
    """Fill air and bone with noise as bright as tissue, as in an MP2RAGE UNI image."""
    data = head.volume.data
    dark = (ndimage.gaussian_filter(data, 0.7) < 0.25 * head.median_intensity) & ~head.brain
    return head.replace_data(
        np.where(dark, head.median_intensity * np.clip(0.8 + 0.5 * _make_noise(head), 0, 1.6), data)
    )


def enlarge_ventricles(head: Head) -> Volume:
    x, y, z = head.offsets
    fluid = ((np.abs(x) - 16) / 14) ** 2 + (y / 45) ** 2 + ((z - 10) / 16) ** 2 < 1
    return head.replace_data(head.volume.data * (1 - 0.8 * ndimage.gaussian_filter(fluid * 1.0, 1)))


def add_nans(head: Head) -> Volume:
    return head.replace_data(np.where(_make_noise(head) > 3.7, np.nan, head.volume.data))


def remap_tissues(head: Head, fluid: float, gray: float, white: float) -> Volume:
    """Set each tissue's intensity, relative to the brain's median. The scalp is unchanged."""
    data = head.volume.data
    local = ndimage.gaussian_filter(data * head.brain, 12) / (
        ndimage.gaussian_filter(head.brain * 1.0, 12) + 1e-6
    )
    corrected = data / (local + 1e-6)
    mapped = np.interp(
        corrected, np.quantile(corrected[head.brain], [0.04, 0.38, 0.82]), [fluid, gray, white]
    )
    return head.replace_data(
        np.where(head.brain, head.median_intensity * np.abs(mapped + 0.03 * _make_noise(head)), data)
    )


def truncate_brain(head: Head, axis: int, length_mm: float) -> Volume:
    """Crop `length_mm` off the brain's upper end along `axis`, or off its lower end if negative."""
    extent, count = compute_bounding_box(head.brain)[axis], round(length_mm / 2)
    retained = slice(None, extent.stop - count) if count > 0 else slice(extent.start - count, None)
    return head.volume.crop(tuple(retained if a == axis else slice(None) for a in range(3)))


def _erase_region(head: Head, region: Mask) -> Volume:
    return head.replace_data(head.volume.data * ~region)


Alteration = Callable[[Head], Volume]

VALID_ALTERATIONS: dict[str, Alteration] = {
    "neck and shoulders": add_neck,
    "defaced": deface,
    "brain only": lambda head: _erase_region(head, ~head.brain),
    "far origin": lambda head: head.volume.apply_transform(from_matvec(np.eye(3), [900, -700, 1500])),
    "5 mm slices": thicken_slices,
    "noisy": lambda head: head.replace_data(
        np.abs(head.volume.data + 0.15 * head.median_intensity * _make_noise(head))
    ),
    "noisy air": add_background_noise,
    "small head": lambda head: head.volume.apply_transform(head.make_centered_transform(0.85 * np.eye(3))),
    "large ventricles": enlarge_ventricles,
    "weak contrast": lambda head: remap_tissues(head, 0.5, 0.95, 1.1),
    "standardized": lambda head: head.replace_data(head.volume.data / head.volume.data.std() - 0.6),
    "a few NaN": add_nans,
}
INVALID_ALTERATIONS: dict[str, Alteration] = {
    "T2": lambda head: remap_tissues(head, 2.2, 1.1, 0.75),
    "FLAIR": lambda head: remap_tissues(head, 0.25, 1.15, 0.9),
    "proton density": lambda head: remap_tissues(head, 1.2, 1.1, 0.9),
    "one fMRI volume": lambda head: remap_tissues(head, 1.7, 1.2, 0.95).downsample(3.5),
    "CT": lambda head: remap_tissues(head, 0.9, 1.02, 1.0),
    "mask": lambda head: head.replace_data(head.brain),
    "soft mask": lambda head: head.replace_data(ndimage.gaussian_filter(head.brain * 1.0, 1.5)),
    "blank": lambda head: head.replace_data(np.zeros_like(head.brain)),
    "noise": lambda head: head.replace_data(np.abs(_make_noise(head))),
    "top cut off": lambda head: truncate_brain(head, 2, 24),
    "base cut off": lambda head: truncate_brain(head, 2, -36),
    "side cut off": lambda head: truncate_brain(head, 0, 20),
    "front cut off": lambda head: truncate_brain(head, 1, 26),
    "half blank": lambda head: _erase_region(head, head.offsets[0] + head.offsets[2] > 30),
    "blank slices": lambda head: _erase_region(head, np.abs(np.indices(head.brain.shape)[1] - 60) < 3),
    "header upside down": lambda head: head.volume.apply_transform(head.make_rotation(180, (0, 1, 0))),
    "header back to front": lambda head: head.volume.apply_transform(head.make_rotation(180, (0, 0, 1))),
}


def write_oversized_header(path: Path, shape: tuple[int, ...] = (30_000,) * 3) -> Path:
    """Write a header that declares `shape`, without the voxel data."""
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(np.int16)
    header.set_sform(np.eye(4), "scanner")
    path.write_bytes(header.binaryblock + bytes(1000))
    return path


def get_qc_codes(directory: Path) -> dict[str, str]:
    """Return `passed` or the rejection code for each raw scan in `directory`, by file name."""
    cohort = prepare_cohort(load_cohort(directory), Recipe())
    rejected = {item.scan.path.name: item.result.code for item in cohort.rejected}
    return {item.scan.path.name: "passed" for item in cohort.scans} | rejected


def _preprocess(volume: Volume) -> tuple[Affine, Voxels]:
    result, data = run_pipeline(volume, Recipe(), preprocessed=False)
    if result.code:
        raise RuntimeError(result.message)
    return np.array(result.to_mni), data.astype(np.float32)


def measure_rotation_errors(
    head: Head, degrees: float, axes: Sequence[tuple[float, ...]]
) -> list[tuple[float, float]]:
    """Return, for each axis, the error of the estimated rotation in degrees and its mean over the brain in mm."""
    to_mni, errors = _preprocess(head.volume)[0], []
    points = apply_affine(head.volume.affine, np.argwhere(head.brain)[::50])
    for axis in axes:
        rotation = head.make_rotation(degrees, axis)
        error = np.linalg.inv(to_mni) @ _preprocess(rotate_head(head, rotation))[0] @ rotation
        angle = np.degrees(Rotation.from_matrix(linalg.polar(error[:3, :3])[0]).magnitude())
        errors.append((angle, np.linalg.norm(apply_affine(error, points) - points, axis=1).mean()))
    return errors


def measure_residual_bias(head: Head) -> tuple[float, float]:
    """Return the standard deviation of a known log gain in the brain, before and after preprocessing."""
    gain = make_bias_field(head)
    unbiased, biased = (_preprocess(head.replace_data(head.volume.data * field))[1] for field in (1, gain))
    tissue = ndimage.binary_erosion((unbiased > 0) & (biased > 0))
    return np.log(gain[head.brain]).std(), np.log(biased[tissue] / unbiased[tissue]).std()
