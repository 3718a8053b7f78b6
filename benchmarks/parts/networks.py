"""The windows of networks that normalise each one: in stock MONAI, and in each of our forms."""

import copy
import statistics
import time
from dataclasses import replace
from typing import Any

import torch
import yaml
from monai.networks import nets

from benchmarks.parts.speed import STOCK, Side, flops, in_turns, monai_side, our_side
from benchmarks.subject import Subject
from benchmarks.tables import duration, table
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions
from monai_triton_server.engine.scores import Network
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.native.form import NativeForm
from monai_triton_server.runtimes.native.library import kernels
from monai_triton_server.runtimes.torchscript.rewrites import REWRITES

_SIDES = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2}
_NNUNET = {"kernel_size": [3] * 5, "strides": [1, 2, 2, 2, 2], "upsample_kernel_size": [2] * 4}
# Each with a spacing in mm that keeps the benchmark short.
_NETWORKS: dict[str, tuple[str, dict[str, Any], float]] = {
    "SegResNet, 16 filters": ("SegResNet", {"init_filters": 16}, 2),
    "DynUNet, in nnU-Net's layout": ("DynUNet", _NNUNET, 3),
}


def _subject(subject: Subject, kind: str, arguments: dict[str, Any], mm: float) -> Subject:
    (folder := subject.work / kind).mkdir()
    torch.manual_seed(0)
    network = getattr(nets, kind)(**_SIDES, **arguments)
    torch.save(network.state_dict(), folder / "model.pt")
    scaling = {"a_min": -1000, "a_max": 1000, "b_min": 0, "b_max": 1, "clip": True}
    model = {
        "network": {"_target_": kind, **_SIDES, **arguments},
        "weights": "model.pt",
        "transforms": [
            {"Orientationd": {"axcodes": "RAS"}},
            {"Spacingd": {"pixdim": [mm] * 3}},
            {"ScaleIntensityRanged": scaling},
        ],
        "window": {"roi_size": [96] * 3, "sw_batch_size": 4, "overlap": 0.25},
    }
    (folder / "model.yaml").write_text(yaml.safe_dump(model))
    return replace(subject, source=str(folder / "model.yaml"), weights=None, work=folder)


def _row(name: str, subject: Subject, rounds: int) -> list[object]:
    repository, scan = subject.repository("models", model=AddOptions()), subject.scan
    with subject.serve(repository) as server, Client(server.grpc_url, model="model") as client:
        windows = client.segment(scan).report["windows"]["run"]
        sides: list[Side] = [
            monai_side(STOCK, subject.stock(), scan),
            our_side("", client, scan, "model"),
        ]
        stock, ours = in_turns(sides, rounds, warm_ups=1)
    work = windows * flops(subject.network()[1])
    return [
        name,
        windows,
        *(duration(side.median("network") / windows) for side in sides),
        f"**{stock.median('network') / ours.median('network'):.1f}x**",
        *(f"{work / side.median('network') / 1e9:.0f}" for side in sides),
        f"{ours.agreement:.5f}",
    ]


def network_table(subject: Subject, rounds: int) -> str:
    """The `network` stage alone, on the scan, with untrained weights."""
    header = [f"Median of {rounds}", "Windows", "A window, stock", "Ours", "Ratio"]
    return table(
        [*header, "GFLOP/s, stock", "Ours", "Dice with stock"],
        (_row(name, _subject(subject, *each), rounds) for name, each in _NETWORKS.items()),
    )


def _forms(original: torch.nn.Module) -> dict[str, Network]:
    portable = copy.deepcopy(original)
    for rewrite in REWRITES:
        rewrite(portable)
    native = NativeForm(lambda batch, _: portable(batch), lambda _: None)

    def natively(batch: torch.Tensor) -> torch.Tensor:
        scores = native.scores(batch, [0] * len(batch), None)
        assert scores is not None
        return scores

    forms: dict[str, Network] = {
        "Portable": portable,
        f"Native, {kernels().instructions}": natively,
    }
    if torch.cpu._is_avx512_bf16_supported():  # torch takes AMX by itself, where there is any
        unit = "AMX" if torch.cpu._is_amx_tile_supported() else "AVX512"
        forms[f"Portable in bfloat16, {unit}"] = torch.autocast("cpu", torch.bfloat16)(portable)
    return forms


@torch.no_grad()
def forms_table(subject: Subject, rounds: int) -> str:
    """A batch of two windows of noise, in this process, with the forms in turns."""
    torch.manual_seed(0)
    networks = {n: getattr(nets, k)(**_SIDES, **given) for n, (k, given, _) in _NETWORKS.items()}
    batch, rows = probes.noise(2, 1, 96, 96, 96), []
    for name, original in {"The spleen's UNet": subject.network()[1], **networks}.items():
        forms, expected = _forms(original.eval()), original(batch)
        errors = {f: (run(batch) - expected).abs().max() for f, run in forms.items()}
        seconds: dict[str, list[float]] = {form: [] for form in forms}
        for _round in range(rounds):
            for form, run in forms.items():
                started = time.perf_counter()
                run(batch)
                seconds[form].append((time.perf_counter() - started) / len(batch))
        for form, times in seconds.items():
            ratio = statistics.median(seconds["Portable"]) / statistics.median(times)
            error = f"{errors[form] / expected.abs().max():.0e}"
            rows.append(
                [name, form, duration(statistics.median(times)), f"**{ratio:.1f}x**", error]
            )
    return table([f"Median of {rounds}", "Form", "A window", "Ratio", "Largest error"], rows)
