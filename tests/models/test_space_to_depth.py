import copy

import torch
from hypothesis import given
from hypothesis import strategies as st

from attune.models.layers.space_to_depth import PooledConvBlock


def run_forward_backward(block, forward, volumes):
    volumes = volumes.clone().requires_grad_()
    outputs = forward(block, volumes)
    outputs.sin().sum().backward()
    return outputs, volumes.grad, [parameter.grad for parameter in block.parameters()], block.state_dict()


@given(
    shape=st.tuples(*[st.integers(2, 7)] * 3),
    channels=st.sampled_from([1, 3]),
    training=st.booleans(),
    momentum=st.sampled_from([0.1, None]),
)
def test_forward_folded_matches_outputs_gradients_and_statistics(shape, channels, training, momentum):
    torch.manual_seed(0)
    block = PooledConvBlock(channels, 4).double().train(training)
    norm = block[1]
    norm.momentum = momentum
    norm.weight.data = torch.tensor([1.5, -0.7, 0.3, -2.0]).double()
    for tensor in (norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.2, 1)
    volumes = torch.randn(2, channels, *shape).double() + 0.5
    actual = run_forward_backward(copy.deepcopy(block), PooledConvBlock.forward_folded, volumes)
    torch.testing.assert_close(actual, run_forward_backward(block, PooledConvBlock.forward, volumes))
