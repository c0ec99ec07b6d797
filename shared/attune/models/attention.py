"""Class-wise attention heads: the logits are the spatial mean of attention M times evidence F′."""

import math

import torch
from torch import Tensor, nn

_DROPOUT_RATE = 0.1
# Adam's step size is the same for every weight. These gains let per-position weights converge in a short run.
_EVIDENCE_GAIN = 80.0
_POSITION_GAIN = 20.0
_BIAS_GAIN = 20.0
# The root mean square of M for which `_EVIDENCE_GAIN` is tuned.
_REFERENCE_ATTENTION_RMS = 0.1


class AttentionHead(nn.Module):
    """The head of Lteif et al. M is a softmax over the classes, and F′ is a 1³ convolution."""

    def __init__(self, feature_shape: torch.Size, class_count: int) -> None:
        super().__init__()
        self.evidence = self._build_evidence_layer(feature_shape, class_count)
        self.branch = nn.Sequential(
            nn.Conv3d(feature_shape[0], class_count, 1, bias=False),
            nn.BatchNorm3d(class_count),
            nn.LeakyReLU(),
            nn.Dropout(_DROPOUT_RATE),
        )

    def _build_evidence_layer(self, feature_shape: torch.Size, class_count: int) -> nn.Module:
        return nn.Conv3d(feature_shape[0], class_count, 1)

    def compute_attention(self, scores: Tensor) -> Tensor:
        """Return M for the output of `branch`."""
        return scores.float().softmax(1)

    def compute_maps(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return M and F′, each (N, classes, x, y, z)."""
        return self.compute_attention(self.branch(features)), self.evidence(features).float()

    def compute_logits(self, attention: Tensor, evidence: Tensor) -> Tensor:
        return (attention * evidence).mean((2, 3, 4))

    def forward(self, features: Tensor) -> Tensor:
        return self.compute_logits(*self.compute_maps(features))


class LocallyConnected3d(nn.Module):
    """A 1³ convolution with separate weights at each position."""

    gain: Tensor

    def __init__(self, feature_shape: torch.Size, class_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(class_count, *feature_shape))
        self.default_gain = _EVIDENCE_GAIN * math.sqrt(math.prod(feature_shape[1:]) / feature_shape[0])
        self.register_buffer("gain", torch.tensor(self.default_gain))

    def forward(self, features: Tensor) -> Tensor:
        features = features.float().contiguous()
        # On a CPU, a loop over the classes is three times as fast as a broadcast product or einsum.
        return self.gain * torch.stack([(features * weight).sum(1) for weight in self.weight], 1)


class PositionalAttentionHead(AttentionHead):
    """Attention for features that do not encode their position: F′ and M have per-position weights.

    The softmax has an extra entry for no class. Without it, M sums to 1 at every position, and a prior
    cannot suppress any brain region.

    Attributes:
        places: Trainable attention logits of each position. The name is a tensor name in stored bundles.
        start: Fixed attention logits of each position, set by `initialize_attention`. Also a stored name.
    """

    evidence: LocallyConnected3d
    start: Tensor

    def __init__(self, feature_shape: torch.Size, class_count: int) -> None:
        super().__init__(feature_shape, class_count)
        self.places = nn.Parameter(torch.zeros(class_count, *feature_shape[1:]))
        self.register_buffer("start", torch.zeros(self.places.shape))
        # Added after the spatial mean, so that an intermediate class can be predicted without its own region.
        self.bias = nn.Parameter(torch.zeros(class_count))

    def initialize_attention(self, attention: Tensor) -> None:
        """Set the initial M (classes, x, y, z), and scale the evidence inversely to its root mean square."""
        no_class_attention = (1 - attention.sum(0)).clamp_min(0.1)
        self.start.copy_((attention.clamp_min(1e-3) / no_class_attention).log())
        attention_rms = attention.square().mean().sqrt().clamp_min(1e-3)
        self.evidence.gain.copy_(self.evidence.default_gain * _REFERENCE_ATTENTION_RMS / attention_rms)

    def _build_evidence_layer(self, feature_shape: torch.Size, class_count: int) -> nn.Module:
        return LocallyConnected3d(feature_shape, class_count)

    def compute_attention(self, scores: Tensor) -> Tensor:
        scores = scores.float() + (self.start + _POSITION_GAIN * self.places)
        return torch.cat([scores, torch.zeros_like(scores[:, :1])], 1).softmax(1)[:, :-1]

    def compute_logits(self, attention: Tensor, evidence: Tensor) -> Tensor:
        return super().compute_logits(attention, evidence) + _BIAS_GAIN * self.bias
