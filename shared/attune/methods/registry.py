"""The training algorithms and adaptation methods, by the names that presets and settings use."""

from collections.abc import Callable

from attune.methods import stages
from attune.methods.method import Method
from attune.methods.ridge.head_fit import train_by_ridge
from attune.methods.source_training import train_on_source
from attune.models.network import Network
from attune.presets.registry import get_model_preset
from attune.schema.manifest import Manifest
from attune.schema.settings import MethodName
from attune.training.dataset import Samples
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

Trainer = Callable[[Network, Samples, Schedule, Runtime], object]
TRAINERS: dict[str, Trainer] = {"gradient": train_on_source, "ridge": train_by_ridge}

METHODS: dict[str, Method] = {
    "morphometry": Method(
        site_stages=(stages.MeasureSiteStatistics(),),
        source_stages=(stages.RefitRidgeHead(), stages.PredictSiteShift()),
        correction_stages=(stages.CenterAuxiliaryOutputs(),),
        calibration_stages=(stages.FitScoreOffset(),),
    ),
    # For any network. Its encoder does not change, so its head still fits the source.
    "statistics": Method(
        site_stages=(stages.MeasureSiteStatistics(),),
        source_stages=(stages.PredictSiteShift(),),
        correction_stages=(stages.CenterAuxiliaryOutputs(),),
        calibration_stages=(stages.FitScoreOffset(),),
    ),
    "scanner_correction": Method(
        site_stages=(stages.MeasureSiteStatistics(include_errors=False),),
        source_stages=(stages.RefitHead(), stages.PredictSiteShift(include_errors=False)),
        correction_stages=(stages.FitScannerCorrection(), stages.FitAuxiliaryBias()),
        calibration_stages=(stages.FitScoreOffset(),),
        needs_reference=True,
    ),
    # Wang, Chaudhari and Davatzikos, as published.
    "paper": Method(
        site_stages=(stages.TrainEncoder(),), source_stages=(stages.RefitHead(epochs=4),), trains_encoder=True
    ),
}


def get_method(name: MethodName, manifest: Manifest) -> Method:
    """Return the method `name` for a model. `attune` selects the default method of the model's preset."""
    return METHODS[get_model_preset(manifest).default_method if name == "attune" else name]
