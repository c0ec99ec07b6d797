"""Records of a preprocessed cohort. Volumes stay on disk and are memory-mapped on demand."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from attune.cohort.records import Problem, Scan
from attune.errors import DataError
from attune.imaging.result import PreprocessingResult
from attune.schema.recipe import Recipe

ScanOrigin = Literal["raw", "attune", "external"]


@dataclass(frozen=True)
class PreparedScan:
    """A scan that passed quality control.

    Attributes:
        scan: The source file and the participant's table values.
        volume_path: A float16 `.npy` file with the recipe's shape.
        digest: A hash of the source voxels, independent of the file name.
        split_group: Shared by one participant's scans and by duplicates, which must be in the same split.
        result: The transform to MNI space and the quality metrics.
    """

    scan: Scan
    volume_path: Path
    digest: str
    split_group: str
    result: PreprocessingResult = field(default_factory=PreprocessingResult, repr=False)

    def load_volume(self) -> NDArray[np.float16]:
        """Return the volume as a read-only memory map."""
        # NumPy resolves a Path argument, which takes as long as reading a small volume.
        volume: NDArray[np.float16] = np.load(str(self.volume_path), mmap_mode="r")
        return volume


@dataclass(frozen=True)
class RejectedScan:
    scan: Scan
    result: PreprocessingResult
    # The aligned volume, for the quality report only. None if the scan was rejected before alignment.
    volume_path: Path | None


@dataclass(frozen=True)
class PreparedCohort:
    """The scans of a cohort on a recipe's grid.

    Attributes:
        recipe: The grid and intensity normalization of every volume.
        scans: The scans that passed quality control.
        problems: Excluded inputs with their reasons, and warnings about included scans.
        rejected: The scans that could not be read or failed quality control.
        preprocessed: Whether the input scans were already brain-extracted and in MNI space.
        label_column: The diagnosis column, if the user named one.
        simulated: Whether Attune's simulator wrote the scans.
    """

    recipe: Recipe
    scans: tuple[PreparedScan, ...]
    problems: tuple[Problem, ...] = ()
    rejected: tuple[RejectedScan, ...] = ()
    preprocessed: bool = False
    label_column: str | None = None
    simulated: bool = False

    def __len__(self) -> int:
        return len(self.scans)

    @property
    def split_groups(self) -> list[str]:
        """The split group of each scan."""
        return [prepared.split_group for prepared in self.scans]

    @property
    def participant_count(self) -> int:
        """The number of participants. Ids that duplicate scans link count as one."""
        return len(set(self.split_groups))

    @property
    def origin(self) -> ScanOrigin:
        """The pipeline that extracted and aligned the brains.

        `raw`: Attune's, from raw input. `attune`: Attune's, in an earlier `preprocess` run. `external`: another
        pipeline, for at least one scan.
        """
        if any(prepared.result.to_mni is None for prepared in self.scans):
            return "external"
        return "attune" if self.preprocessed else "raw"

    def subset(self, indices: Iterable[int]) -> "PreparedCohort":
        """Return a cohort with the scans at `indices`, in that order."""
        return replace(self, scans=tuple(self.scans[index] for index in indices))

    def select_labeled(self) -> "PreparedCohort":
        """Return a cohort with the scans that have a diagnosis.

        Raises:
            DataError: No scan has a diagnosis.
        """
        scans = tuple(prepared for prepared in self.scans if prepared.scan.label is not None)
        if not scans:
            raise DataError(
                "No scan has a diagnosis. Add a diagnosis column, or name it with --label-column."
            )
        return replace(self, scans=scans)

    def remove_labels(self) -> "PreparedCohort":
        """Return a copy in which no scan has a diagnosis."""
        return replace(
            self,
            scans=tuple(replace(item, scan=replace(item.scan, label=None)) for item in self.scans),
            rejected=tuple(replace(item, scan=replace(item.scan, label=None)) for item in self.rejected),
        )

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise `DataError` unless the cohort was prepared with `recipe`."""
        if not self.recipe.is_equivalent(recipe):
            raise DataError(
                f"The cohort's recipe must be the model's ({recipe}), got ({self.recipe}). "
                "Open the cohort with the model's recipe."
            )
