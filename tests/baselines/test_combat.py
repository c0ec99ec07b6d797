from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat

from attune.baselines.combat import fit_cohort_harmonizer, fit_combat_model


@pytest.mark.parametrize("batch_size", [6, 40])
def test_combat_matches_neurocombat_with_reference_batch(batch_size, monkeypatch):
    rng, reference_size, feature_count = np.random.default_rng(0), 50, 200
    in_batch = np.arange(reference_size + batch_size) >= reference_size
    age, sex = rng.uniform(20, 60, len(in_batch)) + 15 * in_batch, np.arange(len(in_batch)) % 2
    covariates = np.column_stack([age, sex, 1 - sex])
    noise = rng.normal(size=(len(in_batch), feature_count))
    noise[in_batch] = noise[in_batch] * rng.uniform(0.5, 2, feature_count) + rng.normal(1, 0.5, feature_count)
    features = 5 + covariates @ rng.normal(0, 0.1, (3, feature_count)) + noise
    monkeypatch.setattr(np, "int", int, raising=False)  # neuroCombat 0.2.12 uses this removed alias
    table = pd.DataFrame({"batch": in_batch.astype(int), "age": age, "sex": sex})
    expected = neuroCombat(features.T, table, "batch", ["sex"], ["age"], ref_batch=0)["data"].T

    model = fit_combat_model(
        features[~in_batch], covariates[~in_batch], features[in_batch], covariates[in_batch]
    )
    actual = model.harmonize(features[in_batch], covariates[in_batch])
    assert np.abs(expected - features)[in_batch].mean() > 0.5
    np.testing.assert_allclose(actual, expected[in_batch], atol=1e-3)


def test_harmonizer_accepts_missing_covariates_and_constant_features(evaluator, cohorts):
    context, rng = evaluator.context, np.random.default_rng(0)
    scans = tuple(replace(p, scan=replace(p.scan, age=None, sex=None)) for p in cohorts["same"].scans)
    site = replace(cohorts["same"], scans=scans)
    source_features, site_features = (
        rng.normal(size=(len(context.cohort), 50)),
        rng.normal(3, size=(len(site), 50)),
    )
    source_features[:, 0] = site_features[:, 0] = 0
    harmonized = fit_cohort_harmonizer(context, source_features, site, site_features)(site, site_features)
    np.testing.assert_allclose(harmonized.mean(0), source_features.mean(0), atol=0.5)
