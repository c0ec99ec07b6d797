"""Training and adaptation settings. Each field that has a description is a command-line option."""

from typing import Any, Literal

from pydantic import Field, model_validator

from attune.schema.preset_name import BUILTIN_PRESET_NAMES, DEFAULT_NETWORK_PRESET, DEFAULT_PRESET, PresetName
from attune.schema.record import Record

MethodName = Literal["attune", "paper"]
Objective = Literal["classification", "regression"]


class TrainSettings(Record):
    """The settings of `train`.

    Attributes:
        preset: The network with its default recipe and schedule. With `priors` or `attention`, the default
            is `compact`. `morphometry` is fitted in closed form, and does not use the next three settings.
        objective: `regression` predicts the numbers in the label column, such as age or a cognitive score.
            None is `classification`, but refuses a column with many different numbers.
        epochs: The number of epochs. None selects the preset's.
        batch_size: The number of scans in a step. None selects the preset's.
        learning_rate: The peak learning rate. None selects the preset's.
        seed: The seed of the split, the initial weights and the batch order.
        tasks: The auxiliary columns. None selects age and sex, where the cohort has them.
        validation_share: The fraction of participants that is held out.
        priors: Whether to train with class priors. None does so for a focal disease, if the preset allows
            it and `attention` is None.
        prior_weight: λ, the weight of the prior loss. None selects the preset's.
        attention: Whether the head has class-wise attention. None enables it with priors, and otherwise
            follows the preset.
        control_class: The healthy class. None selects the class with a conventional name, if there is one.
    """

    preset: PresetName = Field(
        DEFAULT_PRESET,
        description=f"The network and its training schedule. One of: {', '.join(BUILTIN_PRESET_NAMES)}.",
    )
    objective: Objective | None = Field(
        None, description="Whether the label column holds classes or numbers (default: classification)."
    )
    epochs: int | None = Field(
        None, ge=1, le=10_000, description="Epochs of a neural preset (default: the preset's)."
    )
    batch_size: int | None = Field(
        None, ge=2, le=4096, description="Scans in a step of a neural preset (default: the preset's)."
    )
    learning_rate: float | None = Field(
        None, gt=0, description="Peak learning rate of a neural preset (default: the preset's)."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of the split, the weights and the batches.")
    tasks: tuple[str, ...] | None = None
    validation_share: float = Field(0.2, gt=0, lt=1)
    priors: bool | None = None
    prior_weight: float | None = Field(None, ge=0)
    attention: bool | None = None
    control_class: str | None = Field(
        None, max_length=200, description="The healthy class (default: one with a usual name, such as CN)."
    )

    @model_validator(mode="before")
    @classmethod
    def _select_network_preset(cls, values: Any) -> Any:
        needs_network = isinstance(values, dict) and (values.get("priors") or values.get("attention"))
        if needs_network and values.get("preset", DEFAULT_PRESET) == DEFAULT_PRESET:
            return values | {"preset": DEFAULT_NETWORK_PRESET}
        return values


class AdaptSettings(Record):
    """The settings of `adapt` and of a federated round.

    Attributes:
        method: `attune` is the default method of the model's preset, and `paper` the published method.
        epochs: The maximum number of epochs over the site's scans.
        learning_rate: The peak learning rate of steps 2 and 3. None selects the preset's.
        seed: The seed of the site's split and the batch order.
        tasks: The auxiliary tasks to adapt on. None selects all of the model's.
        alpha: The weight of the proximal penalty toward the base weights in steps 2 and 3.
        control_class: The healthy class, which a stated prevalence excludes. None selects the model's.
    """

    method: MethodName = Field("attune", description="`paper` is the method exactly as published.")
    epochs: int = Field(
        8, ge=1, le=10_000, description="Maximum number of epochs of a method that trains the encoder."
    )
    learning_rate: float | None = Field(
        None, gt=0, le=1, description="Peak learning rate (default: the preset's)."
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of the split and the batches.")
    tasks: tuple[str, ...] | None = None
    alpha: float = Field(0.5, ge=0)
    control_class: str | None = Field(
        None, max_length=200, description="The healthy class (default: the model's)."
    )
