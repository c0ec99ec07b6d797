import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from attune.models.layers import conv_block
from attune.models.layers.conv_block import ConvBlock
from attune.models.layers.winograd import convolve_by_winograd
from tests.models.test_space_to_depth import run_forward_backward


def compute_derivatives(convolve, volumes, weight):
    """Return the outputs, the gradients, and the gradient of a gradient's norm."""
    inputs = [tensor.clone().requires_grad_() for tensor in (volumes, weight)]
    outputs = convolve(*inputs)
    gradients = torch.autograd.grad(outputs.square().sum(), inputs, create_graph=True)
    return outputs, *gradients, *torch.autograd.grad(gradients[0].square().sum(), inputs[1])


@given(
    shape=st.tuples(*[st.integers(1, 13)] * 3),
    scan_count=st.integers(1, 3),
    channels=st.sampled_from([8, 32]),
    kernel_size=st.sampled_from([3, 5]),
)
def test_convolve_by_winograd_matches_direct_convolution(shape, scan_count, channels, kernel_size):
    torch.manual_seed(0)
    volumes, weight = torch.randn(scan_count, channels, *shape), torch.randn(3, channels, *[kernel_size] * 3)
    expected = compute_derivatives(
        lambda *inputs: F.conv3d(*inputs, padding="same"), volumes.double(), weight.double()
    )
    for actual, exact in zip(
        compute_derivatives(convolve_by_winograd, volumes, weight), expected, strict=True
    ):
        assert actual.shape == exact.shape
        assert (actual - exact).norm() < 2e-4 * exact.norm()


@pytest.mark.parametrize(
    ("stride", "create_context", "expected_call_count"),
    [
        (1, torch.enable_grad, 1),
        (2, torch.enable_grad, 0),
        (1, torch.no_grad, 0),
        (1, lambda: torch.autocast("cpu"), 0),
    ],
)
def test_block_uses_winograd_only_to_train_in_float32(
    stride, create_context, expected_call_count, monkeypatch
):
    calls = []
    monkeypatch.setattr(
        conv_block, "convolve_by_winograd", lambda *inputs: calls.append(1) or convolve_by_winograd(*inputs)
    )
    with create_context():
        ConvBlock(8, 4, 3, stride).forward_optimized(torch.rand(2, 8, 9, 9, 9))
    assert len(calls) == expected_call_count


def test_forward_optimized_matches_outputs_gradients_and_statistics():
    torch.manual_seed(0)
    block, volumes = ConvBlock(32, 4, 3, pooling=torch.nn.MaxPool3d(2)), torch.randn(2, 32, 9, 10, 7)
    actual = run_forward_backward(copy.deepcopy(block), ConvBlock.forward_optimized, volumes)
    torch.testing.assert_close(
        actual, run_forward_backward(block, ConvBlock.forward, volumes), atol=1e-3, rtol=1e-3
    )
