"""A preset made from a user's own classifier, whose existing weights `attune model import` can read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from attune.errors import ModelError
from attune.imaging.template import load_template
from attune.models.encoder import Encoder
from attune.models.heads import LinearHead
from attune.presets.preset import Preset
from attune.schema.preset_name import PresetName
from attune.schema.recipe import Recipe
from attune.training.schedule import Schedule

_DEFAULT_SCHEDULE = Schedule(epochs=40, batch_size=16, learning_rate=1e-3, weight_decay=1e-4)


class _ClassifierEncoder(Encoder):
    """The user's blocks. Explanations are relative to the MNI template, so a bundle needs no mean brain."""

    needs_mean_brain = False

    def __init__(self, recipe: Recipe, blocks: Sequence[nn.Module], feature_shape: torch.Size) -> None:
        super().__init__(recipe, blocks, stride=2 ** round(math.log2(recipe.shape[0] / feature_shape[1])))
        self._recipe, self._feature_shape = recipe, feature_shape

    def compute_background(self, mean_brain: Tensor) -> Tensor:
        template = torch.tensor(load_template(self._recipe), device=self.scanner.unit.device)
        scale = template[template > 0].mean() if self._recipe.normalisation == "mean" else template.max()
        return (template / scale)[None, None]

    def forward(self, volumes: Tensor) -> Tensor:
        # `Network` asks for the shape with an empty batch, which layers such as InstanceNorm refuse.
        return super().forward(volumes) if len(volumes) else volumes.new_zeros(0, *self._feature_shape)


@dataclass(frozen=True)
class ClassifierAdapter:
    """Converts a user's classifier to blocks and a head. `wrap_classifier` documents the attributes."""

    build_classifier: Callable[[int], nn.Module]
    split_classifier: Callable[[nn.Module], tuple[Sequence[nn.Module], nn.Module]]
    single_logit: bool

    def _has_one_output(self, output_count: int) -> bool:
        return output_count == 1 or (self.single_logit and output_count == 2)

    def build(self, output_count: int) -> nn.Module:
        # Heads are restored on the meta device, where a buffer outside the state dict would stay.
        with torch.device("cpu"):
            classifier = self.build_classifier(1 if self._has_one_output(output_count) else output_count)
        # `Runtime` makes convolutions channels-last, and `Tensor.view` in the user's code would fail on that.
        for module in classifier.modules():
            if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
                module.register_forward_hook(lambda _module, _inputs, output: output.contiguous())
        return classifier

    def build_output_layer(self, output_count: int, mean: float = 0.0, scale: float = 1.0) -> nn.Module:
        """Return the map from the classifier's outputs to a network's.

        One logit z becomes the two logits (0, z), and a regression output y becomes (y − mean) / scale.
        """
        if not self._has_one_output(output_count):
            return nn.Flatten()
        layer = nn.Linear(1, output_count)
        with torch.no_grad():
            layer.weight.zero_()[-1] = 1 / scale
            layer.bias.fill_(-mean / scale)
        return layer

    def build_blocks(self) -> Sequence[nn.Module]:
        return self.split_classifier(self.build(2))[0]

    def build_head(self, feature_shape: torch.Size, output_count: int) -> nn.Module:
        head = self.split_classifier(self.build(output_count))[1]
        return nn.Sequential(head, self.build_output_layer(output_count))


@dataclass(frozen=True, kw_only=True)
class ClassifierPreset(Preset):
    adapter: ClassifierAdapter


def _measure_feature_shape(name: str, adapter: ClassifierAdapter, recipe: Recipe) -> torch.Size:
    volumes = torch.zeros(1, 1, *recipe.shape)
    try:
        # The result is cached, so building the blocks must not advance the caller's random state.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            shape: torch.Size = nn.Sequential(*adapter.build_blocks()).eval()(volumes).shape
    except Exception as error:  # the user's code can raise anything
        raise ModelError(
            f"The blocks of preset {name!r} fail on an input of shape {tuple(volumes.shape)}: {error!r:.300}"
        ) from error
    if len(shape) != volumes.dim():
        raise ModelError(
            f"The blocks of preset {name!r} must return a feature map (N, C, x, y, z), got {tuple(shape)}. "
            "Move the flattening layers to the head."
        )
    return shape[1:]


def wrap_classifier(
    name: str,
    build_classifier: Callable[[int], nn.Module],
    split_classifier: Callable[[nn.Module], tuple[Sequence[nn.Module], nn.Module]],
    recipe: Recipe,
    *,
    single_logit: bool = False,
    schedule: Schedule = _DEFAULT_SCHEDULE,
) -> Preset:
    """Make a preset from a module that maps volumes (N, 1, X, Y, Z) to logits, or to one value for regression.

    Args:
        name: The preset's name, which must be that of its entry point in the group `attune.presets`.
        build_classifier: Builds the module for a number of outputs. Its state dict has the names of your weights.
        split_classifier: Returns the module's blocks, which in order give a feature map (N, C, x, y, z), and the
            head that reads this map.
        recipe: The grid and intensity scale of the volumes that the module expects.
        single_logit: Whether a module for two classes has one output, the logit of the second class.
        schedule: The schedule of `attune train`, which trains the module from random weights.

    Returns:
        The preset, for an entry point or for `attune.presets.registry.register_preset`.

    Raises:
        ValidationError: `name` is not a lower-case word of letters, digits, `-` and `_`.

    Example:
        >>> PRESET = wrap_classifier(
        ...     "my-densenet",
        ...     lambda output_count: DenseNet121(3, 1, output_count),
        ...     lambda network: (list(network.features), network.class_layers),
        ...     Recipe(voxel_size=2),
        ... )
    """
    adapter = ClassifierAdapter(build_classifier, split_classifier, single_logit)
    get_feature_shape = cache(lambda grid: _measure_feature_shape(name, adapter, grid))

    def build_encoder(grid: Recipe) -> Encoder:
        feature_shape = get_feature_shape(grid)
        return _ClassifierEncoder(grid, adapter.build_blocks(), feature_shape)

    return ClassifierPreset(
        name=TypeAdapter(PresetName).validate_python(name),
        build_encoder=build_encoder,
        build_head=adapter.build_head,
        build_auxiliary_head=LinearHead,
        recipe=recipe,
        schedule=schedule,
        default_method="statistics",
        adapter=adapter,
    )
