from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn

from attune.attribution.deep_shap import DeepShap
from attune.bundle.serialization import Bundle
from attune.errors import ArgumentError, ModelError
from attune.methods.source_training import train_on_source
from attune.models.encoder import Encoder
from attune.models.network import export_weights
from attune.presets import registry
from attune.presets.builtin import BUILTIN_PRESETS
from attune.presets.network_factory import build_network, restore_network
from attune.schema.manifest import Architecture
from attune.schema.preset_name import BUILTIN_PRESET_NAMES, DEFAULT_PRESET
from tests.support import factories


def test_builtin_preset_names_match_builtin_presets():
    assert tuple(preset.name for preset in BUILTIN_PRESETS) == BUILTIN_PRESET_NAMES
    assert DEFAULT_PRESET in BUILTIN_PRESET_NAMES


def test_get_preset_lists_choices_for_unknown_name():
    with pytest.raises(ArgumentError, match=r"one of .*compact.*unet.*, got 'resnet'"):
        registry.get_preset("resnet")


@pytest.mark.parametrize("name", ["", "../compact", "compact\n", "a" * 65])
def test_architecture_rejects_malformed_preset_name(name):
    with pytest.raises(ValidationError):
        Architecture(preset=name)


def test_register_preset_rejects_duplicate_name():
    with pytest.raises(ArgumentError, match="already registered"):
        registry.register_preset(registry.get_preset("paper"))


def test_restore_network_rejects_unknown_preset():
    content = factories.make_bundle().with_manifest(architecture=Architecture(preset="resnet")).to_bytes()
    bundle = Bundle.from_bytes(content)
    with pytest.raises(ModelError, match="needs the preset 'resnet', but the installed presets are"):
        restore_network(bundle.manifest, bundle.tensors)


def test_restore_network_rejects_tensor_of_wrong_shape():
    bundle = factories.make_bundle()
    with pytest.raises(ModelError, match="do not fit"):
        restore_network(bundle.manifest, bundle.tensors | {"diagnosis.bias": np.zeros(5, np.float32)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("preset", BUILTIN_PRESET_NAMES)
def test_restore_network_loads_every_tensor_without_changing_global_rng(preset, attention):
    state = torch.get_rng_state()
    bundle = Bundle.from_bytes(factories.make_bundle(preset, attention=attention).to_bytes())
    np.testing.assert_equal(export_weights(restore_network(bundle.manifest, bundle.tensors)), bundle.tensors)
    assert torch.equal(torch.get_rng_state(), state)


def test_build_network_weights_depend_on_seed():
    first, second, other = (
        build_network(Architecture(preset="compact"), factories.RECIPE, 2, (), seed=seed)
        for seed in (1, 1, 2)
    )
    assert not factories.list_changed_tensors(second, export_weights(first))
    assert factories.list_changed_tensors(other, export_weights(first))


def test_registered_preset_with_plain_module_trains_and_explains(monkeypatch):
    def build_encoder(recipe):
        return Encoder(recipe, [nn.Sequential(nn.Conv3d(1, 4, 4, 4), nn.ReLU())], stride=4)

    monkeypatch.setattr(registry, "_PRESETS", dict(registry._PRESETS))
    registry.register_preset(replace(registry.get_preset("unet"), name="plain", build_encoder=build_encoder))
    network, samples = factories.make_network("plain"), factories.make_random_samples()
    initial_weights = export_weights(network)
    train_on_source(network, samples, factories.SCHEDULE, factories.CPU)
    assert "encoder.blocks.0.0.weight" in factories.list_changed_tensors(network, initial_weights)

    volumes = torch.from_numpy(samples.inputs[:2, None]).float()
    explainer = DeepShap(network, volumes[0, 0])
    activations = explainer.compute_activations(volumes[1:])
    expected = explainer.compute_logits(activations) - explainer.expected_logits
    torch.testing.assert_close(explainer.compute_values(activations).sum((2, 3, 4)), expected)
