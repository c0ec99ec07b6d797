import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attune.methods.scanner_detection import detect_scanners


def make_features(seed, counts):
    """Return the descriptors, masks and logits of scanners that are far apart, and each scan's scanner."""
    rng, scanners = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    descriptors = rng.normal(size=(len(scanners), 17)) + rng.normal(size=(len(scanners), 1))
    descriptors += 5 * rng.normal(size=(len(counts), 17))[scanners]
    return (descriptors, rng.random((len(scanners), 64)), rng.normal(size=(len(scanners), 2))), scanners


@given(st.integers(0, 1000), st.integers(1, 150))
def test_one_scanner_is_not_split(seed, count):
    features, _ = make_features(seed, [count])
    assert not detect_scanners(*features, np.arange(count)).any()


@given(st.integers(0, 1000), st.lists(st.integers(25, 60), min_size=2, max_size=2))
def test_distant_scanners_are_separated(seed, counts):
    features, scanners = make_features(seed, counts)
    clusters = detect_scanners(*features, np.arange(len(scanners)))
    assert len(set(zip(clusters, scanners, strict=True))) == len(set(clusters)) == len(counts)


def test_repeated_scans_of_one_outlying_participant_are_no_scanner():
    features, scanners = make_features(0, [40, 12])
    assert not detect_scanners(*features, np.where(scanners, 99, np.arange(52))).any()


def test_identical_scans_are_one_scanner():
    assert not detect_scanners(np.ones((30, 17)), np.ones((30, 64)), np.ones((30, 2)), np.arange(30)).any()


@pytest.mark.parametrize("class_distance", [[-1.5, 1.5], [3], [0, 3, 0]])
def test_split_that_follows_diagnosis_is_not_made(class_distance, caplog):
    (descriptors, masks, _), labels = make_features(0, [50, 22])
    outputs = np.outer(labels, class_distance) + 0.7 * np.random.default_rng(0).normal(
        size=(72, len(class_distance))
    )
    assert not detect_scanners(descriptors, masks, outputs, np.arange(72)).any()
    assert "name them in a `scanner` column" in caplog.text
