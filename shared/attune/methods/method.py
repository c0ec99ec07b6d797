"""An adaptation method: four lists of stages, and the inputs that each kind of stage receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from attune.bundle.serialization import Bundle, Weights
from attune.methods.calibration import FloatArray
from attune.methods.scoring import NetworkOutputs
from attune.methods.site_posterior import SitePosterior
from attune.models.network import Network
from attune.schema.results import Calibration
from attune.schema.settings import AdaptSettings
from attune.training.dataset import Samples
from attune.training.runtime import Runtime


@dataclass(frozen=True)
class SiteInputs:
    """The inputs of step 2.

    Attributes:
        base: The model that is being adapted.
        settings: The settings of the round.
        samples: The site's scans with their auxiliary targets (NaN where unknown) and no labels.
        validation_mask: The samples on which the auxiliary error is measured. No weight is trained on them.
    """

    base: Bundle
    settings: AdaptSettings
    samples: Samples
    validation_mask: NDArray[np.bool_]

    @property
    def has_auxiliary_targets(self) -> bool:
        """Whether a validation sample has a known value for any task."""
        return any(
            np.isfinite(values[self.validation_mask]).any() for values in self.samples.targets.values()
        )


@dataclass(frozen=True)
class SiteOutputs:
    """The tensors that a stage of step 2 adds to the update, and its mean loss in each epoch."""

    update: Weights = field(default_factory=dict)
    losses: Sequence[float] = ()


@dataclass(frozen=True)
class HeldOutOutputs:
    """The outputs of both heads for source `samples` whose participants did not train them.

    `shift` is what the site's population and scanner are expected to add to each of `logits`.
    """

    samples: Samples
    logits: FloatArray
    auxiliary_outputs: FloatArray
    cross_validated: bool = False
    shift: FloatArray | float = 0.0


@dataclass(frozen=True)
class SourceInputs:
    """The inputs of step 3.

    Attributes:
        base: The model that is being adapted.
        settings: The settings of the round.
        update: What the site sent.
        samples: The whole source, with labels and auxiliary targets.
        training: Its training split.
        validation: Its validation split.
        fingerprint: Identifies the scans and targets of `samples`.
    """

    base: Bundle
    settings: AdaptSettings
    update: Weights
    samples: Samples
    training: Samples
    validation: Samples
    fingerprint: bytes


@dataclass(frozen=True)
class ScannerInputs:
    """The inputs of step 4 for one scanner: its `samples`, and the network's `outputs` before any correction."""

    base: Bundle
    samples: Samples
    outputs: NetworkOutputs


# May modify the encoder and the auxiliary head in place.
SiteStage = Callable[[Network, SiteInputs, Runtime], SiteOutputs]
# Modifies the diagnosis head in place. It receives the held-out outputs from the stage before, and returns
# those of the new head. None stands for the network's outputs on the validation split.
SourceStage = Callable[[Network, SourceInputs, HeldOutOutputs | None, Runtime], HeldOutOutputs | None]
# Modifies the scanner correction or the auxiliary head in place. Its result never leaves the site.
CorrectionStage = Callable[[Network, ScannerInputs, Runtime], None]
# Maps the calibration so far, initially the source's, to a new one.
CalibrationStage = Callable[[Calibration, SitePosterior], Calibration]


@dataclass(frozen=True)
class Method:
    """The stages of steps 2, 3 and 4, each run in order. An ablation is a `Method` with other stages.

    Attributes:
        correction_stages: Run in step 4 for each scanner, as are the `calibration_stages` of a classifier.
        trains_encoder: Whether step 2 changes the features, which acceptance then has to check.
        needs_reference: Whether the method reads the source's mean images, which the bundle must then contain.
    """

    site_stages: tuple[SiteStage, ...] = ()
    source_stages: tuple[SourceStage, ...] = ()
    correction_stages: tuple[CorrectionStage, ...] = ()
    calibration_stages: tuple[CalibrationStage, ...] = ()
    trains_encoder: bool = False
    needs_reference: bool = False
