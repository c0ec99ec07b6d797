"""The part of step 4 that runs for each scanner of a site: correction, calibration and acceptance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from attune.bundle.serialization import Bundle, Weights
from attune.errors import DataError
from attune.imaging.dataset.records import PreparedCohort
from attune.methods.acceptance import check_auxiliary_error, compare_task_errors, evaluate_acceptance
from attune.methods.calibration import FloatArray
from attune.methods.drift import fit_descriptor_profile, measure_scanner_difference
from attune.methods.method import Method, ScannerInputs
from attune.methods.regression import check_estimate_range, widen_interval
from attune.methods.scanner_detection import compute_coarse_masks, detect_scanners
from attune.methods.scoring import NetworkOutputs, score_samples
from attune.methods.site_posterior import infer_site_posterior
from attune.models.network import export_weights
from attune.presets.network_factory import restore_network
from attune.schema.manifest import MAX_SCANNERS
from attune.schema.results import Acceptance, AcceptanceCheck, Calibration, DescriptorProfile, ScannerFit
from attune.training.dataset import RowIndices, Samples
from attune.training.inference import run_inference
from attune.training.runtime import Runtime
from attune.workflows.scanner_merging import DETECTED_NAME, FittedScanner

Prevalence = tuple[float, float] | None

_MIN_PARTICIPANTS = 3
# A scanner with fewer participants borrows the spread of its descriptors and its prevalence from the others.
_MIN_INDEPENDENT_PARTICIPANTS = 20
# How far a small scanner's fraction of patients may be from that of the site's largest.
_PREVALENCE_TOLERANCE = 0.3


@dataclass(frozen=True)
class _ScannerGroup:
    """The rows of one scanner's scans. `name` is None if they have no metadata."""

    name: str | None
    rows: RowIndices


def _group_scans(
    site: PreparedCohort, samples: Samples, outputs: NetworkOutputs, runtime: Runtime
) -> list[_ScannerGroup]:
    """Return the groups that are large enough to fit, the largest first."""
    names = np.array([prepared.scan.scanner or "" for prepared in site.scans], dtype=object)
    groups = [_ScannerGroup(name, np.flatnonzero(names == name)) for name in sorted(set(names) - {""})]
    if len(rows := np.flatnonzero(names == "")):
        masks = run_inference(compute_coarse_masks, samples[rows], runtime, parallel=True)
        clusters = detect_scanners(
            outputs.descriptors[rows], masks, outputs.logits[rows], samples.groups[rows]
        )
        groups += [_ScannerGroup(None, rows[clusters == cluster]) for cluster in np.unique(clusters)]
    usable = [group for group in groups if samples[group.rows].participant_count >= _MIN_PARTICIPANTS]
    if not usable or len(usable) > MAX_SCANNERS:
        raise DataError(
            f"The site must have 1 to {MAX_SCANNERS} scanners with at least {_MIN_PARTICIPANTS} participants, "
            f"got {len(usable)} of {len(groups)}. Name the right column with --scanner-column."
        )
    return sorted(usable, key=lambda group: -len(group.rows))


def _fit_profile(
    group: _ScannerGroup, groups: Sequence[_ScannerGroup], samples: Samples, descriptors: FloatArray
) -> DescriptorProfile:
    own_descriptors = descriptors[group.rows]
    if len(groups) == 1 or samples[group.rows].participant_count >= _MIN_INDEPENDENT_PARTICIPANTS:
        return fit_descriptor_profile(own_descriptors, samples.groups[group.rows])
    residuals = np.concatenate(
        [descriptors[other.rows] - descriptors[other.rows].mean(0) for other in groups]
    )
    # A new scan also differs from the center by the center's own error.
    residuals *= (1 + 1 / len(group.rows)) ** 0.5
    participants = np.concatenate([samples.groups[other.rows] for other in groups])
    return fit_descriptor_profile(own_descriptors.mean(0) + residuals, participants).replace(
        scans=len(group.rows)
    )


@dataclass(frozen=True)
class ScannerFitter:
    """Fits a model with the coordinator's head to each scanner of a site.

    Attributes:
        base: The model that is being adapted.
        model: The result of step 3, with the site's auxiliary head.
        method: The adaptation method.
        update_checks: The checks of steps 2 and 3, which apply to every scanner.
        prevalence: The (low, high) fraction of patients at the site, if known.
        runtime: The device and progress callback.
    """

    base: Bundle
    model: Bundle
    method: Method
    update_checks: tuple[AcceptanceCheck, ...]
    prevalence: Prevalence
    runtime: Runtime

    def fit_scanners(self, site: PreparedCohort, samples: Samples) -> Iterator[FittedScanner]:
        """Yield each scanner's fit and tensors. `samples` are the scans of `site` with their auxiliary targets."""
        network = self.runtime.move_to_device(restore_network(self.model.manifest, self.model.tensors))
        outputs = score_samples(network, samples, self.runtime, "check")
        groups, shared_prevalence = (
            _group_scans(site, samples, outputs, self.runtime),
            self.prevalence,
        )
        for group in groups:
            inputs = ScannerInputs(self.base, samples[group.rows], outputs[group.rows])
            tensors, corrected, checks = self._correct_scanner(inputs)
            participant_count = inputs.samples.participant_count
            is_small = participant_count < _MIN_INDEPENDENT_PARTICIPANTS
            calibration, acceptance, prevalence = self._calibrate_scanner(
                corrected, participant_count, checks, shared_prevalence if is_small else self.prevalence
            )
            shared_prevalence = shared_prevalence or (None if is_small else prevalence)
            fit = ScannerFit(
                name=group.name or DETECTED_NAME,
                detected=group.name is None,
                participants=participant_count,
                calibration=calibration,
                profile=_fit_profile(group, groups, samples, outputs.descriptors),
                acceptance=acceptance,
            )
            yield fit, tensors

    def _correct_scanner(
        self, inputs: ScannerInputs
    ) -> tuple[Weights, NetworkOutputs, tuple[AcceptanceCheck, ...]]:
        """Run the correction stages on a new copy of the network. Return its tensors, outputs and checks."""
        manifest, checks, outputs = self.model.manifest, self.update_checks, inputs.outputs
        network = self.runtime.move_to_device(restore_network(manifest, self.model.tensors))
        for stage in self.method.correction_stages:
            stage(network, inputs, self.runtime)
        if network.encoder.scanner.fitted and self.method.correction_stages:
            outputs = score_samples(network, inputs.samples, self.runtime, "check")
            errors = compare_task_errors(inputs.samples, inputs.outputs, outputs)
            checks = (*checks, check_auxiliary_error(errors, manifest.tasks))
        return self.model.tensors | export_weights(network), outputs, checks

    def _calibrate_scanner(
        self,
        outputs: NetworkOutputs,
        participant_count: int,
        checks: tuple[AcceptanceCheck, ...],
        prevalence: Prevalence,
    ) -> tuple[Calibration, Acceptance, Prevalence]:
        """Return a scanner's calibration and acceptance, and the prevalence that it suggests for the others."""
        manifest = self.model.manifest
        assert manifest.scores
        calibration, difference = (
            manifest.calibration,
            measure_scanner_difference(outputs.descriptors, self.base.manifest.profile),
        )
        if manifest.target:
            acceptance = Acceptance.from_checks(
                (*checks, check_estimate_range(outputs.logits, manifest.scores))
            )
            return widen_interval(calibration, difference), acceptance, None
        posterior = infer_site_posterior(
            outputs.logits,
            manifest.scores,
            participant_count=participant_count,
            scanner_difference=difference,
            prevalence=prevalence,
            control_index=manifest.classes.index(manifest.control_class or manifest.classes[0]),
        )
        for stage in self.method.calibration_stages:
            calibration = stage(calibration, posterior)
        acceptance = evaluate_acceptance(
            checks, outputs.logits, posterior, calibration, has_prevalence=prevalence is not None
        )
        low, high = (
            posterior.patient_fraction - _PREVALENCE_TOLERANCE,
            posterior.patient_fraction + _PREVALENCE_TOLERANCE,
        )
        return calibration, acceptance, (max(0, low), min(1, high))
