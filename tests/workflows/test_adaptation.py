import shutil
from dataclasses import replace

import numpy as np
import pytest

import attune
from attune.errors import ArgumentError, DataError, DivergenceError
from attune.methods.method import Method, SiteOutputs
from attune.methods.registry import METHODS
from attune.workflows.adapt import adapt, adapt_at_site, assemble_site_model, refit_on_source
from attune.workflows.preflight import UnlearnedModelError, is_model_usable
from tests.support.factories import CPU
from tests.support.simulated_study import RECIPE, open_source_like_cohort
from tests.workflows.cohort_edits import remove_covariates, rename_classes

SITES = ("north", "east", "west")
SETTINGS = attune.AdaptSettings()


@pytest.fixture(scope="module")
def adapted_models(trained_study):
    base, cohorts = trained_study.model, trained_study.cohorts
    return {name: attune.adapt(base, cohorts[name], cohorts["source"]) for name in SITES}


def compute_accuracy(model, cohort):
    return attune.evaluate(model, cohort)["balanced_accuracy"]


def get_failed_checks(model):
    return {check.name for check in model.manifest.acceptance.checks if check.passed is False}


def test_adapt_improves_accuracy_on_shifted_scanners(trained_study, adapted_models):
    test_sets = {name: trained_study.cohorts[f"{name}-test"] for name in SITES}
    gains = [
        compute_accuracy(adapted_models[name], test_set) - compute_accuracy(trained_study.model, test_set)
        for name, test_set in test_sets.items()
    ]
    assert np.mean(gains) > 0.1
    assert all(map(is_model_usable, adapted_models.values()))
    assert adapted_models["north"].manifest.lineage[-1].parent == trained_study.model.id


@pytest.mark.parametrize("patient_fraction", [0, 1])
def test_adapt_to_single_class_site_keeps_held_out_accuracy(
    trained_study, unseen_cohort, tmp_path, patient_fraction
):
    site = open_source_like_cohort(
        tmp_path, "single-class", 40, patient_fraction=patient_fraction, labels=False
    )
    model = attune.adapt(trained_study.model, site, trained_study.cohorts["source"])
    base_accuracy = compute_accuracy(trained_study.model, unseen_cohort)
    assert base_accuracy > 0.75
    assert compute_accuracy(model, unseen_cohort) >= base_accuracy - 0.08


@pytest.mark.parametrize("method", ["attune", "paper"])
def test_adapt_ignores_site_diagnoses(trained_study, tmp_path, method):
    directory = shutil.copytree(trained_study.data["north"], tmp_path / "north")
    header, *rows = (directory / "participants.tsv").read_text().splitlines()
    rows = [f"{row}\t{'AD' if index % 3 else 'CN'}" for index, row in enumerate(rows)]
    (directory / "participants.tsv").write_text("\n".join([f"{header}\tdiagnosis", *rows]))
    labeled = attune.open_cohort(directory, RECIPE)
    assert {prepared.scan.label for prepared in labeled.scans} == {"AD", "CN"}
    settings = attune.AdaptSettings(method=method, epochs=2)
    first, second = (
        attune.adapt(trained_study.model, site, trained_study.cohorts["source"], settings)
        for site in (labeled, trained_study.cohorts["north"])
    )
    assert first.id == second.id


def test_adapt_without_covariates_improves_accuracy_and_skips_auxiliary_check(trained_study):
    base, cohorts = trained_study.model, trained_study.cohorts
    name = min(SITES, key=lambda name: compute_accuracy(base, cohorts[f"{name}-test"]))
    model = attune.adapt(base, remove_covariates(cohorts[name]), cohorts["source"])
    assert compute_accuracy(model, cohorts[f"{name}-test"]) > compute_accuracy(base, cohorts[f"{name}-test"])
    check = model.manifest.acceptance.checks[0]
    assert (check.name, check.passed, check.value) == ("auxiliary_error", None, None)
    assert is_model_usable(model)


def test_paper_method_requires_auxiliary_targets(trained_study):
    site = remove_covariates(trained_study.cohorts["north"])
    with pytest.raises(DataError, match="no value for any auxiliary task"):
        adapt_at_site(trained_study.model, site, attune.AdaptSettings(method="paper"), CPU)


def test_method_without_stages_changes_no_weight(trained_study):
    base, cohorts = trained_study.model, trained_study.cohorts
    model = adapt(base, cohorts["north"], cohorts["source"], SETTINGS, CPU, method=Method())
    assert all(np.array_equal(model.tensors[name], tensor) for name, tensor in base.tensors.items())
    assert model.manifest.calibration.offset == (0, 0)


def test_steps_run_stages_in_order(trained_study):
    base, cohorts, calls = trained_study.model, trained_study.cohorts, []
    method = Method(
        site_stages=tuple(
            lambda *_, name=name: calls.append(name) or SiteOutputs() for name in ("site 1", "site 2")
        ),
        correction_stages=(lambda *_: calls.append("correction"),),
        source_stages=(lambda *_: calls.append("source"),),
        calibration_stages=(
            lambda calibration, _: calibration.replace(temperature=3),
            lambda calibration, _: calibration.replace(temperature=calibration.temperature + 1),
        ),
    )
    model = adapt(base, cohorts["north"], cohorts["source"], SETTINGS, CPU, method=method)
    assert calls == ["site 1", "site 2", "source", "correction"]
    assert model.manifest.calibration.temperature == 4


def test_paper_method_fits_no_scanner_correction_or_offset(trained_study):
    base, cohorts = trained_study.model, trained_study.cohorts
    model = adapt(
        base, cohorts["north"], cohorts["source"], SETTINGS.replace(epochs=1), CPU, method=METHODS["paper"]
    )
    assert not model.tensors["encoder.scanner.fitted"]
    assert model.manifest.calibration.offset == (0, 0)


def test_each_acceptance_check_detects_its_fault(trained_study):
    base, site, source = trained_study.model, trained_study.cohorts["north"], trained_study.cohorts["source"]
    settings = attune.AdaptSettings(method="paper", epochs=1)
    adapted = adapt_at_site(base, site, settings, CPU)

    def run_checks(site_result, refit_update):
        refit = refit_on_source(base, refit_update, source, settings, CPU)
        model = assemble_site_model(base, settings, site_result, refit, site, CPU)
        assert not is_model_usable(model)
        return get_failed_checks(model)

    def scale_encoder(factor):
        precision = factor * adapted.update["tissue.precision"]
        return replace(adapted, update=adapted.update | {"tissue.precision": precision})

    larger_errors = [error.replace(after=5 * error.before + 1) for error in adapted.summary.auxiliary]
    degraded = replace(adapted, summary=adapted.summary.replace(auxiliary=larger_errors))
    assert "auxiliary_error" in run_checks(degraded, adapted.update)
    assert "source_validation" in run_checks(scale_encoder(-1), scale_encoder(-1).update)
    # The site's scores have ten times the spread of the source's.
    assert "score_distribution" in run_checks(scale_encoder(10), adapted.update)


def test_harmful_scanner_correction_fails_acceptance(trained_study):
    log_gain = 1

    def corrupt_correction(network, *_):
        network.encoder.scanner.fitted.fill_(1)
        network.encoder.scanner.shading[0, 0, 0] = log_gain

    source, method = trained_study.cohorts["source"], Method(correction_stages=(corrupt_correction,))
    model = adapt(trained_study.model, source.subset(range(40)), source, SETTINGS, CPU, method=method)
    assert "auxiliary_error" in get_failed_checks(model)
    log_gain = 300
    with pytest.raises(DivergenceError, match="not finite"):
        adapt(trained_study.model, source.subset(range(40)), source, SETTINGS, CPU, method=method)


@pytest.mark.parametrize("method", ["attune", "paper"])
def test_update_has_no_scanner_correction(trained_study, method):
    settings = attune.AdaptSettings(method=method, epochs=1)
    update = adapt_at_site(trained_study.model, trained_study.cohorts["north"], settings, CPU).update
    assert ("site_statistics" in update, "tissue.precision" in update) == (
        method == "attune",
        method == "paper",
    )
    assert not [name for name in update if name.startswith("scanner.")]


def test_predict_detects_drift_only_on_another_scanner(trained_study, adapted_models):
    same_scanner, other_scanner = (
        attune.predict(adapted_models["north"], trained_study.cohorts[name])
        for name in ("north-test", "east-test")
    )
    assert (same_scanner.drift.detected, other_scanner.drift.detected) == (False, True)
    assert same_scanner.unusual.mean() < 0.05 < 0.5 < other_scanner.unusual.mean()
    assert any("scanner change" in warning for warning in other_scanner.warnings)


def test_adapt_rejects_invalid_arguments(trained_study):
    base, site, source = trained_study.model, trained_study.cohorts["north"], trained_study.cohorts["source"]
    with pytest.raises(DataError, match="3 usable participants"):
        attune.adapt(base, site.subset(range(3)), source)
    with pytest.raises(ArgumentError, match="no auxiliary task 'race'"):
        attune.adapt(base, site, source, attune.AdaptSettings(tasks=("race",)))
    with pytest.raises(ArgumentError, match=r"low <= high <= 1, got \(10, 30\)"):
        attune.adapt(base, site, source, prevalence=(10, 30))
    with pytest.raises(DataError, match="model's recipe"):
        attune.adapt(base, replace(site, recipe=attune.Recipe(voxel_size=4)), source)
    with pytest.raises(UnlearnedModelError):
        attune.adapt(base.with_manifest(learned=False), site, source)


@pytest.fixture(scope="module")
def plain_model(trained_study):
    """A model whose diagnosis head is one linear layer."""
    model = attune.train(
        trained_study.cohorts["source"], attune.TrainSettings(preset="compact", epochs=10, priors=False)
    )
    return model.with_manifest(learned=True)


def make_patient_first_model(model, classes):
    """Return `model` as version 1 stored it for two class names that sort the patients first."""
    reversed_names = ("diagnosis.", "reference.reader")
    tensors = {name: t[::-1] if name.startswith(reversed_names) else t for name, t in model.tensors.items()}
    for name in ("reference.effects", "reference.centre"):
        tensors[name] = np.concatenate([tensors[name][1::-1], tensors[name][2:]])
    manifest = model.manifest.replace(
        classes=classes,
        control_class=None,
        split=model.manifest.split.replace(cutoffs=model.manifest.split.cutoffs[::-1]),
        lineage=[model.manifest.lineage[0].replace(cohort_id=None)],
    )
    return attune.Bundle(manifest, {name: tensor.copy() for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("patient", "control", "option"), [("DEMENTED", "NONDEMENTED", None), ("G1", "G2", "g2")]
)
def test_prevalence_is_not_inverted_when_control_class_is_not_first(
    trained_study, plain_model, unseen_cohort, patient, control, option
):
    base = make_patient_first_model(plain_model, (patient, control))
    source = rename_classes(trained_study.cohorts["source"], AD=patient, CN=control)
    controls = unseen_cohort.subset(
        i for i, item in enumerate(unseen_cohort.scans) if item.scan.label == "CN"
    )
    if option:
        with pytest.raises(ArgumentError, match="--control-class"):
            attune.adapt(base, controls, source, prevalence=(0, 0.15))
    model = attune.adapt(base, controls, source, SETTINGS.replace(control_class=option), prevalence=(0, 0.15))
    assert model.manifest.control_class == control
    assert attune.predict(model, controls).labels.count(control) > 0.75 * len(controls)


@pytest.mark.parametrize(("alpha", "resumes"), [(0.5, True), (5, False)])
def test_interrupted_adapt_resumes_only_with_same_alpha(trained_study, tmp_path, alpha, resumes):
    arguments = trained_study.model, trained_study.cohorts["north"], trained_study.cohorts["source"]
    settings, checkpoint, events = attune.AdaptSettings(method="paper", epochs=3), tmp_path / "checkpoint", []

    def interrupt_after_checkpoint(_):
        if checkpoint.exists():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        attune.adapt(*arguments, settings, checkpoint=checkpoint, progress=interrupt_after_checkpoint)
    attune.adapt(*arguments, settings.replace(alpha=alpha), checkpoint=checkpoint, progress=events.append)
    first_step = next(event.done for event in events if event.stage == "adapt")
    assert (first_step > 1) == resumes
    assert not checkpoint.exists()
