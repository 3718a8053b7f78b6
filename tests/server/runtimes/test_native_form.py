"""When a stored network runs in its native form, and when that gives way to the portable one."""

import copy

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from monai.networks.nets import SegResNet, UNet
from torch import nn

from monai_triton_server.plan.stored import FOLD
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.base import LoadJob
from monai_triton_server.runtimes.native import compiling, form, library
from monai_triton_server.runtimes.torchscript.exporting import _Folds, to_torchscript
from monai_triton_server.runtimes.torchscript.loading import TorchScriptNetwork
from monai_triton_server.runtimes.torchscript.rewrites import REWRITES

NNUNET = {
    "input_channels": 1,
    "n_stages": 3,
    "features_per_stage": [8, 16, 20],
    "num_classes": 6,
    "kernel_sizes": [[1, 3, 3], 3, 3],
    "strides": [1, [1, 2, 2], 2],
    "conv_bias": True,
    "conv_op": nn.Conv3d,
    "norm_op": nn.InstanceNorm3d,
    "norm_op_kwargs": {"affine": True},
    "nonlin": nn.LeakyReLU,
    "nonlin_kwargs": {"inplace": True},
    "n_conv_per_stage_decoder": 1,
}
BATCH = probes.noise(3, 1, 12, 20, 16)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def loaded(module, folder, inputs=("INPUT__0",)):
    module.save(file := folder / "model.pt")
    log = []
    job = LoadJob(file, inputs, ["OUTPUT__0"], {}, torch.device("cpu"), pytest.fail, log.append)
    return TorchScriptNetwork(job), log


def small(*between):
    return nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), *between, nn.Conv3d(8, 2, 1)).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=2, norm="batch"),
        lambda: SegResNet(blocks_down=(1, 1), blocks_up=(1,)),
        lambda: PlainConvUNet(**NNUNET, n_conv_per_stage=1),
        lambda: ResidualEncoderUNet(**NNUNET, n_blocks_per_stage=[1, 2, 1]),
    ],
    ids=["UNet", "SegResNet", "plain nnU-Net", "residual nnU-Net"],
)
def test_a_rewritten_network_runs_natively_on_windows_of_any_shape(build, tmp_path):
    original = build().eval()
    network = copy.deepcopy(original)
    assert [rewrite for rewrite in REWRITES if rewrite(network)]
    stored, log = loaded(to_torchscript(network.eval(), BATCH[:1], half=False), tmp_path)
    for batch in (BATCH, probes.noise(1, 1, 24, 8, 36)):
        assert probes.agree(stored({"INPUT__0": batch})[0], original(batch), 2e-5)
        assert stored.form == "native"
    assert len(log) == 1 and "the native form runs" in log[0]


def test_each_window_takes_its_own_fold_into_the_given_room(tmp_path):
    folds, chosen = [small(nn.ReLU()) for _ in range(3)], [2, 0, 2]
    stored, _ = loaded(torch.jit.script(_Folds(folds)), tmp_path, ("INPUT__0", FOLD))
    inputs = {"INPUT__0": BATCH, FOLD: torch.tensor(chosen, dtype=torch.int32)[:, None]}
    expected = torch.cat([folds[n](one[None]) for n, one in zip(chosen, BATCH, strict=True)])
    for room, used in ((torch.zeros(expected.numel()), True), (torch.zeros(9), False)):
        (scores,) = stored(inputs, room)
        assert stored.form == "native" and probes.agree(scores, expected, 1e-5)
        assert (scores.data_ptr() == room.data_ptr()) == used
        stored.rest()


def gives_way(network, folder, reason):
    stored, log = loaded(torch.jit.script(network), folder)
    for _ in range(2):
        assert torch.equal(stored({"INPUT__0": BATCH})[0], network(BATCH))
    assert stored.form == "torchscript"
    assert len(log) == 1 and reason in log[0]


class ByValue(nn.Module):
    def forward(self, x):
        return x.relu() if bool(x.mean() > 0) else x


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (nn.GELU(), "gelu"),
        (nn.Conv3d(8, 8, 3, groups=2), "conv3d"),
        (nn.Conv3d(8, 8, 3, padding=1, padding_mode="replicate"), "pad"),
        (nn.AvgPool3d(3), "avg_pool3d"),
        (ByValue(), "mean"),
    ],
    ids=str,
)
def test_a_layer_without_a_kernel_leaves_the_portable_form(layer, named, tmp_path):
    gives_way(small(layer), tmp_path, f"it runs {named}")


class MovesItsWeights(nn.Conv3d):
    def forward(self, x):
        return torch.conv3d(x, self.weight.to(x.device))


def test_weights_that_follow_the_inputs_device_leave_the_portable_form(tmp_path):
    gives_way(small(MovesItsWeights(8, 8, 3)), tmp_path, "cannot be traced")


def test_a_native_form_that_disagrees_gives_way(tmp_path, monkeypatch):
    def run(program, window, scores, memory, run=form.Program.run):
        run(program, window, scores, memory)
        scores.mul_(1.001)

    monkeypatch.setattr(form.Program, "run", run)
    gives_way(small(), tmp_path, "its scores differ")


def test_kernels_of_other_sources_are_not_loaded(tmp_path, monkeypatch):
    for file in compiling.SOURCES.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes() + b"\n" * (file.suffix == ".h"))
    monkeypatch.setattr(compiling, "SOURCES", tmp_path)
    monkeypatch.setattr(form, "kernels", library.kernels.__wrapped__)
    gives_way(small(), tmp_path, "installing monai-triton again")


def test_an_older_processor_runs_the_portable_form(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(form, "kernels", library.kernels.__wrapped__)
    gives_way(small(), tmp_path, "neither AVX2 nor AVX-512")


def test_a_window_that_the_network_refuses_gets_the_networks_own_error(tmp_path):
    stored, _ = loaded(torch.jit.script(UNet(3, 1, 2, (4, 8, 8), (2, 2)).eval()), tmp_path)
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        stored({"INPUT__0": probes.noise(1, 1, 10, 8, 8)})
    stored({"INPUT__0": BATCH})
    assert stored.form == "native"
