"""The convolution block of the built-in neural encoders."""

from typing import Any

from torch import Tensor, nn

from attune.models.layers.winograd import convolve_by_winograd, is_winograd_faster


class ConvBlock(nn.Sequential):
    """Convolution, BatchNorm, optional max pooling and ReLU. Pooling commutes with ReLU, so it runs first."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        pooling: nn.Module | None = None,
    ) -> None:
        super().__init__(
            nn.Conv3d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False),
            nn.BatchNorm3d(out_channels),
            *([pooling] if pooling else []),
            nn.ReLU(),
        )

    def forward_optimized(self, volumes: Tensor) -> Tensor:
        """Use the fastest form for this input. `forward` is not overridden, because shap hooks its layers."""
        layers: list[Any] = list(self)
        if layers[0].stride == (1, 1, 1) and is_winograd_faster(volumes, layers[0].weight):
            volumes = convolve_by_winograd(volumes, layers.pop(0).weight)
        for layer in layers:
            volumes = layer(volumes)
        return volumes
