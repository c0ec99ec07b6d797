"""The healthy anatomy that simulated scans are derived from, at 2 mm in MNI space."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from attune.cohort.options import DataOptions
from attune.cohort.tables.value_parsers import Sex
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.template import load_brain_mask, load_template
from attune.imaging.volume import fill_holes
from attune.schema.recipe import Recipe

ANATOMY_GRID = Recipe(voxel_size=2)
# Lower intensities, relative to the brain's mean, are background.
BRAIN_THRESHOLD = 0.15


@dataclass(frozen=True, eq=False)
class Brain:
    """A real brain has its participant's id, age and sex. For the template, the simulator samples them."""

    volume: Tensor
    participant_id: str | None = None
    age: float | None = None
    sex: Sex | None = None

    @cached_property
    def erosion(self) -> Tensor:
        """The intensity that each voxel loses if the CSF expands by one voxel."""
        values = self.volume.float().numpy()
        neighborhood = ndimage.generate_binary_structure(3, 1)
        return torch.from_numpy(values - ndimage.grey_erosion(values, footprint=neighborhood)).half()

    @cached_property
    def depth_mm(self) -> Tensor:
        """The signed distance from the surface of the brain mask: positive inside, negative outside."""
        mask, spacing = fill_holes(self.volume.numpy() > BRAIN_THRESHOLD), ANATOMY_GRID.voxel_size
        inside, outside = (ndimage.distance_transform_edt(part, spacing) for part in (mask, ~mask))
        return torch.from_numpy(np.where(mask, inside - spacing / 2, spacing / 2 - outside)).half()

    @cached_property
    def tissue_levels(self) -> tuple[float, float]:
        """The median intensities of gray and of white matter, where the template has those tissues."""
        values = self.volume.float().numpy()
        gray, white = load_template(ANATOMY_GRID, "gm") > 0.7, load_template(ANATOMY_GRID, "wm") > 0.9
        return float(np.median(values[gray])), float(np.median(values[white]))


def load_template_brain() -> Brain:
    mask = load_brain_mask(ANATOMY_GRID) > 0
    volume = load_template(ANATOMY_GRID) * mask
    return Brain(torch.from_numpy((volume / volume[mask].mean()).astype(np.float16)))


def load_real_brains(directory: Path) -> list[Brain]:
    """Return one brain for each participant of a cohort that is already brain-extracted and in MNI space."""
    cohort = open_cohort(directory, ANATOMY_GRID, DataOptions(preprocessed=True), labels=False)
    by_participant = {prepared.split_group: prepared for prepared in cohort.scans}
    return [
        Brain(torch.tensor(p.load_volume()), p.scan.participant_id, p.scan.age, p.scan.sex)
        for p in by_participant.values()
    ]
