"""Differences between scanners after preprocessing: the real cohorts beside the simulated ones.

python -m benchmarks.simulator
"""

from itertools import product

import numpy as np
import torch
from scipy import ndimage, stats

from attune.imaging.dataset.builder import open_cohort
from attune.imaging.result import Matrix
from attune.imaging.template import load_brain_mask, load_template
from attune.imaging.volume import Volume, Voxels, fill_holes
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import Brain
from attune.simulate.cohort_generator import Hospital
from attune.simulate.diseases import Disease
from attune.simulate.settings import StudySettings
from attune.simulate.study import SOURCE_SCANNER, generate_study_cohort, make_hospitals
from benchmarks.cohorts import BRAINS_DIRECTORY
from benchmarks.result_store import print_markdown

# London has many more old participants than the other cohorts.
MAX_AGE = 50
SIMULATED_SCAN_COUNT = 10
NO_DISEASE = Disease((), {"CN": (0, 0), "X": (0, 0)})
PAIRS = (
    ("novosibirsk", "london"),
    ("north", "source"),
    ("barcelona", "london"),
    ("east", "source"),
    ("west", "source"),
)
GRID, COARSE_GRID = Recipe(voxel_size=2), Recipe(voxel_size=4)
TEMPLATE_MASK = load_brain_mask(GRID)
INTERIOR = ndimage.binary_erosion(TEMPLATE_MASK, iterations=5)
WHITE_MATTER = INTERIOR & (load_template(GRID, "wm") > 0.9)
GRAY_MATTER = INTERIOR & (load_template(GRID, "gm") > 0.7)
DEEP_WHITE_MATTER = ndimage.binary_erosion(WHITE_MATTER, iterations=2)


def measure_scan(volume: Voxels) -> dict[str, float]:
    """Return the statistics of one scan on `GRID`. Intensities are relative to its white matter."""
    volume = volume / np.median(volume[WHITE_MATTER])
    fine, coarse = ndimage.gaussian_filter(volume, 1), ndimage.gaussian_filter(volume, 2)
    mask = fill_holes(volume > 0.15)
    rim = ndimage.binary_erosion(mask) & ~ndimage.binary_erosion(mask, iterations=2)
    return {
        "Gray / white": np.median(volume[GRAY_MATTER]),
        "CSF / white": np.quantile(volume[INTERIOR], 0.01),
        "Sharpness": (volume - fine)[INTERIOR].std() / (fine - coarse)[INTERIOR].std(),
        "Noise": stats.median_abs_deviation((volume - fine)[DEEP_WHITE_MATTER], scale="normal"),
        "Rim / gray": volume[rim].mean() / np.median(volume[GRAY_MATTER]),
        "Mask / template": mask.sum() / TEMPLATE_MASK.sum(),
    }


def compare_means(site: Voxels, source: Voxels) -> dict[str, float]:
    """Regress the difference of two mean scans on a contrast curve and on smooth shading and displacement fields."""
    site, source = (
        Volume(v, GRID.affine).resample(COARSE_GRID.shape, COARSE_GRID.affine) for v in (site, source)
    )
    mask = ndimage.binary_erosion(load_brain_mask(COARSE_GRID), iterations=2)
    indices = np.argwhere(mask)
    coordinates = np.pi * (indices - indices.min(0)) / np.ptp(indices, axis=0)
    orders = [order for order in product(range(4), repeat=3) if sum(order) <= 3]
    basis = np.stack([np.cos(coordinates * order).prod(1) for order in orders], 1)
    effects = [source, *np.gradient((site + source) / 2, COARSE_GRID.voxel_size)]
    design = np.hstack([*(basis * effect[mask, None] for effect in effects), source[mask, None] ** [0, 2, 3]])
    coefficients = np.linalg.lstsq(design, (site - source)[mask])[0]
    fields = basis @ coefficients[: 4 * len(orders)].reshape(4, -1).T
    return {
        "Shading (%)": 100 * fields[:, 0].std(),
        # Weighted by the squared gradient, because a displacement is not measurable in uniform tissue.
        "Distortion (mm)": np.sqrt(
            np.average(fields[:, 1:] ** 2, weights=np.stack(effects[1:], -1)[mask] ** 2)
        ),
        "Mean difference (%)": 100 * (site - source)[load_brain_mask(COARSE_GRID)].std(),
    }


def summarize_cohort(volumes: list[Voxels], transforms: list[Matrix]) -> tuple[dict[str, float], Voxels]:
    """Return the mean statistics and the mean scan. `transforms` holds each scan's `to_mni`."""
    rows = [measure_scan(volume) for volume in volumes]
    statistics = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    statistics["Head size"] = float(
        np.mean([np.linalg.det(transform) ** (-1 / 3) for transform in transforms])
    )
    return statistics, np.mean(volumes, 0)


def main() -> None:
    summaries = {}
    for name in ("london", "novosibirsk", "barcelona"):
        cohort = open_cohort(BRAINS_DIRECTORY.parent / "scanners" / name, GRID, labels=False)
        scans = [p for p in cohort.scans if p.scan.age and p.scan.age <= MAX_AGE]
        volumes = [prepared.load_volume().astype(np.float32) for prepared in scans]
        summaries[name] = summarize_cohort(volumes, [prepared.result.to_mni for prepared in scans])
        if name == "london":
            brains = [
                Brain(torch.tensor(p.load_volume()), p.scan.participant_id, sex=p.scan.sex)
                for p in scans[:SIMULATED_SCAN_COUNT]
            ]
    source = Hospital("source", SIMULATED_SCAN_COUNT, SOURCE_SCANNER)
    for hospital in (source, *make_hospitals(StudySettings(site_scans=SIMULATED_SCAN_COUNT))):
        # One seed for all, so that the cohorts differ only by their scanner.
        scans = list(generate_study_cohort(hospital, NO_DISEASE, brains, GRID, np.random.default_rng(0)))
        summaries[hospital.name] = summarize_cohort(
            [s.volume for s in scans], [s.result.to_mni for s in scans]
        )
    rows = {}
    for site, reference in PAIRS:
        (statistics, mean), (reference_statistics, reference_mean) = summaries[site], summaries[reference]
        ratios = {name: value / reference_statistics[name] for name, value in statistics.items()}
        rows[site] = ratios | compare_means(mean, reference_mean)
    names = next(iter(rows.values()))
    print_markdown(["", *rows], [[name, *(f"{row[name]:.2f}" for row in rows.values())] for name in names])


if __name__ == "__main__":
    main()
