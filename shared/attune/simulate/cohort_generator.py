"""Generation of a cohort of simulated scans."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from attune.cohort.records import Scan
from attune.cohort.tables.value_parsers import Sex
from attune.imaging.result import PreprocessingResult
from attune.schema.recipe import Recipe
from attune.simulate.anatomy import Brain
from attune.simulate.diseases import AGING_LESIONS, Disease, compute_lesion_maps
from attune.simulate.scanners import Scanner, generate_random_field


@dataclass(frozen=True)
class Hospital:
    name: str
    scan_count: int
    scanner: Scanner = Scanner()  # noqa: RUF009 (frozen)
    # The fraction of scans outside the control class. None gives classes of equal size.
    patient_fraction: float | None = None
    age_range: tuple[float, float] = (20, 85)


@dataclass(frozen=True)
class SimulatedScan:
    scan: Scan
    severity: float
    volume: NDArray[np.float32]
    # The transform and quality metrics, if the scan was preprocessed.
    result: PreprocessingResult | None = None


@dataclass(frozen=True)
class Subject:
    """The input of one acquisition: a brain on the anatomy grid, and its displacement field."""

    scan: Scan
    severity: float
    tissue: Tensor
    shift_mm: Tensor
    brain: Brain
    is_mirrored: bool


def _sample_labels(hospital: Hospital, disease: Disease, rng: np.random.Generator) -> list[str]:
    control, *diagnoses = disease.severity
    fraction = hospital.patient_fraction
    if fraction is None:
        fraction = len(diagnoses) / len(disease.severity)
    labels = list(islice(cycle(diagnoses), round(fraction * hospital.scan_count)))
    labels += [control] * (hospital.scan_count - len(labels))
    return [labels[index] for index in rng.permutation(hospital.scan_count)]


class CohortSampler:
    """Samples the participants of a hospital. A reused real brain is another session, with its own diagnosis.

    Args:
        hospital: The cohort's size, case mix and scanner.
        disease: The lesions and classes.
        brains: The healthy anatomy: real brains, or the template alone.
        grid: The grid of each subject's displacement field.
        rng: Assigns a brain and a class to each index.
    """

    def __init__(
        self,
        hospital: Hospital,
        disease: Disease,
        brains: Sequence[Brain],
        grid: Recipe,
        rng: np.random.Generator,
    ) -> None:
        self._hospital, self._disease, self._shape = hospital, disease, grid.shape
        low, high = hospital.age_range
        brains = [brain for brain in brains if brain.age is None or low <= brain.age <= high] or brains
        self._brains = [brains[index] for index in rng.permutation(len(brains))]
        self._labels = _sample_labels(hospital, disease, rng)
        self._distortion = hospital.scanner.compute_displacement(grid)
        # An arbitrary field that represents the difference in shape between the sexes.
        self._sex_shift = 0.4 * generate_random_field(np.random.default_rng(0), 3, 6, grid.shape)

    def sample_subject(self, index: int, rng: np.random.Generator) -> Subject:
        repeat_count, brain_index = divmod(index, len(self._brains))
        brain, label, hospital = self._brains[brain_index], self._labels[index], self._hospital
        shrink, darken = compute_lesion_maps(self._disease.lesions)
        volume, erosion = brain.volume.float(), brain.erosion.float()
        if is_mirrored := rng.random() < 0.5:
            volume, erosion = volume.flip(0), erosion.flip(0)
        severity = rng.uniform(*self._disease.severity[label])
        shift = self._distortion + 0.5 * generate_random_field(rng, 3, 6, self._shape)
        if brain.participant_id:
            scan = Scan(
                brain.participant_id, f"ses-{repeat_count + 1}", age=brain.age, sex=brain.sex, label=label
            )
            atrophy = severity * shrink
        else:
            age = round(rng.uniform(*hospital.age_range), 1)
            sex: Sex = "F" if rng.random() < 0.5 else "M"
            name = "".join(filter(str.isalnum, hospital.name))
            scan = Scan(f"sub-{name}{index + 1:04}", age=age, sex=sex, label=label)
            # Controls also vary in the affected regions, so that the classes overlap.
            severity += rng.normal(0, 0.2)
            aging = (age + rng.normal(0, 5) - 50) / 50 * compute_lesion_maps(AGING_LESIONS)[0]
            atrophy = severity * shrink + aging
            shift += (
                generate_random_field(rng, 3, 14, self._shape) + (1 if sex == "F" else -1) * self._sex_shift
            )
        tissue = ((volume - atrophy * erosion) * (1 - severity * darken)).clamp_min_(0)
        return Subject(
            scan, severity, hospital.scanner.apply_gray_level(tissue, brain), shift, brain, is_mirrored
        )


def generate_cohort(
    hospital: Hospital, disease: Disease, brains: Sequence[Brain], grid: Recipe, rng: np.random.Generator
) -> Generator[SimulatedScan, None, None]:
    """Yield scans that are acquired directly on `grid`. No preprocessing reduces the scanner's effects."""
    sampler = CohortSampler(hospital, disease, brains, grid, rng)
    for index in range(hospital.scan_count):
        subject = sampler.sample_subject(index, rng)
        volume = hospital.scanner.acquire_scan(subject.tissue, subject.shift_mm, grid, rng)
        yield SimulatedScan(subject.scan, subject.severity, volume.numpy())
