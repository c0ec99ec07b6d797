"""Simulation of scans in scanner space, followed by Attune's bias correction and registration."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from attune.cohort.tables.value_parsers import Sex
from attune.imaging.preprocessing.pipeline import resample_brain, run_pipeline
from attune.imaging.preprocessing.raw_pipeline import correct_bias, create_registration
from attune.imaging.result import Grid
from attune.imaging.volume import Affine, Volume, compute_bounding_box
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import ANATOMY_GRID, Brain
from attune.simulate.cohort_generator import CohortSampler, Hospital, SimulatedScan
from attune.simulate.diseases import Disease
from attune.simulate.scanners import Scanner, generate_random_field, warp_anatomy
from attune.utils.parallel import map_in_parallel

_BRAIN_CENTER_MNI = np.array([0.0, -18.0, 12.0])
# The size of a brain along x, y and z relative to the template, in the 181 scans of the London cohort.
_HEAD_SCALES: dict[Sex | None, tuple[float, float, float]] = {
    "F": (0.88, 0.92, 0.835),
    "M": (0.92, 0.97, 0.87),
    None: (0.9, 0.945, 0.85),
}
# Standard deviations of the log scale: the part that all axes share, and the part of each axis.
_SHARED_SCALE_STD, _AXIS_SCALE_STD = 0.025, 0.028
# Standard deviations of the pitch, roll and yaw, and of the position in the scanner.
_ROTATION_STD_DEGREES, _TRANSLATION_STD_MM = (5, 2, 2), 2.0
# The head's position changes the shading. This is the variation between scans, relative to the fixed part.
_SHADING_VARIATION = 0.3
# The intensity around the brain, relative to the brain's mean. A loose mask includes some of it.
_CSF_INTENSITY = 0.25
_MAX_ACQUISITION_VOXEL_MM = 3.0
# N4 takes most of the time at the raw pipeline's 6 mm.
_BIAS_VOXEL_MM = 10.0


def _sample_pose(scanner: Scanner, sex: Sex | None, rng: np.random.Generator) -> Affine:
    """Return a transform from MNI space to scanner space."""
    log_scale = rng.normal(0, _SHARED_SCALE_STD) + rng.normal(0, _AXIS_SCALE_STD, 3)
    scale = np.exp(log_scale) * _HEAD_SCALES[sex] * scanner.head_scale
    linear = (
        Rotation.from_euler("xyz", rng.normal(0, _ROTATION_STD_DEGREES), degrees=True).as_matrix() * scale
    )
    offset = _BRAIN_CENTER_MNI - linear @ _BRAIN_CENTER_MNI + rng.normal(0, _TRANSLATION_STD_MM, 3)
    return np.asarray(from_matvec(linear, offset))


def _preprocess_scan(
    image: Volume, mask: Volume, initial_to_mni: Affine, grid: Recipe
) -> tuple[Volume, Affine]:
    """Run the raw pipeline's steps after its coarse pose search. Return the brain on `grid`, and `to_mni`."""
    image, mask = image.apply_transform(initial_to_mni), mask.apply_transform(initial_to_mni)
    box = compute_bounding_box(mask.data > 0, margin=3)
    mask = mask.crop(box)
    head, _ = correct_bias(image.crop(box), mask, voxel_mm=_BIAS_VOXEL_MM)
    refinement = np.asarray(
        np.linalg.inv(create_registration(head, mask, image).refine(np.eye(4))), np.float64
    )
    brain = Volume(head.data * mask.data, refinement @ head.affine)
    return Volume(
        resample_brain(grid, brain, mask.apply_transform(refinement)), grid.affine
    ), refinement @ initial_to_mni


def generate_preprocessed_cohort(
    hospital: Hospital, disease: Disease, brains: Sequence[Brain], grid: Recipe, rng: np.random.Generator
) -> Generator[SimulatedScan, None, None]:
    """Yield scans that are acquired in a random pose and then preprocessed. See also `generate_cohort`.

    Each scan has its own random stream, so the result does not depend on the number of threads.
    """
    voxel_size = min(max(grid.voxel_size, ANATOMY_GRID.voxel_size), _MAX_ACQUISITION_VOXEL_MM)
    native_grid, scanner = Recipe(voxel_size=voxel_size), hospital.scanner
    points = apply_affine(native_grid.affine, np.moveaxis(np.indices(native_grid.shape), 0, -1))
    coordinates = torch.from_numpy(points).float()
    sampler = CohortSampler(hospital, disease, brains, native_grid, rng)

    def simulate_scan(job: tuple[int, np.random.Generator]) -> SimulatedScan:
        index, scan_rng = job
        subject = sampler.sample_subject(index, scan_rng)
        to_anatomy = np.asarray(np.linalg.inv(_sample_pose(scanner, subject.scan.sex, scan_rng)), np.float64)
        pose = torch.from_numpy(to_anatomy[:3] - np.eye(3, 4)).float()
        shift_mm = subject.shift_mm + (coordinates @ pose[:, :3].T + pose[:, 3]).movedim(-1, 0)
        image = scanner.acquire_scan(
            subject.tissue.clamp_min(_CSF_INTENSITY), shift_mm, native_grid, scan_rng
        )
        shading = (
            _SHADING_VARIATION * scanner.shading * generate_random_field(scan_rng, 1, 4, native_grid.shape)
        )
        depth_mm = subject.brain.depth_mm.flip(0) if subject.is_mirrored else subject.brain.depth_mm
        mask = warp_anatomy(scanner.compute_mask(depth_mm), shift_mm, native_grid)
        brain, to_mni = _preprocess_scan(
            Volume((image * shading[0].exp()).numpy(), native_grid.affine),
            Volume(mask.numpy(), native_grid.affine),
            to_anatomy,
            grid,
        )
        result, normalized = run_pipeline(brain, grid, preprocessed=True)
        native = Grid(shape=native_grid.shape, affine=native_grid.affine.tolist())
        volume = brain.data if normalized is None else normalized.astype(np.float32)
        return SimulatedScan(
            subject.scan, subject.severity, volume, result.replace(to_mni=to_mni.tolist(), native=native)
        )

    with map_in_parallel(
        simulate_scan, list(enumerate(rng.spawn(hospital.scan_count))), uses_torch=True, uses_itk=True
    ) as scans:
        yield from scans
