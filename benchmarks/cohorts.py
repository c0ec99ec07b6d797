"""Simulated diseases and scanners on real brains, with separate sites and seeds for tuning."""

import os
import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.preprocessing.pipeline import normalize_intensity
from attune.ops.spatial import warp_volumes
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import Brain, load_real_brains
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import DISEASES, Disease
from attune.simulate.scanners import Scanner
from attune.simulate.study import split_brains
from attune.utils.atomic_io import write_atomically

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
BRAINS_DIRECTORY = (
    Path(os.environ.get("ATTUNE_TEST_DATA", Path(__file__).parents[2] / "shared/data")) / "ixi_mni_2mm"
)
GRID = Recipe(voxel_size=4)
SOURCE_SCANS, TEST_SCANS = 360, 138


@dataclass(frozen=True)
class OutOfFamilyScanner(Scanner):
    """Effects of other kinds than the simulator's, and than the scanner correction's.

    A gamma curve, surface coils, gradient nonlinearity, a ghost, and ringing from a truncated k-space.
    """

    gamma: float = 1.0

    def acquire_scan(self, brain: Tensor, shift_mm: Tensor, grid: Recipe, rng: np.random.Generator) -> Tensor:
        image = super().acquire_scan(brain**self.gamma, shift_mm, grid, rng)
        coordinates = torch.stack(
            torch.meshgrid(*(torch.linspace(-1, 1, n) for n in grid.shape), indexing="ij")
        )
        scanner_rng = np.random.default_rng(self.seed)
        coils = torch.nn.functional.normalize(
            torch.tensor(scanner_rng.normal(size=(4, 3)), dtype=torch.float32)
        )
        gain = 1 + sum(0.12 / (0.1 + (coordinates - coil.view(3, 1, 1, 1)).square().sum(0)) for coil in coils)
        nonlinearity = torch.tensor(scanner_rng.uniform(-0.05, 0.05, 3), dtype=torch.float32).view(3, 1, 1, 1)
        image = warp_volumes(
            (image * gain)[None, None], nonlinearity * coordinates * coordinates.square().sum(0)
        )[0, 0]
        inside = image > 0.15
        image = image + 0.05 * image.roll(grid.shape[1] // 2, 1)
        spectrum = torch.fft.rfft(image, dim=2)[..., : round(0.38 * grid.shape[2])]
        return torch.fft.irfft(spectrum, grid.shape[2], dim=2).abs() * inside


REPORTED_SEEDS = (0, 1, 2, 3, 4)
REPORTED_SITES = (
    Hospital("same", 90, Scanner(), 0.5),
    Hospital("thick", 30, Scanner(-0.1, (1.5, 1.5, 3.5), 0.1, 0.05, 1.0), 0.4),
    Hospital("shaded", 100, Scanner(0.12, (1, 1, 1), 0.04, 0.15, 1.0), 0.05),
    Hospital("warped", 60, Scanner(0.0, (1.5, 1.5, 1.5), 0.04, 0.05, 3.0), 0.8),
    Hospital("elderly", 45, Scanner(-0.08, (2, 2, 2), 0.06, 0.08, 2.0), 0.6, (50, 85)),
    Hospital("large", 300, Scanner(0.08, (2, 1, 2), 0.08, 0.12, 2.5), 0.2),
    Hospital("foreign", 60, OutOfFamilyScanner(gamma=1.3), 0.3),
)
TUNING_SEEDS = (100, 101)
TUNING_SITES = (
    Hospital("unshifted", 40, Scanner(), 0.1),
    Hospital("soft", 50, Scanner(-0.12, (2.5, 2.5, 1), 0.07, 0.1, 2.0), 0.75),
    Hospital("harsh", 80, Scanner(0.15, (1, 1, 2), 0.09, 0.13, 3.0), 0.1, (20, 55)),
    Hospital("alien", 45, OutOfFamilyScanner(gamma=0.75), 0.5),
)


@cache
def split_participants(seed: int) -> tuple[list[Brain], ...]:
    """Return the real brains of the source, of all adaptation cohorts, and of all test cohorts."""
    return split_brains(_load_brains(), np.random.default_rng(seed))


@cache
def _load_brains() -> list[Brain]:
    return load_real_brains(BRAINS_DIRECTORY)


def load_simulated_cohort(
    hospital: Hospital, disease: Disease, seed: int, role: int, *, grid: Recipe = GRID
) -> PreparedCohort:
    """Simulate `split_participants(seed)[role]`, cached in benchmarks/out. Each seed gives a new scanner."""
    scanner = replace(hospital.scanner, seed=zlib.crc32(f"{hospital.name}{seed}".encode()))
    hospital = replace(hospital, scanner=scanner)
    key = zlib.crc32(repr((hospital, disease, seed, role, grid)).encode())
    directory = OUTPUT_DIRECTORY / "cohorts" / f"{hospital.name}-{key:08x}"
    index_path = directory / "cohort.pickle"
    if not index_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        scans = []
        for row, simulated in enumerate(
            generate_cohort(
                hospital, disease, split_participants(seed)[role], grid, np.random.default_rng(key)
            )
        ):
            np.save(path := directory / f"{row}.npy", normalize_intensity(simulated.volume, grid))
            scans.append(PreparedScan(simulated.scan, path, f"{key}-{row}", simulated.scan.participant_id))
        write_atomically(index_path, pickle.dumps(PreparedCohort(grid, tuple(scans))))
    cohort: PreparedCohort = pickle.loads(index_path.read_bytes())
    return cohort


def load_source_cohort(disease: str, seed: int) -> PreparedCohort:
    return load_simulated_cohort(Hospital("source", SOURCE_SCANS), DISEASES[disease], seed, 0)


def load_site_cohort(hospital: Hospital, disease: str, seed: int) -> PreparedCohort:
    """Return a site's adaptation scans. They have diagnoses, for the supervised baseline."""
    return load_simulated_cohort(hospital, DISEASES[disease], seed, 1)


def load_test_cohort(hospital: Hospital, disease: str, seed: int) -> PreparedCohort:
    """Return a site's test set: other participants, in classes of equal size."""
    return load_simulated_cohort(
        replace(hospital, scan_count=TEST_SCANS, patient_fraction=None), DISEASES[disease], seed, 2
    )


def compute_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean over seeds, and the half-width of its 95% t interval."""
    return float(np.mean(values)), float(stats.sem(values) * stats.t.ppf(0.975, len(values) - 1))
