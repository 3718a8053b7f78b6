"""The native kernels, against torch's own layers in double precision."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from monai.networks.nets import DynUNet, SegResNet, SegResNetDS, UNet
from torch import nn

from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.native.library import Kernels
from monai_triton_server.runtimes.native.program import Program
from monai_triton_server.runtimes.native.tracing import trace

GUARD = 4096


@pytest.fixture(params=["AVX2", "AVX512"])
def kernels(request):
    if torch.backends.cpu.get_cpu_capability() not in (request.param, "AVX512"):
        pytest.skip(f"this processor has no {request.param}")
    return Kernels(request.param)


def natively(network, window, kernels, threads=2):
    """Return the scores and the program. Memory starts as NaN, and none past its end may change."""
    program = Program(trace(network, window.shape), kernels, threads)
    memory = torch.full((program.memory_bytes + GUARD,), 255, dtype=torch.uint8)
    flat = torch.full((torch.Size(program.output_shape).numel() + GUARD,), torch.nan)
    program.run(window, scores := flat[:-GUARD].view(program.output_shape), memory)
    assert (memory[-GUARD:] == 255).all() and flat[-GUARD:].isnan().all()
    return scores, program


@torch.no_grad()
def check(network, window, kernels, threads=2, tolerance=2e-5):
    scores, program = natively(network.eval(), window, kernels, threads)
    expected = copy.deepcopy(network).double()(window[None].double())[0]
    assert probes.agree(scores, expected, tolerance), (network, window.shape)
    return [step.job for step in program._steps.values()]


def trained(network):
    """Give the norms and the activations values of their own in each channel."""
    torch.manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.dim() == 1:
            tensor.copy_(torch.rand(len(tensor)) + 0.25)
    return network


def random_convolution(pick, channels, filters):
    def each_axis(*values):
        return [pick(values) for _ in range(3)] if pick([0, 1]) else [pick(values)] * 3

    kernel, stride = each_axis(1, 2, 3, 3, 3, 4, 5), each_axis(1, 1, 2, 2, 3)
    options = {"padding": [pick([0, k // 2, k // 2]) for k in kernel], "bias": pick([True, False])}
    options["dilation"] = pick([1, 1, 1, 2])
    if pick([True, False, False]):
        extra = [pick(range(s)) for s in stride]
        return nn.ConvTranspose3d(
            channels, filters, kernel, stride, output_padding=extra, **options
        )
    return nn.Conv3d(channels, filters, kernel, stride, **options)


def test_any_convolution_of_any_window_is_torchs(kernels):
    pick = random.Random(0).choice
    for _ in range(40):
        given, channels, filters = pick([1, 2, 5]), pick([3, 8, 17, 40]), pick([1, 7, 16, 35])
        layers = [random_convolution(pick, given, filters)]
        if pick([True, True, False]):  # a first layer reads the input in another way
            layers = [nn.Conv3d(given, channels, 1), random_convolution(pick, channels, filters)]
        window = probes.noise(given, *(pick(range(9, 20)) for _ in range(3))) - 0.5
        check(nn.Sequential(*layers), window, kernels, pick([1, 2, 5]))


@pytest.mark.parametrize(
    ("layer", "size", "schemes"),
    [
        (nn.Conv3d(40, 35, 3, padding=1), (4, 21, 30), (1, 1)),
        (nn.Conv3d(40, 35, 3, padding=1), (17, 21, 30), (2, 1)),
        (nn.Conv3d(40, 35, (1, 3, 3), padding=(0, 1, 1)), (5, 21, 30), (0, 1)),
        (nn.Conv3d(40, 35, (3, 3, 1), padding=(1, 1, 0)), (12, 23, 31), (2, 1)),
        (nn.Conv3d(40, 70, 3, 2, 1), (23, 31, 38), (3, 3)),
        (nn.Conv3d(40, 70, 3, (1, 2, 2), 1), (11, 31, 38), (2, 3)),
        (nn.ConvTranspose3d(72, 35, 3, 2, 1, 1), (11, 15, 19), (4, 4)),
        (nn.ConvTranspose3d(72, 35, 3, 2, 1, 0), (12, 16, 20), (4, 4)),
    ],
    ids=str,
)
def test_each_of_winograds_schemes_gives_the_convolution(kernels, layer, size, schemes):
    network = nn.Sequential(nn.Conv3d(2, layer.in_channels, 1), nn.Mish(), layer)
    job = check(network, probes.noise(2, *size) * 8 - 4, kernels)[-1]
    assert (job.kernel, job.deep, job.wide) == ("winograd", *schemes)


NARROW = {"channels": (5, 12, 20), "strides": (2, 2)}
ANISOTROPIC = ([[1, 3, 3], 3, 3], [1, [1, 2, 2], 2], [[1, 2, 2], 2], [6, 20, 24])
NETWORKS = {
    "UNet": lambda: UNet(3, 1, 2, **NARROW, num_res_units=2, norm="batch"),
    "UNet, instance norm": lambda: UNet(3, 2, 3, **NARROW, num_res_units=1),
    "UNet, plain": lambda: UNet(3, 1, 19, **NARROW, adn_ordering="ADN", dropout=0.1),
    "SegResNet": lambda: SegResNet(3, 8, 2, 3, 0.2, blocks_down=(1, 2), blocks_up=(1,)),
    "SegResNetDS": lambda: SegResNetDS(3, 8, 1, 1, "mish", ("group", {"num_groups": 4}), (1, 1)),
    "DynUNet": lambda: DynUNet(3, 1, 2, *ANISOTROPIC),
    "DynUNet, residual": lambda: DynUNet(3, 3, 2, *ANISOTROPIC, res_block=True),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_takes_a_pass_only_for_its_convolutions(kernels, name):
    network = trained(NETWORKS[name]())
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv3d))
    jobs = check(network, probes.noise(first.in_channels, 12, 20, 36), kernels)
    if name in ("UNet", "DynUNet", "SegResNetDS"):
        assert "resample" not in {job.kernel for job in jobs}


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Conv3d(1, 10, 3), nn.LazyConv3d(3, 1), function
        self(torch.zeros(1, 1, 9, 11, 14))

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def overwritten(x):
    kept, same = x.clone(), F.dropout(x, training=False)
    x.relu_()
    return torch.cat([kept, same, x + x, F.mish(x)], 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear", align_corners=True),
        lambda x: F.interpolate(x, size=(5, 20, 13), mode="trilinear"),
        lambda x: F.interpolate(F.relu(x), scale_factor=(1, 2.5, 2)),
        lambda x: F.avg_pool3d(x, (1, 2, 2)),
        lambda x: F.avg_pool3d(x, 2, 2, ceil_mode=True),
        lambda x: F.relu(F.instance_norm(x) + x) + F.group_norm(x, 2),
        lambda x: F.instance_norm(F.mish(F.leaky_relu(x, 0.3))),
        overwritten,
    ],
)
def test_the_layers_between_convolutions_are_torchs(kernels, function):
    check(Between(function), probes.noise(1, 9, 11, 14) * 4 - 2, kernels)


def test_mish_is_precise_at_any_size_of_value(kernels):
    network = nn.Sequential(nn.Conv3d(1, 1, 1, bias=False), nn.Mish())
    nn.init.ones_(network[0].weight)
    window = torch.linspace(-9, 9, 4096).sinh().view(1, 4, 32, 32)
    scores, _ = natively(network, window, kernels)
    assert torch.allclose(scores.double(), F.mish(window.double()), rtol=2e-6, atol=1e-30)


def test_the_norm_is_precise_on_a_large_window_that_is_mostly_one_value(kernels):
    window = torch.full((1, 100, 90, 110), 3.3)
    window[..., :2, :] += probes.noise(1, 100, 2, 110)
    check(nn.Sequential(nn.Conv3d(1, 4, 1), nn.InstanceNorm3d(4)), window, kernels)


def test_any_number_of_threads_gives_the_same_scores(kernels):
    network, window = trained(NETWORKS["UNet"]()).eval(), probes.noise(1, 32, 40, 48)
    alone, _ = natively(network, window, kernels, 1)
    for threads in (2, 3, 16, 67):
        assert torch.equal(natively(network, window, kernels, threads)[0], alone)


@pytest.mark.parametrize("name", ["UNet", "SegResNet", "SegResNetDS"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_show_in_the_scores(kernels, name, value):
    network = NETWORKS[name]().eval()
    first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv3d))
    first.weight.data[0, 0, 1, 1, 1] = value
    scores, _ = natively(network, probes.noise(first.in_channels, 8, 8, 8) - 0.5, kernels)
    assert not scores.isfinite().all()
