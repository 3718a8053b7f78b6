"""Exported networks, against what NVIDIA's backends accept."""

import json
import pkgutil
import re
import zipfile
from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
from monai.networks.nets import SegResNet, UNet

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.packing.pack import find_conda
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.repository import layout
from monai_triton_server.repository.configs import ServingOptions, network_config
from monai_triton_server.runtimes import RUNTIMES, probes
from monai_triton_server.runtimes.torchscript import operators, rewrites
from monai_triton_server.runtimes.torchscript.exporting import (
    TorchScriptExporter,
    survives_half,
    to_torchscript,
)
from monai_triton_server.sources import find_source
from tests.support import DEMO_BUNDLE, ROOT, run
from tests.support.bundles import (
    SEGRESNET,
    WINDOWS,
    add_quick,
    as_format_1,
    quick_bundle,
    untrained,
)

WEIGHTS = DEMO_BUNDLE / "models/model.pt"


def exporter_of(spec, runtime="torchscript", say=print):
    plan, runtime, shape = compile_plan(spec), RUNTIMES[runtime], (1, 32, 32, 32)
    config = network_config(plan, runtime, shape, None, None)
    return pkgutil.resolve_name(runtime.exporter)(runtime, plan, shape, config, say)


def test_a_runtime_that_triton_has_no_platform_for_is_named_as_the_backend(spec):
    runtime = replace(RUNTIMES["onnx"], platform="", backend="other")
    config = network_config(compile_plan(spec), runtime, (1, 32, 32, 32), None, None)
    assert (config.platform, layout.backend_of(config)) == ("", "other")


@pytest.mark.parametrize("name", [n for n, runtime in RUNTIMES.items() if not runtime.is_compiled])
@torch.no_grad()
def test_each_runtime_loads_what_it_exports_and_tells_it_from_another_network(spec, tmp_path, name):
    exporter, file = exporter_of(spec, name), tmp_path / RUNTIMES[name].file
    original, other = (torch.nn.Conv3d(1, 2, 1).eval() for _ in range(2))
    record, loaded = exporter.export(original, file)
    windows = probes.noise(3, 1, 8, 16, 24)
    torch.testing.assert_close(loaded(windows), original(windows))
    assert record.stride == 1 and RUNTIMES[name].looks_whole(file)
    assert not exporter.fault(file, original) and "scores" in exporter.fault(file, other)


def test_the_exported_network_is_the_original_in_eval_mode(network, export):
    bundle = find_source("demo", None)
    windows = probes.noise(3, 1, 48, 32, 64)
    with torch.no_grad():
        together = network(windows)
        torch.testing.assert_close(
            together, bundle.load().networks[0](windows), atol=1e-3, rtol=1e-4
        )
        torch.testing.assert_close(network(windows[1:2]), together[1:2], atol=1e-3, rtol=1e-4)
    assert together.is_contiguous() and not network.training
    assert export.rewrites == ("fold_batch_norm", "work_in_place", "pack_head", "channels_last")
    assert (export.stride, export.half_on_gpu) == (16, True)
    assert WEIGHTS.stat().st_size < 10**6


@torch.no_grad()
def test_the_rewrites_keep_group_norm_precise_on_a_large_window(spec):
    torch.manual_seed(0)
    original = torch.nn.Sequential(torch.nn.Conv3d(2, 8, 3), torch.nn.GroupNorm(4, 8)).eval()
    small, large = probes.noise(1, 2, 16, 16, 16), probes.noise(1, 2, 200, 200, 120)
    rewritten, _ = exporter_of(spec)._rewrite(original, small, original(small))
    torch.testing.assert_close(rewritten(large), original(large), atol=1e-4, rtol=0)


def test_a_rewrite_that_changes_the_scores_is_dropped(spec, monkeypatch):
    def spoil(network):
        next(network.parameters()).mul_(1.5)
        return True

    monkeypatch.setattr(TorchScriptExporter, "rewrites", (spoil, rewrites.fold_batch_norm))
    original, sample = (
        find_source("demo", None).load(WEIGHTS).networks[0],
        probes.noise(1, 1, 32, 32, 32),
    )
    exporter = exporter_of(spec, say=(said := []).append)
    assert exporter._rewrite(original, sample, original(sample))[1] == ("fold_batch_norm",)
    assert "Dropped the rewrite spoil" in said[0]


@pytest.mark.parametrize(
    ("build", "stride"),
    [
        (lambda: UNet(3, 1, 2, (4, 4, 4), (2, 2), norm="batch"), 4),
        (lambda: UNet(3, 1, 2, (4, 4, 4), (2, 2), norm="instance"), None),
        (
            lambda: SegResNet(
                norm=("group", {"num_groups": 2}),
                init_filters=2,
                blocks_down=(1, 1),
                blocks_up=(1,),
            ),
            None,
        ),
    ],
)
def test_fast_mode_is_for_networks_that_do_not_normalise_per_window(build, stride):
    torch.manual_seed(0)
    with torch.no_grad():
        assert probes.find_stride(build().eval(), 1, 16) == stride


def source_of(file):
    with zipfile.ZipFile(file) as archive:
        return "".join(archive.read(n).decode() for n in archive.namelist() if n.endswith(".py"))


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.slow
def test_a_segresnet_holds_only_the_branch_that_it_runs(tmp_path, scripted):
    bundle = quick_bundle(tmp_path / "b", SEGRESNET)
    original = SegResNet(init_filters=8, blocks_down=(1, 1), blocks_up=(1,), out_channels=3).eval()
    original.load_state_dict(torch.load(bundle / "models/model.pt"))
    torch.jit.script(original).save(tmp_path / "whole.pt")
    assert "lanczos" in source_of(tmp_path / "whole.pt")
    weights = tmp_path / "whole.pt" if scripted else None
    add(str(bundle), tmp_path / "models", AddOptions("a", weights=weights, check=False), print)
    file = tmp_path / "models/a_network/1/model.pt"
    assert "lanczos" not in source_of(file) and "upsample_trilinear3d" in source_of(file)
    windows = probes.noise(3, 1, 16, 48, 24)
    torch.testing.assert_close(torch.jit.load(file)(windows), original(windows), atol=1e-4, rtol=0)
    assert "torch.device(" not in source_of(file) and not torch.jit.load(file).training

    # As the first release exported it.
    as_format_1(tmp_path / "models/a/1")
    file.write_bytes((tmp_path / "whole.pt").read_bytes())
    said = []
    add(
        str(bundle), tmp_path / "models", AddOptions("a", weights=weights, check=False), said.append
    )
    assert re.search(r"(?s)lanczos2d_aa, which older Tritons.*version 2 was added", "".join(said))


class TooNew(torch.nn.Module):
    def forward(self, x):
        return x + torch.hash_tensor(x).float()


def test_a_network_that_runs_a_newer_operator_is_refused_by_its_name():
    with pytest.raises(MonaiTritonError, match=r"aten::hash_tensor, which Triton 24\.10"):
        to_torchscript(TooNew(), torch.ones(2), half=False)


def test_a_new_argument_counts_only_where_it_is_given(monkeypatch):
    class Add(torch.nn.Module):
        def forward(self, x):
            return torch.add(x, x)

    class AddTwice(torch.nn.Module):
        def forward(self, x):
            return torch.add(x, x, alpha=2)

    monkeypatch.setitem(operators._known(), "aten::add.Tensor", 2)
    assert operators.too_new(torch.jit.script(Add()).save_to_buffer()) == []
    assert operators.too_new(torch.jit.script(AddTwice()).save_to_buffer()) == [
        "aten::add.Tensor(alpha=)"
    ]


@torch.no_grad()
def test_half_precision_is_tried_on_real_values_and_gives_way_where_it_overflows():
    network = torch.nn.Conv3d(1, 2, 1).requires_grad_(False).eval()
    network.weight.fill_(100)
    noise = probes.noise(1, 1, 4, 4, 4)
    assert survives_half(network, noise, (0, 1)) and not survives_half(network, noise, (-1e3, 3e3))
    on_gpu = to_torchscript(network, noise, half=True).half_unless_it_overflows
    assert torch.equal(on_gpu(noise), on_gpu(noise).half().float())
    assert torch.equal(on_gpu(noise * 3000), network(noise * 3000))


class Recast(torch.nn.Module):
    """It cannot be scripted, and its trace casts to float32 for good."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv3d(1, 2, 1)

    def forward(self, x, *unused):
        return self.conv(x.float().relu().to(x.dtype))


def test_half_precision_is_left_out_where_the_files_own_branch_fails(spec, tmp_path):
    exported, _ = exporter_of(spec).export(Recast().eval(), tmp_path / "model.pt")
    assert exported.stride and not exported.half_on_gpu


def onnx_dims(file):
    session = onnxruntime.InferenceSession(file)
    tensors = (*session.get_inputs(), *session.get_outputs())
    return [[n if isinstance(n, int) else -1 for n in tensor.shape] for tensor in tensors]


@pytest.mark.slow
def test_the_demo_network_as_onnx_agrees_with_stock_monai_in_both_modes(tmp_path):
    add("demo", tmp_path, AddOptions(runtime="onnx"), (said := []).append)
    assert re.search(r"exact: Dice (1\.0000|0\.999).*fast: Dice 0\.99", " ".join(said))


def test_onnx_shapes_are_exactly_a_fixed_configs(tmp_path):
    torch.jit.script(torch.nn.Conv3d(1, 1, 1)).save(tmp_path / "w.pt")
    options = AddOptions(weights=tmp_path / "w.pt", runtime="onnx", check=False)
    add("lv_segmentation", tmp_path, options, print)
    assert onnx_dims(tmp_path / "lv_segmentation/1/model.onnx") == [[-1, 1, 256, 256, 24]] * 2


def test_tensorrt_gets_a_profile_for_all_versions_and_a_cache_that_tells_them_apart(
    quick, tmp_path
):
    def settings():
        config = layout.read_config(models / "a_network")
        return dict(
            config.optimization.execution_accelerators.gpu_execution_accelerator[0].parameters
        )

    models = tmp_path / "models"
    add_quick(quick, models, runtime="onnx", serving=ServingOptions(tensorrt=True))
    other = quick_bundle(tmp_path / "b", inferer=WINDOWS | {"roi_size": [16, 48, 32]})
    add_quick(other, models, other=True, runtime="onnx")
    assert [settings()[f"trt_profile_{kind}_shapes"] for kind in ("min", "opt", "max")] == [
        "INPUT__0:1x1x16x32x32",
        "INPUT__0:16x1x16x48x32",
        "INPUT__0:32x1x32x48x32",
    ]
    assert settings()["trt_engine_cache_enable"] == "true"
    assert layout.parameters(layout.read_config(models / "a"))["fixed_windows"] == "true"
    files = [models / f"a_network/{version}/model.onnx" for version in (1, 2)]
    assert onnx_dims(files[0]) == [[-1, 1, -1, -1, -1], [-1, 3, -1, -1, -1]]
    names = [
        {g.name, *(o for n in g.node for o in n.output)}
        for g in (onnx.load(f).graph for f in files)
    ]
    assert names[0] & names[1] == {"OUTPUT__0"}

    whole = quick_bundle(tmp_path / "c", inferer={"_target_": "SimpleInferer"})
    add_quick(whole, models, runtime="onnx")
    assert not [key for key in settings() if "profile" in key]


def test_tensorrt_gets_no_cache_beside_a_graph_that_its_weights_do_not_name(quick, tmp_path):
    add_quick(quick, tmp_path, runtime="onnx")
    as_format_1(tmp_path / "a/1")
    add_quick(quick, tmp_path, other=True, runtime="onnx", serving=ServingOptions(tensorrt=True))
    text = (tmp_path / "a_network/config.pbtxt").read_text()
    assert "trt_profile_max_shapes" in text and "trt_engine_cache" not in text


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("torch") / "env"
    packages = ("python=3.11", "pytorch=2.5=cpu*")
    run(
        find_conda(),
        "create",
        "--yes",
        "--quiet",
        "--prefix",
        prefix,
        "-c",
        "conda-forge",
        *packages,
    )
    return prefix / "bin/python"


@pytest.mark.slow
def test_the_list_of_operators_is_torch_2_5s(old_python):
    assert (
        run(old_python, "-I", ROOT / "env/operators.py").stdout == operators.OPERATORS.read_text()
    )


NETWORKS = {
    "SegResNet": {"_target_": "SegResNet", "init_filters": 16, "dropout_prob": 0.2},
    "SegResNet in half precision": SEGRESNET | {"norm": "batch"},
    "DynUNet": {
        "_target_": "DynUNet",
        "spatial_dims": 3,
        "kernel_size": [3, 3, 3, 3],
        "strides": [1, 2, 2, 2],
        "upsample_kernel_size": [2, 2, 2],
        "res_block": True,
        "deep_supervision": True,
    },
    "SwinUNETR": {"_target_": "SwinUNETR", "feature_size": 12},
}
IN_OLD_TORCH = """
import importlib.util, sys, torch
assert torch.__version__.startswith("2.5.") and not importlib.util.find_spec("monai")
with torch.inference_mode():
    torch.save(torch.jit.load(sys.argv[1])(torch.load("in.pt")), "out.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["UNet", *NETWORKS])
def test_a_network_gives_monais_scores_in_torch_2_5_without_monai(old_python, tmp_path, name):
    if name == "UNet":
        bundle = "spleen_ct_segmentation"
        original = untrained(bundle)
        torch.save(original.state_dict(), weights := tmp_path / "weights.pt")
    else:
        bundle = quick_bundle(tmp_path / "b", NETWORKS[name], WINDOWS | {"roi_size": [64, 64, 64]})
        weights = bundle / "models/model.pt"
        original = find_source(str(bundle), None).load(weights).networks[0]
    add(
        str(bundle),
        tmp_path / "models",
        AddOptions("a", "network", weights=weights, check=False),
        print,
    )
    torch.save(windows := probes.noise(3, 1, 64, 64, 64), tmp_path / "in.pt")
    run(old_python, "-I", "-c", IN_OLD_TORCH, tmp_path / "models/network/1/model.pt", cwd=tmp_path)
    found, expected = torch.load(tmp_path / "out.pt"), original(windows)
    print(
        f"{name}: scores apart by {(found - expected).abs().max():.1e}, of {expected.abs().max():.1f}"
    )
    torch.testing.assert_close(found, expected, atol=1e-4 * expected.abs().max(), rtol=0)
    record = json.loads((tmp_path / "models/a/1/export.json").read_text())
    assert record["half_on_gpu"] == (name in ("UNet", "SegResNet in half precision"))
