import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from attune.attribution import deep_shap
from attune.attribution.cell_grid import CellGrid
from attune.attribution.deep_shap import DeepShap
from attune.models.encoder import Encoder
from attune.models.network import Network
from attune.presets.network_factory import build_network
from attune.presets.registry import get_preset_recipe
from attune.schema.manifest import Architecture

pytestmark = pytest.mark.filterwarnings("error:unrecognized nn.Module")


def make_random_case(preset, voxel_size, *, attention=False):
    """Return a network with nonzero weights and fitted BatchNorm statistics, a mean brain and two scans."""
    torch.manual_seed(0)
    recipe = get_preset_recipe(preset, voxel_size)
    network = build_network(Architecture(preset=preset, attention=attention), recipe, 3, (), seed=0)
    volumes = torch.rand(3, 1, *recipe.shape) * torch.tensor([1, 0.7, 1.5]).view(3, 1, 1, 1, 1)
    with torch.no_grad():
        if preset == "morphometry":
            network.encoder.fit_input_statistics([volumes])
        for parameter in network.parameters():
            if not parameter.any():
                parameter.normal_(0, 0.05)
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm3d):
                layer.momentum = 1.0
        network.train()(volumes)
    return network.eval(), volumes[0, 0], volumes[1:]


def center_classes(values):
    return values - values.mean(1, keepdim=True)


@torch.no_grad()
def compute_class_maps(network, volumes):
    return network.diagnosis[0](network.encoder(volumes))


def test_shap_values_of_pooled_head_equal_class_map_difference(monkeypatch):
    monkeypatch.setattr(deep_shap, "MAX_CELL_MM", 1000)  # explains the last layer, as at 1 mm
    network, mean_brain, scans = make_random_case("unet", 12)
    explainer = DeepShap(network, mean_brain)
    difference = compute_class_maps(network, scans) - compute_class_maps(network, mean_brain[None, None])
    expected = center_classes(difference) / difference[0, 0].numel()
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(
        explainer.compute_values(explainer.compute_activations(scans)), expected, atol=1e-6, rtol=1e-4
    )


def test_shap_values_of_linear_model_equal_weight_times_input():
    network, mean_brain, scans = make_random_case("compact", 8)
    nn.init.zeros_(network.encoder.blocks[0].learned[0][0].weight)
    explainer = DeepShap(network, mean_brain)
    maps = explainer.compute_activations(scans)
    weights = torch.autograd.functional.jacobian(
        lambda inputs: network.diagnosis(explainer.remaining_blocks(inputs))[0], maps[:1]
    )
    expected = center_classes((weights[:, 0] * maps[:, None]).sum(2))
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(explainer.compute_values(maps), expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize(
    ("preset", "voxel_size"), [("morphometry", 8), ("compact", 4), ("paper", 5), ("unet", 12)]
)
def test_shap_values_sum_to_logit_difference(preset, voxel_size, attention):
    network, mean_brain, scans = make_random_case(preset, voxel_size, attention=attention)
    explainer = DeepShap(network, mean_brain)
    with torch.no_grad():
        difference = center_classes(network(scans)) - center_classes(
            network.diagnosis(explainer.remaining_blocks(explainer.background))
        )
    voxel_maps = explainer.cell_grid.distribute_maps(
        explainer.compute_values(explainer.compute_activations(scans))
    )
    assert voxel_maps.shape == (2, 3, *network.recipe.shape)
    assert difference.abs().max() > 1e-2
    torch.testing.assert_close(
        voxel_maps.sum((2, 3, 4)), difference, atol=1e-3 * difference.abs().max(), rtol=0
    )


class ResidualBlock(nn.Module):
    """Works in place from its first layer, calls one ReLU three times, and has a functional nonlinearity."""

    def __init__(self):
        super().__init__()
        self.relu, self.norm = nn.ReLU(inplace=True), nn.InstanceNorm3d(4)
        self.first, self.second = nn.Conv3d(4, 4, 3, padding=1), nn.Conv3d(4, 4, 1)

    def forward(self, features):
        features = self.relu(features)
        output = self.second(self.relu(self.norm(self.first(features)))).tanh().clone()
        output += features
        return nn.functional.max_pool3d(self.relu(output), 2)


@pytest.mark.parametrize("output_count", [1, 3])
def test_values_of_imported_network_equal_path_integral(output_count):
    torch.manual_seed(0)
    recipe = get_preset_recipe("compact", 12)
    encoder = Encoder(recipe, [nn.Conv3d(1, 4, 1), ResidualBlock()], stride=2)
    encoder.forward = lambda volumes: torch.zeros(0, 4, 8, 10, 8)

    def build_head(shape, count):
        return nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(shape.numel(), count))

    network = Network(
        "imported",
        recipe,
        output_count,
        (),
        encoder=encoder,
        build_diagnosis_head=build_head,
        build_auxiliary_head=build_head,
    )
    mean_brain, scan = torch.rand(2, *recipe.shape)
    explainer = DeepShap(network, mean_brain)
    activations = explainer.compute_activations(scan[None, None])
    values = explainer.compute_values(activations)[0]

    def compute_outputs(inputs):
        return deep_shap.center_logits(network.diagnosis(explainer.remaining_blocks(inputs.clone())))

    background = encoder.blocks[0](mean_brain[None, None]).detach()
    points = background.lerp(
        activations, (torch.arange(200) + 0.5).view(-1, 1, 1, 1, 1) / 200
    ).requires_grad_()
    (gradients,) = torch.autograd.grad(compute_outputs(points)[:, 0].mean(), points)
    expected = (gradients * (activations - background)).sum((0, 1))
    assert (values[0] - expected).norm() < 0.15 * expected.norm()
    torch.testing.assert_close(
        explainer.cell_grid.distribute_maps(values).sum((1, 2, 3)),
        (compute_outputs(activations) - compute_outputs(background))[0].detach(),
        atol=1e-4,
        rtol=0,
    )
    assert torch.equal(
        explainer.compute_predicted_values(activations)[0], values[compute_outputs(activations).argmax()]
    )


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 4), st.integers(0, 4))
def test_cell_grid_preserves_sum_and_position(stride, cell_count, start, margin):
    size = start + stride * cell_count + margin
    window = (slice(start, start + stride * cell_count),) * 3
    cell_grid = CellGrid((size,) * 3, window, stride)
    maps = torch.zeros(cell_count, cell_count, cell_count)
    maps[0, cell_count // 2, -1] = 3
    distributed = cell_grid.distribute_maps(maps)
    assert distributed[window].sum() == pytest.approx(3, rel=1e-5)
    assert distributed.sum() == pytest.approx(3, rel=1e-5)
    cell_values = distributed[window][:stride, cell_count // 2 * stride :, -stride:][:, :stride]
    assert cell_values.max() == pytest.approx(distributed.max())
    torch.testing.assert_close(
        cell_grid.interpolate_maps(torch.ones_like(maps))[window], torch.ones_like(distributed[window])
    )
    assert cell_grid.aggregate_maps(maps, 2 * stride, (max(1, cell_count // 2),) * 3).sum() == 3
