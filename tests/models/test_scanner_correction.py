"""The scanner correction compared with an unoptimized reference implementation."""

import pytest
import torch
from torch.nn import functional as F

from attune.models.scanner_correction import (
    FULL_WINDOW,
    KNOTS,
    SHARPEN_MM,
    ScannerCorrection,
    get_prior_deviations,
)
from attune.ops.spatial import (
    apply_matrix_along_axis,
    evaluate_cosine_field,
    make_gaussian_matrix,
    sample_volumes,
)
from tests.support.factories import RECIPE

TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


def apply_reference_correction(scanner, volumes):
    shape = volumes.shape[2:]
    unshaded = volumes * evaluate_cosine_field(scanner.shading, shape).exp()
    segments = zip(scanner.contrast, KNOTS, strict=True)
    volumes = unshaded + sum(
        slope_change * (unshaded - knot * scanner.unit).relu() for slope_change, knot in segments
    )
    for axis, size in enumerate(shape):
        blurred = apply_matrix_along_axis(
            volumes, make_gaussian_matrix(size, SHARPEN_MM / RECIPE.voxel_size), 2 + axis
        )
        volumes = volumes + scanner.sharpening[axis] * (volumes - blurred)
    displacement = evaluate_cosine_field(scanner.distortion, shape).movedim(0, -1) / torch.tensor(
        scanner.extent_mm
    )
    identity_grid = F.affine_grid(
        torch.eye(3, 4).expand(len(volumes), 3, 4), volumes.shape, align_corners=False
    )
    return F.grid_sample(volumes, identity_grid + 2 * displacement.flip(-1), align_corners=False)


@pytest.mark.parametrize("scan_count", [1, 3])
def test_correction_matches_reference_after_parameter_or_window_change(scan_count):
    torch.manual_seed(0)
    scanner, volumes = ScannerCorrection(RECIPE), torch.rand(scan_count, 1, *RECIPE.shape)
    scanner.fitted.fill_(1)
    scanner.unit.fill_(0.8)
    for window in (FULL_WINDOW, (slice(2, 20), slice(1, 9), slice(5, 22))):
        torch.testing.assert_close(
            scanner(volumes, window),
            apply_reference_correction(scanner, volumes)[(..., *window)],
            **TOLERANCES,
        )
        for name, prior in get_prior_deviations(volumes.device).items():
            getattr(scanner, name).normal_().mul_(prior)
            expected = apply_reference_correction(scanner, volumes)[(..., *window)]
            torch.testing.assert_close(scanner(volumes, window), expected, **TOLERANCES)


def test_sample_volumes_is_equal_with_and_without_gradients():
    torch.manual_seed(0)
    volumes, sampling_grid = torch.rand(2, 3, 5, 6, 7), 2.2 * torch.rand(4, 9, 3) - 1.1
    assert torch.equal(
        sample_volumes(volumes, sampling_grid),
        sample_volumes(volumes.clone().requires_grad_(), sampling_grid),
    )
