"""Measure what `attune.harmonize` removes from the three real scanners, and what it keeps.

python -m benchmarks.harmonize
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np

import attune
from attune.imaging.template import load_brain_mask
from benchmarks.cohorts import GRID
from benchmarks.real_scanners import tasks


def fit_voxel_model(voxels: np.ndarray, design: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the least squares coefficients, and the residual sum of squares over all voxels."""
    coefficients = np.linalg.lstsq(design, voxels)[0]
    return coefficients, float(((voxels - design @ coefficients) ** 2).sum())


def main() -> None:
    scans = [
        replace(item, scan=replace(item.scan, scanner=scanner, participant_id=f"sub-{scanner}{row}"))
        for scanner in tasks.SCANNERS
        for row, item in enumerate(tasks.load_scanner(scanner).scans)
    ]
    cohort, mask = replace(tasks.load_scanner("london"), scans=tuple(scans)), load_brain_mask(GRID)
    scanners = np.array([[item.scan.scanner == name for name in tasks.SCANNERS] for item in scans], float)
    covariates = np.array([[item.scan.age, item.scan.sex == "M", 1] for item in scans], float)
    is_london = scanners[:, 0] > 0
    original = np.array([item.load_volume()[mask] for item in scans], float)
    voxel_sets = {"original": original}
    for name, rows, reference in (
        ("pooled", np.arange(len(scans)), None),
        ("London as reference", np.flatnonzero(~is_london), cohort.subset(np.flatnonzero(is_london))),
    ):
        with tempfile.TemporaryDirectory() as directory:
            start = time.process_time()
            result = attune.harmonize(cohort.subset(rows), Path(directory, "out"), reference=reference)
            print(f"{name}: {len(rows)} scans in {time.process_time() - start:.1f} CPU seconds")
            voxel_sets[name] = original.copy()
            voxel_sets[name][rows] = [nib.load(scan.path).get_fdata()[mask] for scan in result.scans]
    # London alone has no scanner effect, so its slopes show the true effect of age.
    london_slopes = fit_voxel_model(original[is_london], covariates[is_london])[0][0]
    for name, voxels in voxel_sets.items():
        coefficients, residual = fit_voxel_model(voxels, covariates)
        scanner_share = 1 - fit_voxel_model(voxels, np.hstack([covariates[:, :2], scanners]))[1] / residual
        size = coefficients[0] @ london_slopes / (london_slopes @ london_slopes)
        print(
            f"{name}: the scanner explains {scanner_share:.1%} of the variance; the age slopes have "
            f"{size:.0%} of the size of London's, and correlate {np.corrcoef(coefficients[0], london_slopes)[0, 1]:.2f}"
        )


if __name__ == "__main__":
    main()
