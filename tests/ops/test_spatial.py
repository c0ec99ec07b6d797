import torch
from hypothesis import given
from hypothesis import strategies as st

from attune.ops.spatial import downsample_average


@given(st.tuples(*[st.integers(4, 11)] * 3), st.tuples(*[st.integers(1, 4)] * 3))
def test_downsample_average_equals_adaptive_average_pooling(input_shape, output_shape):
    volumes = torch.rand(2, 1, *input_shape, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        actual = downsample_average(volumes, output_shape)
    torch.testing.assert_close(actual, torch.nn.functional.adaptive_avg_pool3d(volumes, output_shape))
