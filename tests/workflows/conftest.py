import pytest

from tests.support.simulated_study import open_source_like_cohort


@pytest.fixture(scope="session")
def unseen_cohort(tmp_path_factory):
    """Labeled participants from the source's population and scanner that no model has seen."""
    return open_source_like_cohort(tmp_path_factory.mktemp("unseen"), "unseen", 80, seed=2)
