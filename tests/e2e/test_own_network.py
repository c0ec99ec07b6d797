"""The MONAI example, installed in a new environment beside a built wheel."""

import json
import shutil
import subprocess
import sys

import pytest

from attune.imaging.dataset.derivative import write_derivative
from attune.progress import ignore_progress
from benchmarks.real_scanners import tasks
from tests.e2e.test_documentation import read_code_blocks
from tests.e2e.test_install import build_wheel, create_environment
from tests.support.process_cluster import REPOSITORY_ROOT, ProcessCluster, make_environment, run_command

pytestmark = pytest.mark.slow

# Prints the difference between the logits of the imported model and of the module that MONAI builds.
COMPARE_SCRIPT = """
import numpy as np, torch, attune
from attune.presets.network_factory import restore_network
from attune_monai import PRESET, build_densenet
original, model = build_densenet(2).eval(), attune.Bundle.load("real.attune")
original.load_state_dict(torch.load("real.pt")["state_dict"])
cohort = attune.open_cohort("site", PRESET.recipe)
volumes = torch.tensor(np.array([item.load_volume() for item in cohort.scans])).float()[:, None]
with torch.no_grad():
    expected = original(volumes)
    assert (attune.predict(model, cohort).probabilities.argmax(1) == expected.argmax(1).numpy()).all()
    print(float((restore_network(model.manifest, model.tensors)(volumes) - expected).abs().max()))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with the environment `venv`, in which the commands of the how-to have run."""
    directory = tmp_path_factory.mktemp("own-network")
    create_environment(directory / "venv", build_wheel(directory))
    shutil.copytree(REPOSITORY_ROOT / "examples", directory / "examples")
    run_script(directory, read_code_blocks("docs/own-network.md", "sh"))
    return directory


def run_script(directory, script):
    variables = make_environment() | {"PIP_CONSTRAINT": str(REPOSITORY_ROOT / "constraints.txt")}
    variables["PATH"] = f"{directory / 'venv' / 'bin'}:{variables['PATH']}"
    return subprocess.check_output(["bash", "-ec", script], cwd=directory, env=variables, text=True)


def test_how_to_commands_give_an_adapted_model_and_an_explanation(directory):
    card = json.loads(run_script(directory, "attune model show north.attune --json"))
    assert card["simulated"]
    assert list((directory / "explained").rglob("*_shap.nii.gz"))


def test_imported_network_gains_at_real_scanner_in_a_round(directory, real_data, monkeypatch):
    cohorts = {
        "source": tasks.draw_source("atrophy", "london", seed=0),
        "site": tasks.draw_cohort("atrophy", "novosibirsk", None, seed=0).remove_labels(),
        "test": tasks.load_test_cohort("atrophy", "novosibirsk"),
    }
    for name, cohort in cohorts.items():
        write_derivative(directory / name, cohort, {}, {"Name": name}, ignore_progress)
    classes = f"--class {tasks.NEGATIVE} --class {tasks.POSITIVE}"
    run_script(
        directory,
        f"python -m attune_monai.train source real.pt {tasks.NEGATIVE} {tasks.POSITIVE}\n"
        f"attune model import real.pt --preset monai-densenet --source source {classes} --out real.attune",
    )
    (directory / "compare.py").write_text(COMPARE_SCRIPT)
    assert float(run_script(directory, "python compare.py")) < 1e-4

    monkeypatch.setattr(sys, "executable", str(directory / "venv" / "bin" / "python"))
    model, test = directory / "real.attune", directory / "test"
    with ProcessCluster(directory, None, gated=False) as cluster:
        cluster.start_coordinator()
        site = cluster.add_site("novosibirsk", directory / "site")
        config_path = site.home.root / "config.toml"
        allowed = 'allowed_presets = ["monai-densenet"]'
        config_path.write_text(config_path.read_text().replace("allowed_presets = []", allowed))
        site.start()
        round_ = cluster.coordinator.run_json("round", "start", model, "--source", directory / "source")
    assert [job["state"] for job in round_["sites"]] == ["delivered"]

    before = json.loads(run_command("attune_server", "evaluate", model, test, "--json").stdout)
    after = site.run_json("evaluate", test)
    print(
        f"Balanced accuracy: {before['balanced_accuracy']:.3f} before, {after['balanced_accuracy']:.3f} after"
    )
    assert after["balanced_accuracy"] > before["balanced_accuracy"] + 0.05
