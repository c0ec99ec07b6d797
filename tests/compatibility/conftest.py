import pytest

from tests.compatibility.support import extract_archive, isolate_environment


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with a fresh copy of every archive."""
    directory = tmp_path_factory.mktemp("v1")
    for name in ("study", "bundles", "preprocessing", "federation"):
        extract_archive(name, directory)
    with isolate_environment(directory):
        yield directory
