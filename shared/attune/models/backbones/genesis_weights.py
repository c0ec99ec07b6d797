"""Initialize the `unet` encoder from a Models Genesis file (Zhou et al.), which the user supplies."""

from itertools import product
from pathlib import Path

from torch import Tensor, nn

from attune.errors import ModelError
from attune.models.encoder import Encoder
from attune.models.weight_files import read_tensors

_LAYER_NAMES = [f"down_tr{width}.ops.{index}" for width, index in product((64, 128, 256, 512), (0, 1))]
_FIX = "Pass the 3D U-Net's weights, Genesis_Chest_CT.pt."


def load_genesis_weights(encoder: Encoder, path: Path) -> None:
    """Copy the contracting path's weights from the file at `path` into a `UNetEncoder`.

    Raises:
        ModelError: The file is missing or unreadable, or lacks a finite tensor of the expected shape.
    """
    tensors = read_tensors(path).items()
    state = {name.removeprefix("state_dict.").removeprefix("module."): value for name, value in tensors}

    def get_tensor(name: str, like: Tensor) -> Tensor:
        if name not in state or state[name].shape != like.shape or not state[name].isfinite().all():
            raise ModelError(f"{path} has no finite tensor {name} of shape {tuple(like.shape)}. {_FIX}")
        return state[name].to(like)

    blocks = [block for block in encoder.blocks if isinstance(block, nn.Sequential)]
    for layer_name, (convolution, batch_norm, *_) in zip(_LAYER_NAMES, blocks, strict=True):
        weight = convolution.state_dict()["weight"]
        weight.copy_(get_tensor(f"{layer_name}.conv1.weight", weight))
        norm_state = batch_norm.state_dict()
        for name in ("weight", "bias", "running_mean", "running_var"):
            norm_state[name].copy_(get_tensor(f"{layer_name}.bn1.{name}", norm_state[name]))
        # The encoder's convolutions have no bias. Subtracting it from BatchNorm's mean is equivalent.
        norm_state["running_mean"] -= get_tensor(f"{layer_name}.conv1.bias", norm_state["bias"])
