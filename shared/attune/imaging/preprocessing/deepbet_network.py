"""deepbet's whole-head network (Fisch et al., MIT license): a 3D LinkNet, evaluated from its weights.

The weights are published as a TorchScript archive, and torch 2.16 removed `torch.jit.load`. The archive is a
zip file with a pickle of the module tree and one file per tensor, so it is read here without TorchScript.
"""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from importlib.metadata import distribution
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_WEIGHTS_FILE = "data/models/bbox_model.pt"
_NORM_EPSILON = 1e-5


class _ArchivedModule:
    """Receives the attributes of a pickled TorchScript module."""


class _ArchiveUnpickler(pickle.Unpickler):
    """Loads modules and float32 tensors, and no other object."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._root = next(zipfile.Path(archive).iterdir())
        super().__init__((self._root / "data.pkl").open("rb"))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ArchivedModule
        return {
            ("collections", "OrderedDict"): dict,
            ("torch", "FloatStorage"): "<f4",
            ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
        }[module, name]

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, _ = pid
        return torch.from_numpy(np.frombuffer((self._root / "data" / key).read_bytes(), dtype).astype("f4"))


def _rebuild_tensor(storage: Tensor, offset: int, size: list[int], stride: list[int], *_: object) -> Tensor:
    return storage.as_strided(size, stride, offset)


def _iterate_tensors(module: _ArchivedModule, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, _ArchivedModule):
            yield from _iterate_tensors(value, f"{prefix}{name}.")


def read_weights() -> dict[str, Tensor]:
    """Return the state dict of the network in the installed deepbet package."""
    with zipfile.ZipFile(str(distribution("deepbet").locate_file(_WEIGHTS_FILE))) as archive:
        return dict(_iterate_tensors(_ArchiveUnpickler(archive).load()))


def _convolve_volumes(x: Tensor, weight: Tensor, stride: int = 1) -> Tensor:
    padding = weight.shape[-1] // 2
    if x.is_cpu and torch.backends.mkldnn.is_available():
        # conv3d does not select oneDNN for one small volume, and takes twice as long.
        return torch.mkldnn_convolution(x, weight, None, [padding] * 3, [stride] * 3, [1] * 3, 1)
    return F.conv3d(x, weight, None, stride, padding)


def _convolve_transposed(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Equivalent to `conv_transpose3d` with a kernel of 3 and a stride of 1 or 2, which is slow on a CPU."""
    weight = weight.transpose(0, 1).flip(2, 3, 4)
    if stride == 1:
        return _convolve_volumes(x, weight)
    # Each of the 2 × 2 × 2 outputs of a voxel is a convolution with every second weight.
    phases = F.pad(weight, (0, 1) * 3).view(*weight.shape[:2], *[2] * 6).permute(3, 5, 7, 0, 1, 2, 4, 6)
    cells = _convolve_volumes(x, phases.flip(0, 1, 2).flatten(0, 3))[0, :, 1:, 1:, 1:]
    voxels: Tensor = cells.unflatten(0, (2, 2, 2, -1)).permute(4, 0, 5, 1, 6, 2, 3)
    return voxels.reshape(1, *(2 * size for size in x.shape[2:]), -1).movedim(-1, 1)


def _normalize_channels(x: Tensor) -> Tensor:
    """Instance normalization. In channels-last layout, torch's own sums lose three more digits on a CPU."""
    voxels = x.movedim(1, -1).contiguous()
    lines, line_length = voxels.flatten(3).flatten(0, 2), x.shape[-1]

    def average_channels(values: Tensor) -> Tensor:
        return values.sum(0).view(line_length, -1).mean(0).repeat(line_length) / len(values)

    lines -= average_channels(lines)
    lines *= (average_channels(lines.square()) + _NORM_EPSILON).rsqrt()
    return voxels.movedim(-1, 1)


class DeepbetNetwork:
    """Maps a normalized head of shape (1, 1, x, y, z) to the brain probability of each voxel."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._weights = {
            name: weight.to(device, memory_format=torch.channels_last_3d, copy=True)
            if weight.dim() == 5
            else weight.to(device)
            for name, weight in weights.items()
        }
        self.device = device

    def _convolve(self, x: Tensor, name: str, stride: int = 1, *, transposed: bool = False) -> Tensor:
        """Apply a convolution and instance normalization, which cancels the convolution's bias."""
        convolve = _convolve_transposed if transposed else _convolve_volumes
        return _normalize_channels(convolve(x, self._weights[f"{name}.weight"], stride))

    def _apply_residual_block(self, x: Tensor, name: str, stride: int) -> Tensor:
        shortcut = x if stride == 1 else self._convolve(x, f"{name}.downsample.0", stride)
        x = self._convolve(x, f"{name}.double_conv.0", stride).relu_()
        return self._convolve(x, f"{name}.double_conv.3").add_(shortcut).relu_()

    def __call__(self, head: Tensor) -> Tensor:
        x = F.max_pool3d(self._convolve(head, "init.0", 2), 3, 2, 1).relu_()
        skips = []
        for level, stride in enumerate((1, 2, 2, 2)):
            skips.append(x)
            x = self._apply_residual_block(x, f"down{level}.block1", stride)
            x = self._apply_residual_block(x, f"down{level}.block2", 1)
        for level, stride in enumerate((2, 2, 2, 1)):
            x = self._convolve(x, f"up{level}.conv1.0").relu_()
            x = self._convolve(x, f"up{level}.tp_conv.0", stride, transposed=True).relu_()
            x = self._convolve(x, f"up{level}.conv2.0").relu_().add_(skips.pop())
        x = self._convolve(x, "tp_conv1.0", 2, transposed=True).relu_()
        x = self._convolve(x, "conv.0").relu_()
        # The softmax of two classes is the sigmoid of their difference. The last layer's kernel and stride
        # are both 2, so it is a matrix product that gives each voxel's 2 × 2 × 2 outputs.
        weight, bias = self._weights["tp_conv2.weight"], self._weights["tp_conv2.bias"]
        logits = torch.einsum("cxyz,cijk->xiyjzk", x[0], weight[:, 1] - weight[:, 0])
        return logits.reshape(head.shape[2:]).add_(bias[1] - bias[0]).sigmoid_()
