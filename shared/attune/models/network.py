"""An encoder θ with its diagnosis head φ and auxiliary head ψ."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attune.bundle.serialization import Weights
from attune.errors import ModelError
from attune.models.encoder import Encoder
from attune.models.heads import HeadFactory
from attune.schema.manifest import Task
from attune.schema.recipe import Recipe


class Network(nn.Module):
    """A diagnosis classifier with auxiliary outputs. `attune.presets.network_factory` builds and restores one.

    Args:
        preset_name: The preset that defines the network and its training.
        recipe: The preprocessing recipe of the input volumes.
        class_count: The number of diagnosis classes, or 1 for regression.
        tasks: The auxiliary tasks, in the order of the auxiliary head's outputs.
        encoder: The encoder, on the CPU.
        build_diagnosis_head: Builds φ.
        build_auxiliary_head: Builds ψ.
        initialize_heads: False leaves the heads on the meta device for `load_weights`. Random
            initialization of a large head takes most of a second.
    """

    def __init__(
        self,
        preset_name: str,
        recipe: Recipe,
        class_count: int,
        tasks: Sequence[Task],
        *,
        encoder: Encoder,
        build_diagnosis_head: HeadFactory,
        build_auxiliary_head: HeadFactory,
        initialize_heads: bool = True,
    ) -> None:
        super().__init__()
        self.preset_name = preset_name
        self.recipe = recipe
        self.class_count = class_count
        self.tasks = tuple(tasks)
        self.encoder = encoder
        self.cell_mm = encoder.stride * recipe.voxel_size
        with torch.no_grad():  # an empty batch gives the shape without computation
            self.feature_shape: torch.Size = encoder.eval()(torch.zeros(0, 1, *recipe.shape)).shape[1:]
        auxiliary_width = max(1, sum(task.width for task in tasks))
        with torch.device("cpu" if initialize_heads else "meta"):
            self.diagnosis = build_diagnosis_head(self.feature_shape, class_count)
            self.auxiliary = build_auxiliary_head(self.feature_shape, auxiliary_width)

    def forward(self, volumes: Tensor) -> Tensor:
        """Return the diagnosis logits (N, classes)."""
        logits: Tensor = self.diagnosis(self.encoder(volumes))
        return logits

    def split_auxiliary_outputs(self, outputs: Tensor) -> dict[str, Tensor]:
        """Split the auxiliary head's outputs by task: logits (N, levels), or values (N,) in the column's unit."""
        predictions, start = {}, 0
        for task in self.tasks:
            columns = outputs[:, start : start + task.width].float()
            predictions[task.name] = columns if task.levels else task.mean + task.scale * columns[:, 0]
            start += task.width
        return predictions


def export_weights(module: nn.Module) -> Weights:
    """Return a copy of the module's parameters and buffers as NumPy arrays."""
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    """Replace the module's parameters and buffers with CPU copies of `weights`, in the module's dtypes.

    Raises:
        ModelError: The names or shapes of `weights` differ from the module's.
    """
    dtypes = {name: tensor.dtype for name, tensor in module.state_dict().items()}
    state = {name: torch.tensor(array, dtype=dtypes.get(name)) for name, array in weights.items()}
    try:
        module.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ModelError("The model's weights do not fit the network that its manifest names.") from error
