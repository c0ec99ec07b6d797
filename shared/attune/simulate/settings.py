"""Settings of a simulated study. Each field is also a command-line option."""

from typing import Literal

from pydantic import Field

from attune.schema.record import Record


class StudySettings(Record):
    """Settings of `simulate_study` and of the demo.

    Args:
        disease: The simulated disease. `alzheimer3` has the classes CN, MCI and AD; the others have two.
        source_scans: The number of scans in the labeled source cohort.
        site_scans: The number of unlabeled scans that each site adapts on.
        test_scans: The number of labeled test scans of each site, from other participants.
        voxel_size: The voxel size of the written scans, in mm.
        seed: Seeds the participants and the scanners.

    Raises:
        ValidationError: A value is out of range, or a keyword is not a field.
    """

    disease: Literal["alzheimer", "alzheimer3", "schizophrenia"] = Field(
        "alzheimer", description="What the disease resembles; alzheimer3 has three classes."
    )
    source_scans: int = Field(120, ge=1, le=100_000, description="Scans in the source cohort.")
    site_scans: int = Field(40, ge=1, le=100_000, description="Scans that each site adapts on.")
    test_scans: int = Field(
        50, ge=1, le=100_000, description="Scans of other participants that test each site."
    )
    voxel_size: float = Field(4.0, ge=1, le=16, description="Voxel size of the scans, mm.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of the participants and the scanners.")
