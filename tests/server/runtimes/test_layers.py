"""The rewritten norm, against torch's own in double precision."""

import copy

import pytest
import torch
from torch import nn

from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.torchscript.layers import WindowNorm


@pytest.mark.parametrize(
    "norm",
    [nn.GroupNorm(2, 4), nn.GroupNorm(1, 4, 1e-2, False), nn.InstanceNorm3d(4, affine=True)],
    ids=str,
)
@pytest.mark.parametrize("shape", [(2, 4, 1, 3, 5), (1, 4, 160, 150, 140)])
@torch.no_grad()
def test_the_norm_is_precise_on_a_window_that_is_mostly_one_value(norm, shape):
    for parameter in norm.parameters():
        parameter.copy_(probes.noise(4) + 0.5)
    batch = probes.noise(*shape) + torch.arange(4).view(4, 1, 1, 1)
    batch[..., 2:, :] = 3.3
    expected = copy.deepcopy(norm).double()(batch.double())
    assert probes.agree(WindowNorm(norm)(batch), expected, 1e-5)
