"""Evaluation with intervals, cross-validation and private evaluation."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import attune
from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, DataError
from attune.methods import private_calibration
from attune.metrics import private_metrics
from attune.privacy import mechanism
from attune.schema.manifest import LineageEntry, Task
from attune.schema.results import Calibration, ScoreModel
from attune.workflows import cross_validation
from attune.workflows.private_evaluation import check_private_evaluation, evaluate_privately
from tests.support.browser import open_in_chromium
from tests.support.factories import CPU


def edit_scans(cohort, get_changes):
    scans = (
        replace(item, scan=replace(item.scan, **get_changes(index, item.scan)))
        for index, item in enumerate(cohort.scans)
    )
    return replace(cohort, scans=tuple(scans))


def edit_manifest(model, **changes):
    return Bundle(model.manifest.replace(**changes), model.tensors)


@pytest.fixture(scope="module")
def test_cohort(trained_study):
    return trained_study.cohorts["north-test"]


@pytest.fixture(scope="module")
def adapted_model(trained_study, default_model):
    return attune.adapt(default_model, trained_study.cohorts["north"], trained_study.cohorts["source"])


@pytest.fixture(scope="module")
def regression_models(default_model, adapted_model):
    """Both models with one output of their head, read as a continuous target."""
    calibration, models = Calibration(temperature=1, offset=(0,), margin=1), []
    for model in (default_model, adapted_model):
        manifest = model.manifest.replace(
            classes=(),
            control_class=None,
            target=Task(name="age", mean=50, scale=10),
            calibration=calibration,
            source_calibration=calibration,
            scanners=(),
        )
        head = {f"diagnosis.{name}": tensor[:1] for name, tensor in model.get_weights("diagnosis").items()}
        models.append(Bundle(manifest, model.tensors | head))
    return models


def test_against_pairs_models_by_class_name(default_model, test_cohort):
    calibration = default_model.manifest.calibration
    head = {
        f"diagnosis.{name}": tensor[::-1].copy()
        for name, tensor in default_model.get_weights("diagnosis").items()
    }
    manifest = default_model.manifest
    reordered = Bundle(
        manifest.replace(
            classes=manifest.classes[::-1], calibration=calibration.replace(offset=calibration.offset[::-1])
        ),
        default_model.tensors | head,
    )
    comparison = attune.evaluate_with_intervals(default_model, test_cohort, against=reordered).comparison
    assert comparison.reference == reordered.id
    assert [item.value for item in comparison.differences.values()] == pytest.approx([0] * 7)
    with pytest.raises(ArgumentError, match=r"\(cn, ad\), got cn, pd"):
        attune.evaluate_with_intervals(
            default_model, test_cohort, against=edit_manifest(default_model, classes=("CN", "PD"))
        )


def test_labels_are_mapped_and_then_filtered(default_model, test_cohort):
    cohort = edit_scans(
        test_cohort,
        lambda index, scan: {"label": "MCI" if index < 10 else {"AD": "DEMENTIA"}.get(scan.label, "CN")},
    )
    with pytest.raises(DataError, match=r"also has DEMENTIA, MCI.*--map-label"):
        attune.evaluate(default_model, cohort)
    with pytest.raises(ArgumentError, match=r"\(CN, DEMENTIA, MCI\), got 'AD'"):
        attune.evaluate_with_intervals(default_model, cohort, only_labels=["AD"])
    evaluation = attune.evaluate_with_intervals(
        default_model, cohort, label_map={"dementia": "ad"}, only_labels=["cn", "AD"]
    )
    assert evaluation.metrics == attune.evaluate(default_model, test_cohort.subset(range(10, 60)))


def test_page_has_plots_and_shows_names_as_text(default_model, test_cohort, tmp_path):
    name = "<I>$病"
    model = edit_manifest(
        default_model,
        classes=("CN", name),
        lineage=[default_model.manifest.lineage[0].replace(cohort_id=None)],
    )
    cohort = edit_scans(test_cohort, lambda index, _: {"scanner": "<u>Prisma" if index % 2 else "Signa"})
    evaluation = attune.evaluate_with_intervals(model, cohort, against=model, label_map={"AD": name})
    evaluation.save(tmp_path / "page.html")
    dom, console = open_in_chromium(tmp_path / "page.html")
    assert not console
    assert dom.count("<img") == 2
    for text in (
        "Predicted &lt;I&gt;$病",
        "scanner &lt;u&gt;Prisma",
        evaluation.evidence.format_metric("auc"),
    ):
        assert text in dom


def test_cross_validate_scores_each_participant_with_model_that_excludes_them(
    monkeypatch, trained_study, default_model
):
    source, training_groups = trained_study.cohorts["source"], []
    source = replace(
        source,
        scans=tuple(replace(item, split_group=str(index // 2)) for index, item in enumerate(source.scans)),
    )
    monkeypatch.setattr(
        cross_validation,
        "train",
        lambda cohort, *_, **__: training_groups.append(cohort.split_groups) or default_model,
    )
    evidence = attune.cross_validate(source, folds=3)
    assert (evidence.participants, evidence.scans) == (60, 120)
    assert [(len(groups), len(set(groups))) for groups in training_groups] == [(80, 40)] * 3
    assert not set.intersection(*map(set, training_groups))
    predicted = attune.predict(default_model, source).probabilities.argmax(1)
    assert evidence.metrics["accuracy"].value == pytest.approx(
        np.mean(predicted == [item.scan.label == "AD" for item in source.scans])
    )


def test_cross_validate_rejects_fold_without_enough_participants_of_class(trained_study):
    cohort = edit_scans(
        trained_study.cohorts["source"], lambda index, _: {"label": "AD" if index < 2 else "CN"}
    )
    with pytest.raises(DataError, match="outside one of the 2 folds"):
        attune.cross_validate(cohort, folds=2)
    with pytest.raises(ArgumentError, match="got 121"):
        attune.cross_validate(cohort, folds=121)


@pytest.fixture
def run_with_recorded_noise(monkeypatch):
    """Return each release's exact values, noise scale and sensitivity. `replay` fixes what is released."""

    def run(base, model, cohort, replay=(), **options):
        releases, max_norms, rng = [], [], np.random.default_rng(0)

        def clip_and_sum(contributions, groups, max_norm):
            max_norms.append(max_norm)
            return mechanism.clip_and_sum(contributions, groups, max_norm)

        def add_noise(values, std):
            noisy = replay[len(releases)].noisy if replay else rng.normal(values, std)
            releases.append(SimpleNamespace(exact=values, noisy=noisy, std=std, max_norm=max_norms.pop()))
            return noisy

        for module in (private_calibration, private_metrics):
            monkeypatch.setattr(module, "clip_and_sum", clip_and_sum)
            monkeypatch.setattr(module, "add_gaussian_noise", add_noise)
        return evaluate_privately(base, model, cohort, 1.1, CPU, **options), releases

    return run


@pytest.mark.parametrize("objective", ["classification", "regression"])
def test_one_participant_changes_private_releases_within_total_cost(
    run_with_recorded_noise, default_model, adapted_model, regression_models, test_cohort, objective
):
    models = (default_model, adapted_model) if objective == "classification" else regression_models
    cohort = edit_scans(
        test_cohort,
        lambda index, scan: {
            "scanner": "AB"[index % 2],
            "label": scan.label if objective == "classification" else str(index * 50),
        },
    )
    # The first participant has 20 scans, on both scanners.
    cohort = replace(
        cohort,
        scans=tuple(
            replace(item, split_group=str(max(index, 19))) for index, item in enumerate(cohort.scans)
        ),
    )
    result, releases = run_with_recorded_noise(*models, cohort)
    neighbor_result, neighbor_releases = run_with_recorded_noise(
        *models, cohort.subset(range(20, 60)), releases
    )
    assert sum((release.max_norm / release.std) ** 2 for release in releases) == pytest.approx(1.1**-2)
    for release, neighbor in zip(releases, neighbor_releases, strict=True):
        assert 0 < np.linalg.norm(release.exact - neighbor.exact) <= release.max_norm + 1e-6
    assert result == neighbor_result


def test_private_result_ignores_everything_that_site_fitted(
    run_with_recorded_noise, default_model, adapted_model, test_cohort
):
    other_fit = edit_manifest(
        adapted_model,
        calibration=Calibration(temperature=9, offset=(50, -50)),
        scanners=(),
        profile=None,
        acceptance=None,
    )
    results = [
        run_with_recorded_noise(default_model, model, test_cohort)[0] for model in (adapted_model, other_fit)
    ]
    assert results[0] == results[1]


def test_private_result_approaches_exact_result_as_noise_vanishes(default_model, adapted_model, test_cohort):
    exact, private = (
        evaluate_privately(default_model, adapted_model, test_cohort, multiplier, CPU)
        for multiplier in (None, 1e-4)
    )
    assert (exact.private, private.private, exact.participants, private.participants) == (False, True, 60, 60)
    assert exact.adapted.value == attune.evaluate(adapted_model, test_cohort)["balanced_accuracy"]
    assert private.base.value == pytest.approx(exact.base.value, abs=1e-3)
    assert private.adapted.value == pytest.approx(exact.adapted.value, abs=0.1)
    assert private.difference.value > 0


@pytest.mark.parametrize("prevalence", [None, (0.05, 0.15)])
def test_private_offsets_follow_shift_of_each_scanner(adapted_model, prevalence):
    rng, manifest = np.random.default_rng(0), adapted_model.manifest
    manifest = manifest.replace(
        scores=ScoreModel(means=[[2], [-2]], covariance=[[1]]),
        source_calibration=Calibration(temperature=1, offset=(0, 0)),
    )
    indices = np.arange(4000)
    scanners, is_patient = indices % 2, rng.random(4000) < (0.1 if prevalence else 0.5)
    scores = np.where(is_patient, -1.6, 1.6) + np.where(scanners, 1, -0.5) + rng.normal(size=4000)
    offsets = private_calibration.fit_private_offsets(
        np.outer(scores, [1, -1]) / 2**0.5, indices, scanners, manifest, 1, prevalence
    )
    assert offsets[:2, 0] * 2**0.5 == pytest.approx([-0.5, 1], abs=0.25)


@pytest.mark.parametrize("label", [None, "MCI"])
def test_private_evaluation_without_usable_label_returns_noise(
    default_model, adapted_model, regression_models, test_cohort, label
):
    cohort = edit_scans(test_cohort, lambda *_: {"label": label})
    for models in ((default_model, adapted_model), regression_models):
        result = evaluate_privately(*models, cohort, 1, CPU)
        assert result.participants < 25
        assert result.difference.high - result.difference.low > 0.5


@pytest.mark.parametrize(
    ("preset", "method", "message"),
    [("morphometry", "paper", "encoder that was trained"), ("compact", "attune", "scanner correction")],
)
def test_model_with_site_fitted_network_has_no_private_evaluation(
    default_model, adapted_model, test_cohort, preset, method, message
):
    entry = LineageEntry(step="adapt", settings={"method": method})
    model = edit_manifest(adapted_model, lineage=(entry,), architecture={"preset": preset})
    with pytest.raises(ArgumentError, match=message):
        evaluate_privately(default_model, model, test_cohort, 1, CPU)
    with pytest.raises(ArgumentError, match="not the result of a round"):
        check_private_evaluation(default_model, default_model)
