import numpy as np
import pytest

from attune.imaging.template import load_template
from attune.imaging.volume import Volume
from attune.schema.recipe import Recipe
from benchmarks import preprocess_heads as heads


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ATTUNE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def make_brain():
    """Return a factory of 4 mm brains in MNI space: the template with seeded noise."""
    grid = Recipe()

    def make(seed=0):
        noisy = load_template(grid) * np.random.default_rng(seed).normal(1000, 40, grid.shape)
        return Volume(noisy.round().astype(np.float32), grid.affine)

    return make


@pytest.fixture(scope="session")
def head(real_data):
    return heads.read_head(*heads.list_real_heads(real_data)[5])


@pytest.fixture
def aligned_directory(tmp_path, make_brain):
    """Return a directory with three brains in MNI space and a table."""
    directory = tmp_path / "aligned"
    directory.mkdir()
    for number in (1, 2, 3):
        heads.save_volume(make_brain(number), directory / f"00{number}_T1.nii.gz")
    (directory / "table.csv").write_text(
        "ID,Age,Sex,Group,site\n001,61,f,AD,a\n002,72.5,M,NA,=1+1\n003,,F,,b\n"
    )
    return directory
