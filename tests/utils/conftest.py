import pytest


@pytest.fixture(autouse=True)
def unset_output_group(monkeypatch):
    monkeypatch.delenv("ATTUNE_OUTPUT_GROUP", raising=False)
