"""The rewritten norms and convolutions, against torch's own in double precision."""

import copy

import pytest
import torch
from monai.networks.nets import DynUNet, SegResNet
from torch import nn

from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.torchscript import operators
from monai_triton_server.runtimes.torchscript.exporting import _forms
from monai_triton_server.runtimes.torchscript.layers import WindowNorm, WinogradConv
from monai_triton_server.runtimes.torchscript.rewrites import REWRITES


def operators_run(network, batch):
    with torch.profiler.profile() as profile, torch.jit.optimized_execution(False):
        scores = network(batch)
    return scores, {event.key for event in profile.key_averages()}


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


@pytest.mark.parametrize(
    "shape", [(2, 7, 47, 45), (1, 24, 40, 24), (1, 25, 70, 56), (2, 37, 33, 31)]
)
@pytest.mark.parametrize("bias", [False, True])
def test_winograd_gives_the_convolution_at_any_depth(shape, bias):
    layer, batch = (
        nn.Conv3d(32, 40, 3, padding=1, bias=bias),
        probes.noise(shape[0], 32, *shape[1:]),
    )
    scores, ran = operators_run(WinogradConv(layer), batch - 0.5)
    assert "aten::conv3d" not in ran
    assert probes.agree(scores, layer(batch - 0.5), 2e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: SegResNet(init_filters=32, blocks_down=(1, 1), blocks_up=(1,)),
        lambda: DynUNet(3, 1, 3, [3, 3, 3], [1, 2, 2], [2, 2], filters=[32, 32, 32]),
    ],
    ids=["SegResNet", "DynUNet"],
)
@torch.no_grad()
@pytest.mark.slow
def test_each_exported_form_keeps_its_choice_of_convolution(build):
    original = build().eval()
    network = copy.deepcopy(original)
    assert [r.__name__ for r in REWRITES if r(network)][-2:] == ["channels_last", "winograd"]
    small, large = probes.noise(1, 1, 8, 8, 8), probes.noise(2, 1, 28, 36, 32)
    forms = [form() for form in _forms(network.eval(), small, half=False)]
    loadable = [form for form in forms if not operators.too_new(form.save_to_buffer())]
    assert loadable
    for form in loadable:
        scores, ran = operators_run(form, large)
        assert "aten::conv2d" in ran and probes.agree(scores, original(large))


def test_winograd_is_for_the_cpu_alone():
    layer = WinogradConv(nn.Conv3d(32, 32, 3, padding=1)).to("meta")
    scores, ran = operators_run(layer, torch.empty(1, 32, 48, 48, 48, device="meta"))
    assert "aten::conv2d" not in ran and scores.shape == (1, 32, 48, 48, 48)
