from types import SimpleNamespace

import numpy as np
import pytest

from attune.methods.drift import flag_outliers
from attune.workflows.source_summary import fit_source_profile


@pytest.mark.parametrize(("shift", "low", "high"), [(0, 0, 0.05), (0.9, 0.85, 1)])
def test_base_profile_flags_cohort_with_small_shift_in_every_descriptor(shift, low, high):
    ids, rng = [str(index) for index in range(120)], np.random.default_rng(0)
    source = SimpleNamespace(
        scans=[SimpleNamespace(digest=name) for name in ids], split_groups=ids, participant_count=120
    )
    profile = fit_source_profile(rng.normal(size=(120, 17)), source)
    assert low <= flag_outliers(rng.normal(shift, size=(400, 17)), profile).mean() <= high
