"""A small simulated study with a lesion in the left temporal lobe, and a model trained with priors."""

import json
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from attune.bundle.serialization import Bundle
from attune.cli.local_commands import register_commands
from attune.cli.model_options import create_command_group
from attune.imaging.dataset.builder import open_cohort
from attune.imaging.template import load_brain_mask
from attune.schema.recipe import Recipe
from attune.schema.settings import TrainSettings
from attune.simulate.anatomy import load_template_brain
from attune.simulate.cohort_generator import Hospital, generate_cohort
from attune.simulate.diseases import Disease, Lesion
from attune.simulate.scanners import Scanner
from attune.simulate.study import write_cohort
from attune.workflows.train import train
from tests.support.factories import CPU
from tests.workflows.cohort_edits import edit_scans

GRID = Recipe(voxel_size=8)
LESION = Lesion((-36, -20, -10), (22, 30, 22), shrink=0.5, darken=0.1)


@dataclass(frozen=True)
class Study:
    directory: Path
    # By participant id, for the `test` cohort.
    severity: dict[str, float]
    # The atlas regions that overlap the lesion.
    affected_regions: set[int]


def _write_atlas(path):
    """Write an atlas of 24 mm blocks. Return the blocks that are over 10% inside the lesion."""
    fine_grid = Recipe(voxel_size=4)
    blocks = np.indices(fine_grid.shape) // 6
    inside = load_brain_mask(fine_grid)
    numbers = np.ravel_multi_index(tuple(blocks), (9, 10, 9)) * inside
    numbers[np.bincount(numbers.ravel())[numbers] < 100] = 0
    nib.Nifti1Image(numbers.astype(np.int16), fine_grid.affine).to_filename(path)
    present = np.unique(numbers)[1:]
    path.with_name("blocks.tsv").write_text("index\tname\n" + "".join(f"{n}\tBlock {n}\n" for n in present))
    coordinates = np.moveaxis(np.indices(fine_grid.shape), 0, -1) * 4 + fine_grid.affine[:3, 3]
    in_lesion = np.linalg.norm((coordinates - LESION.center) / LESION.radii, axis=-1) < 1
    return {int(n) for n in present if in_lesion[numbers == n].mean() > 0.1}


@pytest.fixture(scope="package")
def run_cli():
    """Run a command in this process and return its JSON. Exceptions propagate."""
    app = create_command_group("Explanations.")
    register_commands(app)

    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="package")
def study(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("explain"), np.random.default_rng(0)
    disease = Disease((LESION,), {"CN": (0, 0), "AD": (0.8, 1.8)})
    for hospital in (
        Hospital("source", 70),
        Hospital("site", 24, Scanner(shading=0.1, distortion=2, seed=1)),
        Hospital("test", 20),
    ):
        scans = list(generate_cohort(hospital, disease, [load_template_brain()], GRID, rng))
        write_cohort(directory / hospital.name, scans, GRID)
    severity = {simulated.scan.participant_id: simulated.severity for simulated in scans}
    return Study(directory, severity, _write_atlas(directory / "blocks.nii.gz"))


@pytest.fixture(scope="package")
def source(study):
    return open_cohort(study.directory / "source", GRID)


@pytest.fixture(scope="package")
def model_file(run_cli, study):
    out, atlas = study.directory / "priors.attune", study.directory / "blocks.nii.gz"
    options = ["--preset", "compact", "--priors", "--voxel-size", 8, "--epochs", 12, "--atlas", atlas]
    run_cli("train", study.directory / "source", "--out", out, *options)
    return out


@pytest.fixture(scope="package")
def model(model_file):
    return Bundle.load(model_file)


@pytest.fixture(scope="package")
def explained(run_cli, study, model_file):
    return Path(
        run_cli("explain", model_file, study.directory / "test", "--out", study.directory / "why")["out"]
    )


@pytest.fixture(scope="package")
def ridge_model(source):
    return train(source, runtime=CPU)


@pytest.fixture(scope="package")
def regression_model(source):
    """A model of the default preset that estimates age."""
    cohort = edit_scans(source.subset(range(30)), label=lambda _, scan: str(scan.age))
    return train(cohort, TrainSettings(objective="regression"), CPU)
