import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from attune.cohort import splits

# Each scan's participant. A participant's class is their number's parity.
participant_numbers = st.lists(st.integers(0, 40), max_size=80).map(lambda extra: [0, 1, 2, 3, *extra])
seeds = st.integers(0, 2**32 - 1)


def make_groups(numbers):
    return [f"sub-{number}" for number in numbers], [number % 2 for number in numbers]


@given(participant_numbers, seeds, st.floats(0.01, 0.99))
def test_validation_mask_separates_participants_and_keeps_all_classes(numbers, seed, fraction):
    groups, labels = make_groups(numbers)
    mask = splits.get_validation_mask(
        groups, labels, splits.compute_cutoffs(groups, labels, fraction=fraction, seed=seed), seed=seed
    )
    assert not set(np.array(groups)[mask]) & set(np.array(groups)[~mask])
    assert set(np.array(labels)[mask]) == set(np.array(labels)[~mask]) == {0, 1}


@given(participant_numbers, participant_numbers, seeds)
def test_validation_mask_is_stable_when_participants_are_added(numbers, new_numbers, seed):
    cutoffs = splits.compute_cutoffs(*make_groups(numbers), fraction=0.2, seed=seed)
    extended_mask = splits.get_validation_mask(*make_groups(new_numbers + numbers), cutoffs, seed=seed)
    assert np.array_equal(
        extended_mask[len(new_numbers) :],
        splits.get_validation_mask(*make_groups(numbers), cutoffs, seed=seed),
    )


@given(participant_numbers, seeds, st.integers(2, 5))
def test_folds_keep_participants_together_and_balance_classes(numbers, seed, fold_count):
    fold = splits.assign_folds(*make_groups(numbers), fold_count, seed=seed)
    assignments = set(zip(numbers, fold, strict=True))
    assert len(assignments) == len(set(numbers))
    for label in (0, 1):
        assert (
            np.ptp(np.bincount([f for number, f in assignments if number % 2 == label], minlength=fold_count))
            <= 1
        )
