import tarfile
from pathlib import Path

import pytest

from attune.schema.results import Acceptance
from attune_server.context import CoordinatorContext
from attune_server.state_directory import CoordinatorDirectory
from tests.server.site_messages import SiteSigner
from tests.support.in_process_federation import federation, study  # noqa: F401
from tests.support.in_process_site import set_acceptance


@pytest.fixture
def accept_all_models(monkeypatch):
    """Make a test independent of how well the tiny model trains."""
    set_acceptance(monkeypatch, Acceptance(accepted=True, checks=()))


@pytest.fixture
def version_1_directory(tmp_path):
    """A coordinator of release 0.1.0, with two finished rounds and an open one."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/v1/federation.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith("mid-round/coordinator")]
        archive.extractall(tmp_path, members, filter="tar")
    return CoordinatorDirectory(tmp_path / "mid-round/coordinator")


@pytest.fixture
def context(version_1_directory):
    return CoordinatorContext(version_1_directory)


@pytest.fixture
def north(context):
    return SiteSigner(context, "north")
