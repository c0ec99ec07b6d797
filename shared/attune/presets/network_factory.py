"""Construction of networks from presets. Neither function changes the caller's random state."""

from collections.abc import Sequence

from attune.bundle.serialization import Weights
from attune.models.network import Network, load_weights
from attune.presets.registry import get_model_preset, get_preset
from attune.schema.manifest import Architecture, Manifest, Task
from attune.schema.recipe import Recipe
from attune.training.rng import seed_rng

_NETWORK_TENSOR_PREFIXES = ("encoder.", "diagnosis.", "auxiliary.")


def build_network(
    architecture: Architecture,
    recipe: Recipe,
    class_count: int,
    tasks: Sequence[Task],
    *,
    seed: int,
    initialize_heads: bool = True,
) -> Network:
    """Build an untrained network on the CPU, with initial weights that depend only on `seed`.

    Raises:
        ArgumentError: `architecture.preset` is not a registered preset.
    """
    preset = get_preset(architecture.preset)
    with seed_rng(seed):
        return Network(
            preset.name,
            recipe,
            class_count,
            tasks,
            encoder=preset.build_encoder(recipe),
            build_diagnosis_head=preset.build_attention_head if architecture.attention else preset.build_head,
            build_auxiliary_head=preset.build_auxiliary_head or preset.build_head,
            initialize_heads=initialize_heads,
        )


def restore_network(manifest: Manifest, tensors: Weights) -> Network:
    """Return a bundle's network on the CPU, in evaluation mode.

    Raises:
        ModelError: The manifest's preset is not installed, or `tensors` do not fit its network.
    """
    get_model_preset(manifest)
    network = build_network(
        manifest.architecture,
        manifest.recipe,
        manifest.output_count,
        manifest.tasks,
        seed=0,
        initialize_heads=False,
    )
    load_weights(
        network, {name: array for name, array in tensors.items() if name.startswith(_NETWORK_TENSOR_PREFIXES)}
    )
    return network.eval()
