import pytest

from attune.schema.results import Acceptance
from tests.support.in_process_federation import federation, study  # noqa: F401
from tests.support.in_process_site import set_acceptance


@pytest.fixture
def accept_all_models(monkeypatch):
    """Make a test independent of how well the tiny model happens to train."""
    set_acceptance(monkeypatch, Acceptance(accepted=True, checks=()))
