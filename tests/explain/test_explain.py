import re
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage, stats

from attune.errors import ArgumentError
from attune.explain.atlas import load_bundle_atlas
from attune.explain.evidence import compute_evidence
from attune.explain.explainer import Explainer, Explanation, make_file_labels
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.native import to_native
from attune.imaging.result import Grid
from attune.schema.manifest import Region
from attune.schema.preset_name import DEFAULT_PRESET
from attune.schema.results import Acceptance, ScannerFit
from attune.workflows.explain import compute_native_evidence, explain, iterate_explanations, write_maps
from attune.workflows.predict import predict
from attune.workflows.scanner_merging import merge_scanners
from tests.explain.conftest import GRID
from tests.support.browser import assert_opens_cleanly
from tests.support.factories import CPU
from tests.workflows.cohort_edits import edit_scans


def compute_centroid(image):
    return apply_affine(image.affine, ndimage.center_of_mass(image.get_fdata()))


def test_shap_map_integrates_to_log_odds_change(model, source):
    cohort = source.subset(range(3))
    for scan, probabilities in zip(cohort.scans, predict(model, cohort, CPU).probabilities, strict=True):
        explanation = Explainer(model, CPU).explain_scan(scan)
        change = np.log(probabilities / explanation.background_outputs)
        np.testing.assert_allclose(explanation.outputs, probabilities, atol=1e-5)
        np.testing.assert_allclose(
            explanation.shap.sum((1, 2, 3)) * 0.8**3, change - change.mean(), atol=1e-3
        )


def test_region_scores_locate_lesion_and_increase_with_severity(explained, study):
    rows = pd.read_csv(explained / "regions.csv")
    scores = rows[rows["class"] == "AD"].pivot(index="participant_id", columns="region", values="score")
    severity = scores.index.map(study.severity).to_numpy()
    separation = stats.ttest_ind(scores[severity > 0.6], scores[severity <= 0.6]).statistic
    assert len(study.affected_regions) < scores.shape[1] / 8
    assert (
        len(set(scores.columns[np.argsort(-separation)[:10]]) & study.affected_regions) >= 4
    )  # about 1 by chance
    assert stats.spearmanr(scores[list(study.affected_regions)].sum(axis=1), severity).statistic > 0.75
    assert (rows["name"] == "Block " + rows["region"].astype(str)).all()


def test_default_preset_explanation_points_at_lesion(model, ridge_model, source, study):
    default_model, atlas = ridge_model, load_bundle_atlas(model)
    cohort = open_cohort(study.directory / "test", source.recipe)
    explanations = [explanation for _, explanation in iterate_explanations(default_model, cohort, CPU)]
    is_patient = np.array([prepared.scan.label == "AD" for prepared in cohort.scans])
    evidence = np.array([atlas.compute_scores(item.shap)[1] * atlas.volumes_ml for item in explanations])
    difference = evidence[is_patient].mean(0) - evidence[~is_patient].mean(0)
    is_affected = np.array([region.number in study.affected_regions for region in atlas.regions])
    assert default_model.manifest.architecture.preset == DEFAULT_PRESET
    assert is_affected.mean() < 1 / 8
    assert difference[is_affected].sum() > difference.sum() / 2 > 0
    # The template background must not hide the lesion in a single patient's map.
    assert is_affected[evidence[is_patient].argmax(1)].mean() > 0.7
    np.testing.assert_allclose(explanations[0].background_outputs, 0.5, atol=1e-3)
    np.testing.assert_allclose(
        [item.outputs for item in explanations],
        predict(default_model, cohort, CPU).probabilities,
        atol=1e-4,
    )


def test_regression_map_integrates_to_change_in_estimate(regression_model, source):
    cohort = source.subset(range(3))
    estimates = predict(regression_model, cohort, CPU).estimates[:, 0]
    for index, explanation in iterate_explanations(regression_model, cohort, CPU):
        assert explanation.outputs == pytest.approx([estimates[index]], abs=1e-2)
        assert explanation.background_outputs == pytest.approx(
            [regression_model.manifest.target.mean], abs=1e-2
        )
        change = estimates[index] - regression_model.manifest.target.mean
        assert explanation.shap.sum() * 0.8**3 == pytest.approx(change, abs=1e-2)


def test_each_scan_is_explained_with_its_own_scanner(ridge_model, source):
    manifest = ridge_model.manifest
    fit = ScannerFit(
        name="A",
        detected=False,
        participants=9,
        calibration=manifest.calibration,
        profile=manifest.profile,
        acceptance=Acceptance(accepted=True, checks=()),
    )
    inverted = ridge_model.tensors | {"diagnosis.weight": -ridge_model.tensors["diagnosis.weight"]}
    other_fit = fit.replace(name="B", calibration=manifest.calibration.replace(offset=(1, -1)))
    model = merge_scanners(manifest, [(fit, ridge_model.tensors), (other_fit, inverted)], None)
    cohort = edit_scans(source.subset([0, 0]), scanner=lambda index, _: "BA"[index])
    explanations, predictions = dict(iterate_explanations(model, cohort, CPU)), predict(model, cohort, CPU)
    np.testing.assert_allclose(
        [explanations[0].outputs, explanations[1].outputs], predictions.probabilities, atol=1e-4
    )
    assert abs(explanations[0].outputs - explanations[1].outputs).max() > 0.1
    for index, (scan, row) in enumerate(zip(cohort.scans, predictions.rows, strict=True)):
        native = compute_native_evidence(model, scan, row.scanner_fit, CPU)
        (evidence,) = compute_evidence(explanations[index], manifest)
        assert (native.positive, native.negative) == ("AD", "CN")
        expected = to_native(evidence.levels, scan, GRID)
        actual = native.levels.sample(expected.shape, expected.affine)
        np.testing.assert_allclose(actual, expected.get_fdata(), atol=1e-5)


def test_regions_csv_matches_written_maps(explained, model):
    rows = pd.read_csv(explained / "regions.csv").query("scan == 'sub-test0003' and `class` == 'CN'")
    for kind, column in {"shap": "score", "attention": "attention"}.items():
        image = nib.load(explained / f"sub-test0003/sub-test0003_space-MNI_label-CN_{kind}.nii.gz")
        np.testing.assert_allclose(
            load_bundle_atlas(model).compute_scores(image.get_fdata()[None])[0], rows[column], atol=1e-6
        )


def test_write_maps_preserves_marker_position_on_rotated_and_mirrored_grid(model, source, tmp_path):
    recipe = model.manifest.recipe
    marker = np.zeros((2, *recipe.shape), np.float32)
    marker[1, 7, 14, 8] = 1
    expected_position = apply_affine(recipe.affine, (7, 14, 8))  # in the left temporal lobe
    to_mni = from_matvec([[0.9, 0, 0], [0, 0.8, 0.6], [0, -0.6, 0.8]], [10, -20, 5])
    grid = Grid(shape=(70, 60, 80), affine=from_matvec([[0, -3, 0], [0, 0, 3], [3, 0, 0]], [80, -120, -110]))
    scan = replace(
        source.scans[0], result=source.scans[0].result.replace(native=grid, to_mni=to_mni.tolist())
    )
    probabilities = np.full(2, 0.5)
    write_maps(
        tmp_path / "scan", Explanation(scan, probabilities, probabilities, marker, None), model.manifest
    )

    native, mni = (
        nib.load(tmp_path / f"scan/scan_space-{space}_label-AD_shap.nii.gz") for space in ("native", "MNI")
    )
    assert native.shape == grid.shape
    np.testing.assert_allclose(compute_centroid(mni), expected_position, atol=1e-3)
    np.testing.assert_allclose(apply_affine(to_mni, compute_centroid(native)), expected_position, atol=0.5)
    assert native.get_fdata().sum() * 0.9 * 3**3 == pytest.approx(recipe.voxel_size**3, rel=0.02)


def test_scan_page_shows_prediction_and_top_region_without_external_links(explained):
    prediction = pd.read_csv(explained / "predictions.csv").iloc[0]
    name, label = prediction["participant_id"], prediction["prediction"]
    rows = pd.read_csv(explained / "regions.csv").query("participant_id == @name and `class` == 'AD'")
    assert_opens_cleanly(explained / "index.html")
    assert_opens_cleanly(explained / name / f"{name}.html")
    page = (explained / name / f"{name}.html").read_text()
    assert f"Prediction: {label}" in page
    assert re.search(r"Block \d+", page)[0] == rows.loc[rows["score"].idxmax(), "name"]
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    links = re.findall(r'<a href="([^"]*)', (explained / "index.html").read_text())
    assert [(explained / link).is_file() for link in links] == [True] * 20


def test_explain_escapes_user_text_and_separates_repeated_ids(model, source, tmp_path):
    unsafe_text = "=<b>../x"
    scans = tuple(replace(p, scan=replace(p.scan, participant_id=unsafe_text)) for p in source.scans[:2])
    regions = tuple(Region(number=region.number, name=unsafe_text) for region in model.manifest.regions)
    renamed = model.with_manifest(classes=(unsafe_text, "BX"), control_class="BX", regions=regions)
    explain(renamed, replace(source, scans=scans), tmp_path / "why", CPU)
    assert len(list(tmp_path.glob("why/*/*.nii.gz"))) == len(list(tmp_path.rglob("*.nii.gz"))) == 16
    assert not any(unsafe_text in page.read_text() for page in tmp_path.rglob("*.html"))
    first = pd.read_csv(tmp_path / "why/regions.csv").iloc[0]
    assert set(first[["participant_id", "class", "name"]]) == {f"'{unsafe_text}"}


def test_explain_rejects_non_empty_output_directory(model, source, explained):
    with pytest.raises(ArgumentError, match="already exists"):
        explain(model, source, explained, CPU)


@given(st.lists(st.text(max_size=4) | st.sampled_from(["a", "A", "a+2", "a/"]), max_size=8))
def test_make_file_labels_returns_portable_distinct_names(names):
    labels = make_file_labels(names)
    assert len({label.casefold() for label in labels}) == len(names)
    assert all(re.fullmatch(r"[\w+-]+", label, re.ASCII) for label in labels)
