"""The cohorts of each task. Sex and age are real labels; atrophy is simulated in the real scans."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

import attune
from attune.imaging.dataset.records import PreparedCohort, PreparedScan
from attune.imaging.preprocessing.pipeline import run_pipeline
from attune.imaging.volume import Volume
from attune.ops.spatial import warp_volumes
from attune.simulate.anatomy import ANATOMY_GRID, Brain
from attune.simulate.diseases import DISEASES, compute_lesion_maps
from attune.utils.atomic_io import write_atomically
from benchmarks.cohorts import BRAINS_DIRECTORY, GRID, OUTPUT_DIRECTORY

DIRECTORY = OUTPUT_DIRECTORY / "real_scanners"
SCANNERS = ("london", "novosibirsk", "barcelona")
TASKS = ("sex", "age", "atrophy")
# A lesion of another kind, which no setting was chosen on.
HELD_OUT_TASK = "contraction"
NEGATIVE, POSITIVE = "CONTROL", "POSITIVE"
# The fractions of the positive class in the adaptation cohort. None is the cohort as it is.
MIXES = (None, 0.1, 0.5, 0.9)
_NATURAL_LESION_FRACTION = 0.3
_MAX_YOUNG_AGE, _MIN_OLD_AGE = 34, 42
_DISEASE = DISEASES["alzheimer"]
# MNI center and radii in mm, and the fraction by which the region contracts at severity 1.
_CONTRACTIONS = (
    ((27, -18, -18), (12, 20, 12), 0.15),
    ((-27, -18, -18), (12, 20, 12), 0.15),
    ((0, -14, 16), (24, 40, 16), -0.08),
)


def _erode_tissue(brain: Tensor, severity: float) -> Tensor:
    shrink, darken = compute_lesion_maps(_DISEASE.lesions)
    return ((brain - severity * shrink * Brain(brain).erosion) * (1 - severity * darken)).clamp_min(0)


def _contract_tissue(brain: Tensor, severity: float) -> Tensor:
    """Deform the anatomy without changing any tissue's intensity."""
    grid = ANATOMY_GRID
    positions = torch.tensor(np.indices(grid.shape).T * grid.voxel_size + grid.affine[:3, 3]).float()
    shift_mm = torch.zeros_like(positions)
    for center, radii, contraction in _CONTRACTIONS:
        offsets = positions - torch.tensor(center)
        falloff = (-(offsets / torch.tensor(radii)).square().sum(-1, keepdim=True).clamp_max(40) / 2).exp()
        shift_mm += severity * contraction * offsets * falloff
    shift = (shift_mm / torch.tensor(grid.shape) / grid.voxel_size).permute(3, 2, 1, 0)
    return warp_volumes(brain[None, None], shift)[0, 0]


_LESIONS = {"healthy": lambda brain, _: brain, "atrophy": _erode_tissue, HELD_OUT_TASK: _contract_tissue}


@cache
def load_scanner(scanner: str, lesion: str = "healthy") -> PreparedCohort:
    """Preprocess a cohort at 2 mm, apply `lesion` to every scan, and resample to the models' grid."""
    directory = DIRECTORY / "cohorts" / f"{scanner}-{lesion}"
    index_path = directory / "cohort.pickle"
    if not index_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        aligned = attune.open_cohort(BRAINS_DIRECTORY.parent / "scanners" / scanner, ANATOMY_GRID)
        rng, scans = np.random.default_rng(0), []
        for row, prepared in enumerate(aligned.scans):
            severity = rng.uniform(*_DISEASE.severity["AD"])
            brain = _LESIONS[lesion](torch.tensor(prepared.load_volume()).float(), severity)
            volume = run_pipeline(Volume(brain.numpy(), ANATOMY_GRID.affine), GRID, preprocessed=True)[1]
            np.save(path := directory / f"{row}.npy", volume)
            scans.append(replace(prepared, volume_path=path, digest=f"{prepared.digest}-{lesion}"))
        write_atomically(index_path, pickle.dumps(PreparedCohort(GRID, tuple(scans))))
    return pickle.loads(index_path.read_bytes())


def _relabel_scan(prepared: PreparedScan, is_positive: bool, **changes) -> PreparedScan:
    return replace(
        prepared, scan=replace(prepared.scan, label=POSITIVE if is_positive else NEGATIVE, **changes)
    )


def load_test_cohort(task: str, scanner: str) -> PreparedCohort:
    """Return every scan that a task scores. A lesion task has both versions of each scan."""
    scans = load_scanner(scanner).scans
    if task == "sex":
        labeled = [_relabel_scan(item, item.scan.sex == "M", sex=None) for item in scans]
    elif task == "age":
        included = (item for item in scans if not _MAX_YOUNG_AGE < item.scan.age < _MIN_OLD_AGE)
        labeled = [_relabel_scan(item, item.scan.age >= _MIN_OLD_AGE, age=None) for item in included]
    else:
        labeled = [_relabel_scan(item, False) for item in scans]
        labeled += [_relabel_scan(item, True) for item in load_scanner(scanner, task).scans]
    return PreparedCohort(GRID, tuple(labeled))


def get_labels(cohort: PreparedCohort) -> np.ndarray:
    return np.array([prepared.scan.label == POSITIVE for prepared in cohort.scans], dtype=int)


def draw_cohort(task: str, scanner: str, positive_fraction: float | None, seed: int) -> PreparedCohort:
    """Return the largest cohort with one scan for each participant and this fraction of the positive class."""
    cohort, rng = load_test_cohort(task, scanner), np.random.default_rng([seed, SCANNERS.index(scanner)])
    if task in _LESIONS:
        count = len(cohort) // 2
        has_lesion = rng.permutation(count) < count * (positive_fraction or _NATURAL_LESION_FRACTION)
        return cohort.subset(np.arange(count) + count * has_lesion)
    if positive_fraction is None:
        return cohort
    labels, fractions = get_labels(cohort), np.array([1 - positive_fraction, positive_fraction])
    counts = ((np.bincount(labels) / fractions).min() * fractions).round().astype(int)
    rows = [rng.permutation(np.flatnonzero(labels == label))[:count] for label, count in enumerate(counts)]
    return cohort.subset(np.sort(np.concatenate(rows)))


def draw_source(task: str, scanner: str, seed: int) -> PreparedCohort:
    return draw_cohort(task, scanner, 0.5 if task in _LESIONS else None, seed)


def load_diagnosis_cohort(scanner: str) -> PreparedCohort:
    """Return a cohort with its real diagnosis as the positive class."""
    scans = load_scanner(scanner).scans
    return PreparedCohort(GRID, tuple(_relabel_scan(item, item.scan.label != NEGATIVE) for item in scans))
