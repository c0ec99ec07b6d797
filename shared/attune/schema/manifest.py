"""The metadata of a model bundle. Field names are stored keys."""

from importlib.metadata import version
from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from attune.errors import ArgumentError
from attune.schema.control_class import resolve_control_class
from attune.schema.preset_name import PresetName
from attune.schema.recipe import Recipe
from attune.schema.record import Record
from attune.schema.results import Acceptance, Calibration, DescriptorProfile, ScannerFit, ScoreModel
from attune.schema.settings import Objective

MAX_LEVELS = 64
MAX_SCANNERS = 64
MAX_REGIONS = 5000
MAX_REGION_NAME_LENGTH = 200

# Which pipeline extracted and aligned the brains: Attune's, another one, or each for some scans.
Preparation = Literal["attune", "external", "mixed"]


class Architecture(Record):
    preset: PresetName
    attention: bool = False
    # The distribution that provides `preset`. None for a built-in one.
    package: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")


class Task(Record):
    """An auxiliary column: categorical if it has `levels`, otherwise numeric with this `mean` and `scale`."""

    name: str
    levels: tuple[str, ...] = Field((), max_length=MAX_LEVELS)
    mean: float = 0.0
    scale: float = Field(1.0, gt=0)

    @property
    def width(self) -> int:
        return len(self.levels) or 1


class Population(Record):
    """A training cohort, rounded so that it identifies no participant. None where the cohort lacks the values."""

    participants: int
    age_range: tuple[float, float] | None = None
    female_fraction: float | None = None
    # In the order of the model's classes.
    class_fractions: tuple[float, ...] = ()
    scanner_count: int | None = None
    simulated: bool = False


class LineageEntry(Record):
    """One step in a model's history."""

    step: Literal["train", "adapt", "finetune"]
    parent: str | None = None
    # The size of the training split. A site's counts are not recorded.
    scans: int | None = None
    participants: int | None = None
    settings: dict[str, JsonValue]
    software: str = Field(default_factory=lambda: version("attune-mri"))
    # A hash of the whole labeled cohort: see `attune.workflows.training_record`.
    cohort_id: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    population: Population | None = None
    # Whether the classifier's weights were trained elsewhere, possibly on the validation split too.
    imported: bool = False


class Split(Record):
    """Parameters that reproduce the source's validation split without ids: see `attune.cohort.splits`."""

    seed: int
    share: float
    # For each class, the rank below which a participant is held out.
    cutoffs: tuple[float, ...]


class Subgroup(Record):
    """Participants whose column value equals `name` or, for age, lies in [low, high)."""

    name: str
    low: float | None = None
    high: float | None = None
    calibration: Calibration


class Subgroups(Record):
    column: str
    groups: tuple[Subgroup, ...]


class Priors(Record):
    """Metadata of the tensor `priors.maps`: see `attune.methods.prior_training`."""

    # For each class, the number of correctly predicted training scans in its map.
    scans: tuple[int, ...]
    weight: float


class Region(Record):
    """A region of the atlas whose extent is in the tensors `atlas.*`."""

    number: int
    name: str = Field(max_length=MAX_REGION_NAME_LENGTH)


class Manifest(Record):
    version: Literal[1] = 1
    architecture: Architecture
    # A classifier has `classes`, and a regression model has `target`.
    classes: tuple[str, ...] = Field(max_length=MAX_LEVELS)
    target: Task | None = None
    tasks: tuple[Task, ...] = Field(max_length=16)
    recipe: Recipe
    lineage: tuple[LineageEntry, ...]
    # On held-out source participants.
    metrics: dict[str, float]
    # False if validation stayed at chance.
    learned: bool
    split: Split
    # Whether step 3 trained the diagnosis head on the validation split too.
    trained_on_validation: bool = False
    calibration: Calibration
    profile: DescriptorProfile | None
    # The diagnosis column of the source, if the user named it.
    label_column: str | None = None
    acceptance: Acceptance | None = None
    subgroups: Subgroups | None = None
    priors: Priors | None = None
    regions: tuple[Region, ...] = Field((), max_length=MAX_REGIONS)
    # Read it with `get_control_class`, because version 1 bundles do not store it.
    control_class: str | None = None
    # Of the scans that the model was last fitted to: a site's for an adapted model. None if not recorded.
    preparation: Preparation | None = None
    # A site's model has a fit for each scanner. The fields above are then those of the first.
    scanners: tuple[ScannerFit, ...] = Field((), max_length=MAX_SCANNERS)
    # From step 3: the held-out source scans' scores, and their calibration before a site adjusts it.
    scores: ScoreModel | None = None
    source_calibration: Calibration | None = None
    # A secret of the site, so that the id of its model cannot be recomputed from candidate scans.
    salt: str | None = Field(None, max_length=128)

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if bool(self.classes) if self.target else len(self.classes) < 2:
            raise ValueError("a model must have either a target or at least 2 classes")
        return self

    @property
    def objective(self) -> Objective:
        return "regression" if self.target else "classification"

    @property
    def main_metric(self) -> str:
        """The key in `metrics` that every model with this objective has."""
        return "mean_absolute_error" if self.target else "balanced_accuracy"

    @property
    def output_count(self) -> int:
        """The number of outputs of the diagnosis head."""
        return len(self.classes) or 1

    def get_control_class(self, override: str | None = None) -> str | None:
        """Return the healthy class: `override`, the stored one, one with a conventional name, or None."""
        return resolve_control_class(self.classes, override or self.control_class)

    def require_control_class(self, purpose: str, override: str | None = None) -> str:
        """Return `get_control_class(override)`, or raise `ArgumentError` saying that `purpose` requires it."""
        if (control_class := self.get_control_class(override)) is None:
            raise ArgumentError(
                f"{purpose} requires the control class, which is not known for the classes "
                f"{', '.join(self.classes)}. Name it with --control-class."
            )
        return control_class
