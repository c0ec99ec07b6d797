import os
import stat

import numpy as np
import pytest
import torch

from attune.imaging.dataset.cache import prune_cache
from attune.methods.ridge import fit_cache
from attune.methods.ridge.head_fit import HeadFit


def load_value(cache, key, value):
    """Return the value in the fit of `key`, which is `value` if the fit was computed."""
    fit = HeadFit(torch.full((2, 300), value), torch.zeros(2), np.zeros((5, 2), np.float32))
    return fit_cache.load_or_compute_fit(cache, key, lambda: fit).weight.mean().item()


def test_fit_is_computed_once_for_each_key_and_is_private(tmp_path):
    assert [load_value(tmp_path, key, value) for key, value in [(b"a", 1.0), (b"b", 2.0), (b"a", 3.0)]] == [
        1,
        2,
        1,
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*.fit")} == {0o600}


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"\x01"])
def test_damaged_fit_is_replaced(tmp_path, damage):
    load_value(tmp_path, b"a", 1.0)
    (path,) = tmp_path.glob("*/*.fit")
    path.write_bytes(damage(path.read_bytes()))
    assert [load_value(tmp_path, b"a", value) for value in (2.0, 3.0)] == [2, 2]


def test_unusable_cache_only_disables_storage(tmp_path):
    (cache := tmp_path / "file").touch()
    assert [load_value(cache, b"a", value) for value in (1.0, 2.0)] == [1, 2]


def test_stored_fit_count_is_bounded(tmp_path):
    for index in range(12):
        load_value(tmp_path, bytes(index), 1.0)
    assert len(list(tmp_path.glob("*/*.fit"))) == 8


def test_retention_removes_only_unused_fit(tmp_path):
    for key in (b"used", b"unused"):
        load_value(tmp_path, key, 1.0)
    for path in tmp_path.glob("*/*.fit"):
        os.utime(path, (0, 0))
    load_value(tmp_path, b"used", 2.0)
    assert prune_cache(tmp_path, 30) == 1
    assert [load_value(tmp_path, key, 3.0) for key in (b"used", b"unused")] == [1, 3]
