from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from sklearn.linear_model import Ridge

from attune.baselines import context as context_module
from attune.baselines.compare import compare
from attune.baselines.context import BaselineContext
from attune.baselines.ridge import fit_ridge
from attune.baselines.voxel_features import make_interior_mask
from attune.imaging.template import load_brain_mask
from attune.schema.recipe import Recipe
from attune.schema.settings import TrainSettings
from tests.support.factories import CPU, RECIPE


@pytest.mark.parametrize("voxel_size", [2, 4])
def test_interior_mask_selects_4_mm_voxels_at_least_6_mm_inside(voxel_size):
    offsets = 4 * (np.indices((5, 5, 5)) - 2)
    expected = ndimage.binary_erosion(
        load_brain_mask(Recipe(voxel_size=4)), np.linalg.norm(offsets, axis=0) < 6
    )
    np.testing.assert_array_equal(make_interior_mask(Recipe(voxel_size=voxel_size), 6).mask, expected)


def test_ridge_equals_regression_with_site_mean_at_threshold(evaluator, cohorts):
    source, site, test = (
        (voxels := make_interior_mask(RECIPE, 6).extract_features(cohorts[name]))
        / voxels.mean(1, keepdims=True)
        for name in ("source", "shifted", "shifted-test")
    )
    targets = [prepared.scan.label == "AD" for prepared in cohorts["source"].scans]
    model = Ridge(0.3 * source.var(0).sum()).fit(source, targets)
    expected = model.predict(test) - model.predict(site).mean()

    probabilities = fit_ridge(evaluator.context, cohorts["shifted"], 0.3)(cohorts["shifted-test"])
    ratios = np.log(probabilities[:, 1] / probabilities[:, 0]) / expected
    assert ratios.min() > 0
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=0.02)


def test_ridge_separates_three_classes(cohorts):
    def split_controls_by_sex(cohort):
        scans = [
            replace(p, scan=replace(p.scan, label=p.scan.sex)) if p.scan.label == "CN" else p
            for p in cohort.scans
        ]
        return replace(cohort, scans=tuple(scans))

    context = BaselineContext(split_controls_by_sex(cohorts["source"]), TrainSettings(), CPU)
    test = split_controls_by_sex(cohorts["shifted-test"])
    predicted = np.array(context.classes)[fit_ridge(context, cohorts["shifted"], 0.3)(test).argmax(1)]
    assert set(predicted) == {"AD", "F", "M"}
    assert np.mean(predicted == [prepared.scan.label for prepared in test.scans]) > 0.7


def test_classical_baselines_train_no_network(cohorts, monkeypatch):
    for name in ("train", "train_network"):
        monkeypatch.delattr(context_module, name)
    methods = ["Logistic", "SVM", "Ridge", "ComBatRidge"]
    results = compare(
        cohorts["source"], cohorts["same"], methods=methods, folds=2, tune_on=cohorts["same-test"]
    )
    assert {result.method for result in results if result.metrics["auc"] > 0.9} == set(methods)
