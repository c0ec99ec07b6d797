"""The stages of the built-in methods. Each is a callable whose fields are its options."""

from dataclasses import dataclass, replace

import numpy as np

from attune.bundle.serialization import serialize_weights
from attune.errors import DataError
from attune.methods.encoder_adaptation import (
    adapt_encoder,
    compute_auxiliary_outputs,
    fit_auxiliary_bias,
    shift_auxiliary_bias,
)
from attune.methods.harmonization.reference_model import encode_covariates, restore_reference_model
from attune.methods.harmonization.scanner_fit import fit_scanner_correction
from attune.methods.head_refit import embed_source, refit_head, score_validation_split
from attune.methods.method import HeldOutOutputs, ScannerInputs, SiteInputs, SiteOutputs, SourceInputs
from attune.methods.ridge.fit_cache import load_or_compute_fit
from attune.methods.ridge.head_fit import (
    RANDOMIZED_SCAN_COUNT,
    fit_linear_heads,
    load_diagnosis_head,
)
from attune.methods.site_posterior import SitePosterior
from attune.methods.site_statistics import compute_site_statistics, encode_regressors, predict_output_shift
from attune.methods.target_encoding import encode_design
from attune.models.network import Network, export_weights
from attune.presets.registry import get_preset
from attune.privacy.update import NOISE_KEY, STATISTICS_KEY
from attune.schema.results import Calibration
from attune.training.runtime import Runtime
from attune.training.schedule import Schedule

_REFIT_BATCH_SIZE = 64


@dataclass(frozen=True)
class MeasureSiteStatistics:
    """Sum the site's auxiliary values and, with `include_errors`, the base model's errors on them."""

    include_errors: bool = True

    def __call__(self, network: Network, inputs: SiteInputs, runtime: Runtime) -> SiteOutputs:
        samples, outputs = inputs.samples, None
        if not samples.targets:
            return SiteOutputs()
        if self.include_errors:
            outputs = compute_auxiliary_outputs(network, samples, runtime, "adapt")
        regressors = encode_regressors(network.tasks, encode_covariates(samples, network.tasks), outputs)
        return SiteOutputs({STATISTICS_KEY: compute_site_statistics(regressors, samples.groups)})


@dataclass(frozen=True)
class TrainEncoder:
    """Train the encoder on the auxiliary tasks. Raises `DataError` if the site has no value for any."""

    def __call__(self, network: Network, inputs: SiteInputs, runtime: Runtime) -> SiteOutputs:
        settings, preset = inputs.settings, get_preset(network.preset_name)
        if not inputs.has_auxiliary_targets:
            raise DataError(
                f"The site has no value for any auxiliary task, which method {settings.method!r} "
                "requires. Add a participant table, or use the default method."
            )
        schedule = replace(
            preset.schedule,
            epochs=settings.epochs,
            min_steps=0,
            learning_rate=settings.learning_rate or preset.finetune_learning_rate,
            seed=settings.seed,
        )
        losses = adapt_encoder(
            network, inputs.samples[~inputs.validation_mask], schedule, runtime, alpha=settings.alpha
        )
        return SiteOutputs(export_weights(network.encoder), losses)


@dataclass(frozen=True)
class RefitHead:
    """Refit the diagnosis head on the embedded source. `epochs` defaults to the preset's `refit_epochs`."""

    epochs: int | None = None

    def __call__(
        self, network: Network, inputs: SourceInputs, held_out: HeldOutOutputs | None, runtime: Runtime
    ) -> None:
        preset = get_preset(network.preset_name)
        schedule = Schedule(
            epochs=self.epochs or preset.refit_epochs,
            batch_size=_REFIT_BATCH_SIZE,
            learning_rate=inputs.settings.learning_rate or preset.finetune_learning_rate,
            seed=inputs.settings.seed,
        )
        features = embed_source(network, inputs.training, runtime)
        refit_head(network, features, schedule, runtime, alpha=inputs.settings.alpha)


@dataclass(frozen=True)
class RefitRidgeHead:
    """Refit the diagnosis head on the whole source, with cross-validation in place of the validation split."""

    randomized_scan_count: int = RANDOMIZED_SCAN_COUNT

    def __call__(
        self, network: Network, inputs: SourceInputs, held_out: HeldOutOutputs | None, runtime: Runtime
    ) -> HeldOutOutputs:
        count = self.randomized_scan_count
        fit = load_or_compute_fit(
            runtime.cache_directory,
            f"{inputs.base.id} {runtime.device.type} {count}".encode()
            + inputs.fingerprint
            + serialize_weights(export_weights(network.encoder.blocks)),
            lambda: fit_linear_heads(
                network, inputs.samples, runtime, stage="embed source", randomized_scan_count=count
            ),
        )
        load_diagnosis_head(network, fit)
        logits, auxiliary_outputs = np.hsplit(fit.held_out_outputs, [network.class_count])
        return HeldOutOutputs(inputs.samples, logits, auxiliary_outputs, cross_validated=True)


@dataclass(frozen=True)
class PredictSiteShift:
    """Predict from the site's statistics how its scores are shifted. The calibration then removes that shift."""

    include_errors: bool = True

    def __call__(
        self, network: Network, inputs: SourceInputs, held_out: HeldOutOutputs | None, runtime: Runtime
    ) -> HeldOutOutputs:
        held_out = held_out or score_validation_split(network, inputs.validation, runtime)
        # A round that version 0.1.0 began has no statistics.
        if STATISTICS_KEY not in inputs.update or not network.tasks:
            return held_out
        samples, tasks = held_out.samples, network.tasks
        auxiliary_outputs = held_out.auxiliary_outputs if self.include_errors else None
        shift = predict_output_shift(
            inputs.update[STATISTICS_KEY],
            inputs.update[NOISE_KEY].item(),
            held_out.logits,
            encode_design(samples, network.class_count),
            encode_regressors(tasks, encode_covariates(samples, tasks), auxiliary_outputs),
        )
        return replace(held_out, shift=shift)


@dataclass(frozen=True)
class FitScannerCorrection:
    """Fit the encoder's scanner correction. Without `estimate_case_mix`, the source's case mix is assumed."""

    estimate_case_mix: bool = True

    def __call__(self, network: Network, inputs: ScannerInputs, runtime: Runtime) -> None:
        reference = restore_reference_model(inputs.base.manifest, inputs.base.get_weights("reference"))
        fit_scanner_correction(
            network.encoder.scanner,
            reference.to(runtime.device),
            inputs.samples,
            inputs.samples.participant_count,
            runtime,
            estimate_case_mix=self.estimate_case_mix,
        )


@dataclass(frozen=True)
class FitAuxiliaryBias:
    """Refit the output bias of an auxiliary head that was trained by gradient descent."""

    def __call__(self, network: Network, inputs: ScannerInputs, runtime: Runtime) -> None:
        if any(np.isfinite(values).any() for values in inputs.samples.targets.values()):
            fit_auxiliary_bias(network, inputs.samples, runtime)


@dataclass(frozen=True)
class CenterAuxiliaryOutputs:
    """Remove the mean error of an auxiliary head that was fitted by least squares."""

    def __call__(self, network: Network, inputs: ScannerInputs, runtime: Runtime) -> None:
        if network.tasks:
            errors = inputs.outputs.auxiliary_outputs - encode_covariates(inputs.samples, network.tasks)
            shift_auxiliary_bias(network, -np.nansum(errors, 0) / np.isfinite(errors).sum(0).clip(min=1))


@dataclass(frozen=True)
class FitScoreOffset:
    """Correct the calibration by the offset and scale of the site's unlabeled scores."""

    def __call__(self, calibration: Calibration, posterior: SitePosterior) -> Calibration:
        return posterior.adjust_calibration(calibration)
