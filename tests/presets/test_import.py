"""Presets from other packages, and `model import`."""

import json
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from typer.testing import CliRunner

import attune
from attune.errors import ArgumentError, DataError, ModelError
from attune.models.weight_files import load_external_weights
from attune.presets import registry
from attune.presets.network_factory import restore_network
from attune.schema.manifest import Architecture
from attune_server.cli.app import app
from tests.support import factories
from tests.support.scan_files import write_files

PLUGIN_SOURCE = """
import torch
from torch import nn
import attune

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv3d(4, 4, 1), nn.InstanceNorm3d(4), nn.ReLU(inplace=True)

    def forward(self, features):
        out = self.conv(self.relu(self.norm(features)))
        out += features
        return 2 * self.relu(out).view(len(features), -1).view(features.shape)

class Network(nn.Module):
    def __init__(self, output_count):
        super().__init__()
        self.body = nn.Sequential(nn.Conv3d(1, 4, 2, 2), nn.BatchNorm3d(4), Residual())
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4 * 6 * 7 * 6, output_count))

    def forward(self, volumes):
        return self.head(self.body(volumes))

def wrap(name, split=lambda network: (list(network.body), network.head), **options):
    return attune.wrap_classifier(name, Network, split, attune.Recipe(voxel_size=16), **options)

TINY = wrap("tiny")
BINARY = wrap("binary", single_logit=True)
INCOMPLETE = wrap("incomplete", lambda network: (list(network.body)[:-1], network.head))
FLAT = wrap("flat", lambda network: ([network.body, nn.Flatten()], network.head))
"""
ENTRY_POINTS = """
[attune.presets]
tiny = tiny_plugin:TINY
binary = tiny_plugin:BINARY
incomplete = tiny_plugin:INCOMPLETE
flat = tiny_plugin:FLAT
misnamed = tiny_plugin:TINY
compact = broken_plugin:PRESET
broken = broken_plugin:PRESET
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Install the distribution `tiny-net` on `sys.path`, and return its module."""
    files = {
        "tiny_plugin.py": PLUGIN_SOURCE,
        "broken_plugin.py": "import missing_dependency",
        "tiny_net-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny-net\nVersion: 1\n",
        "tiny_net-1.dist-info/entry_points.txt": ENTRY_POINTS,
    }
    write_files(tmp_path / "packages", files)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    monkeypatch.setattr(registry, "_PRESETS", {})
    torch.manual_seed(0)
    return __import__("tiny_plugin")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    settings = attune.StudySettings(source_scans=40, site_scans=12, test_scans=2, voxel_size=16)
    return attune.simulate_study(tmp_path_factory.mktemp("import") / "study", settings)


@pytest.fixture(scope="module")
def source(study):
    return attune.open_cohort(study["source"], attune.Recipe(voxel_size=16))


@pytest.fixture
def save_network(plugin, tmp_path):
    def save(output_count):
        network = plugin.Network(output_count)
        network(torch.rand(2, 1, 13, 15, 13))  # moves BatchNorm's statistics from their initial values
        torch.save(network.state_dict(), tmp_path / "weights.pt")
        return network.eval(), tmp_path / "weights.pt"

    return save


@torch.no_grad()
def compute_outputs(network, cohort):
    return network(torch.tensor(np.array([item.load_volume() for item in cohort.scans])).float()[:, None])


def test_availability_needs_neither_torch_nor_plugin_code(plugin, tmp_path):
    script = (
        "import sys; from attune.presets.registry import *;"
        "assert is_preset_available('broken') and is_preset_available('unet') and not is_preset_available('x');"
        "assert get_preset_package('tiny') == 'tiny-net' and 'tiny' in list_preset_names();"
        "assert not {'torch', 'tiny_plugin'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "packages", check=True)


def test_broken_entry_point_affects_only_its_own_preset(plugin):
    with pytest.raises(ModelError, match=r"tiny-net cannot provide .* No module named 'missing_dependency'"):
        registry.get_preset("broken")
    with pytest.raises(ModelError, match="got one named 'tiny'"):
        registry.get_preset("misnamed")
    assert registry.get_preset("tiny") is plugin.TINY
    assert registry.get_preset_package(registry.get_preset("compact").name) is None


def test_preset_from_two_packages_is_an_error(plugin, tmp_path):
    files = {"METADATA": "Name: other\nVersion: 1\n", "entry_points.txt": "[attune.presets]\ntiny = a:b\n"}
    write_files(tmp_path / "packages" / "other-1.dist-info", files)
    with pytest.raises(ModelError, match="other and tiny-net each provide"):
        registry.get_preset("tiny")


@pytest.mark.parametrize(
    ("wrapper", "prefix"),
    [(None, ""), (None, "module."), ("state_dict", "model._orig_mod."), ("model_state_dict", "")],
)
def test_weights_load_through_wrappers(tmp_path, wrapper, prefix):
    trained, network = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    state = {prefix + name: tensor for name, tensor in trained.state_dict().items()}
    if wrapper:
        torch.save({wrapper: state, "epoch": 3, "optimizer": {0: torch.ones(1)}}, tmp_path / "weights")
    else:
        safetensors.torch.save_file(state, tmp_path / "weights")
    load_external_weights(network, tmp_path / "weights")
    torch.testing.assert_close(network.state_dict(), trained.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": torch.ones(1, 2)}, "it lacks bias"),
        ({"weight": torch.ones(1, 2), "bias": torch.ones(1), "gain": torch.ones(1)}, "has no gain"),
        ({"weight": torch.ones(3, 2), "bias": torch.ones(3)}, r"shape \(1, 2\), got \(3, 2\)"),
        ({"weight": torch.ones(1, 2), "bias": torch.tensor([torch.nan])}, "finite"),
        ({"weight": Fraction(1, 2)}, "is code, and is not loaded"),
    ],
)
def test_unfit_weights_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(ModelError, match=message):
        load_external_weights(nn.Linear(2, 1), tmp_path / "weights.pt")


def test_key_selects_among_sets_of_weights(tmp_path):
    network, states = nn.Linear(2, 1), {name: nn.Linear(2, 1).state_dict() for name in ("model", "ema")}
    torch.save(states, tmp_path / "weights.pt")
    with pytest.raises(ModelError, match="several sets of weights: ema, model"):
        load_external_weights(network, tmp_path / "weights.pt")
    load_external_weights(network, tmp_path / "weights.pt", "ema")
    torch.testing.assert_close(network.state_dict(), states["ema"])


def test_imported_model_keeps_predictions_then_adapts_and_explains(save_network, study, source, tmp_path):
    (network, weights), path = save_network(2), tmp_path / "base.attune"
    options = [
        "--preset",
        "tiny",
        "--source",
        study["source"],
        "--class",
        "ad",
        "--class",
        "CN",
        "--out",
        path,
    ]
    for arguments in (["import", weights, *options], ["show", path]):
        result = CliRunner().invoke(app, ["model", *map(str, arguments), "--json"], catch_exceptions=False)
        model = attune.Bundle.load(path)
        assert json.loads(result.stdout)["model"] == model.id
    manifest, expected = model.manifest, compute_outputs(network, source)
    assert (manifest.classes, manifest.control_class) == (("AD", "CN"), "CN")
    assert (manifest.architecture.package, manifest.lineage[0].imported) == ("tiny-net", True)
    assert manifest.trained_on_validation
    assert not model.get_weights("reference")
    torch.testing.assert_close(compute_outputs(restore_network(manifest, model.tensors), source), expected)
    np.testing.assert_array_equal(attune.predict(model, source).probabilities.argmax(1), expected.argmax(1))

    site = attune.open_cohort(study["north"], manifest.recipe)
    adapted = attune.adapt(model, site, source, force=True)
    np.testing.assert_equal(adapted.get_weights("encoder"), model.get_weights("encoder"))
    assert adapted.manifest.calibration != manifest.calibration
    attune.explain_scans(model, source.subset([0]), tmp_path / "explained")
    assert list((tmp_path / "explained").rglob("*_shap.nii.gz"))


def test_auxiliary_head_fits_ages(save_network, source):
    model = attune.import_model(save_network(2)[1], source, "tiny", ["CN", "AD"])
    predicted_ages = [row.predicted_age for row in attune.predict(model, source).rows[: len(source)]]
    ages = [item.scan.age for item in source.scans]
    assert np.corrcoef(predicted_ages, ages)[0, 1] > 0.5
    assert abs(np.mean(predicted_ages) - np.mean(ages)) < 3


def test_single_logit_is_log_odds_of_second_class(save_network, source):
    network, weights = save_network(1)
    model = attune.import_model(weights, source, "binary", ["CN", "AD"])
    logits = compute_outputs(restore_network(model.manifest, model.tensors), source)
    torch.testing.assert_close(logits.diff(), compute_outputs(network, source))


def test_regression_output_keeps_its_unit(save_network, study):
    network, weights = save_network(1)
    cohort = attune.open_cohort(
        study["source"], attune.Recipe(voxel_size=16), attune.DataOptions(label_column="age")
    )
    model = attune.import_model(weights, cohort, "tiny", objective="regression")
    estimates = attune.predict(model, cohort).estimates[:, 0]
    np.testing.assert_allclose(estimates, compute_outputs(network, cohort)[:, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("preset", "classes", "error", "message"),
    [
        ("incomplete", ["CN", "AD"], ModelError, "their outputs differ"),
        ("flat", ["CN", "AD"], ModelError, "must return a feature map"),
        ("compact", ["CN", "AD"], ArgumentError, "wrap_classifier"),
        ("tiny", ["CN", "cn"], ArgumentError, "at least 2 classes once"),
        ("tiny", ["CN", "MCI"], DataError, "got CN, AD"),
        ("tiny", ["CN", "MCI", "AD"], ModelError, "number of classes"),
    ],
)
def test_import_rejects_mismatch(save_network, source, preset, classes, error, message):
    with pytest.raises(error, match=message):
        attune.import_model(save_network(2)[1], source, preset, classes)


def test_missing_package_is_named():
    model = factories.make_bundle().with_manifest(
        architecture=Architecture(preset="tiny", package="tiny-net")
    )
    with pytest.raises(ModelError, match="Install the package tiny-net") as caught:
        restore_network(model.manifest, model.tensors)
    assert caught.value.code == "preset_not_installed"
