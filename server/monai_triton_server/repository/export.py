"""Write a network as TorchScript or ONNX, checked against the original at each step."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_triton._extras import needs_extra
from monai_triton.errors import MonaiTritonError
from monai_triton_server.pipeline.spec import PipelineSpec
from monai_triton_server.pipeline.windows import Inferer
from monai_triton_server.repository import probes
from monai_triton_server.repository.bundle import explained
from monai_triton_server.repository.rewrites import REWRITES

_HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Exported:
    file: Path
    network: probes.Network  # loaded back from the file
    stride: int | None
    half_on_gpu: bool
    rewrites: tuple[str, ...]
    probe_shape: tuple[int, ...]


class _Contiguous(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.network(x)
        return scores.contiguous()


class _HalfOnGpu(nn.Module):
    """Triton's libtorch backend has no autocast, so the file chooses its own precision."""

    def __init__(self, full: nn.Module, halved: nn.Module) -> None:
        super().__init__()
        self.full, self.halved = full, halved

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.halved(x.half()).float() if x.is_cuda else self.full(x)
        return scores.contiguous()


@torch.no_grad()
def export_network(
    original: nn.Module,
    spec: PipelineSpec,
    shape: tuple[int, ...],
    *,
    runtime: str,
    folder: Path,
    say: Callable[[str], None],
) -> Exported:
    """`shape` is one input's, channels first."""
    sample = probes.small_input(original, shape)
    with explained(f"the network cannot run on an input of {tuple(sample.shape)}"):
        expected = original(sample.clone())
    sizes = sample.shape[2:] if spec.task == "segmentation" else ()
    wanted = (len(sample), spec.network.out_channels, *sizes)
    if (given := getattr(expected, "shape", None)) != wanted:
        found = tuple(given) if given else type(expected).__name__
        raise MonaiTritonError(
            f"for {spec.task} the network must return one tensor of {wanted}, not {found}"
        )
    # ONNX Runtime rewrites graphs itself, and a TorchScript file is past rewriting.
    as_it_is = runtime == "onnx" or isinstance(original, torch.jit.ScriptModule)
    network, rewrites = (original, ()) if as_it_is else _rewrite(original, sample, expected, say)
    resizable = Inferer.from_step(spec.inferer).window is not None
    stride = probes.find_stride(network, shape[0], sample.shape[2]) if resizable else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates the formats that Triton serves
        if runtime == "onnx":
            file, half = folder / "model.onnx", False
            loaded = _write_onnx(network, spec, probes.noise(1, *shape), file)
        else:
            file = folder / "model.pt"
            half = bool(stride) and _survives_half(network, sample, expected)
            with explained("the network can be neither scripted nor traced"):
                _torchscript(network, probes.noise(1, *shape), half=half).save(str(file))
            loaded = torch.jit.load(file)
    if not probes.agree(probes.attempt(loaded, sample), expected):
        # A trace may hold for its own size alone.
        stride, sample = None, probes.noise(2, *shape)
        if not probes.agree(probes.attempt(loaded, sample), original(sample.clone())):
            raise MonaiTritonError("the exported network does not give the original's scores")
    return Exported(file, loaded, stride, half, rewrites, tuple(sample.shape[1:]))


def _rewrite(
    network: nn.Module, sample: torch.Tensor, expected: torch.Tensor, say: Callable[[str], None]
) -> tuple[nn.Module, tuple[str, ...]]:
    kept = []
    for rewrite in REWRITES:
        candidate = copy.deepcopy(network)
        if not rewrite(candidate):
            continue
        if probes.agree(probes.attempt(candidate.eval(), sample), expected):
            network = candidate
            kept.append(rewrite.__name__)
        else:
            say(f"Dropped the rewrite {rewrite.__name__}: it changes this network's scores.")
    return network, tuple(kept)


def _survives_half(network: nn.Module, sample: torch.Tensor, expected: torch.Tensor) -> bool:
    scores = probes.attempt(copy.deepcopy(network).half(), sample[:1].half())
    return scores is not None and probes.agree(scores.float(), expected[:1], _HALF_TOLERANCE)


def _torchscript(
    network: nn.Module, example: torch.Tensor, *, half: bool
) -> torch.jit.ScriptModule:
    try:
        scripted: Any = torch.jit.script(network)
        # Scripted, torchvision's Inception returns a tuple.
        returns_tensor = str(scripted.forward.schema.returns[0].type) == "Tensor"
    except Exception:
        returns_tensor = False
    if not returns_tensor:
        scripted = torch.jit.trace(network, example, check_trace=False)
        _follow_input_device(scripted)
    served = _HalfOnGpu(scripted, copy.deepcopy(scripted).half()) if half else _Contiguous(scripted)
    # Triton never calls eval.
    return torch.jit.script(served.eval())


def _follow_input_device(traced: torch.jit.ScriptModule) -> None:
    """A trace records `x.device` as the constant "cpu"; make it the input's device again."""
    for module in traced.modules():
        for name in module._c._method_names():  # type: ignore[operator, union-attr]
            graph = module._c._get_method(name).graph  # type: ignore[operator, union-attr]
            tensor = next((i for i in graph.inputs() if i.type().kind() == "TensorType"), None)
            for node in list(graph.findAllNodes("prim::Constant")) if tensor else []:
                if node.output().type().kind() == "DeviceObjType":
                    device = graph.create("prim::device", [tensor]).insertBefore(node)
                    device.output().setType(node.output().type())
                    node.output().replaceAllUsesWith(device.output())
                    node.destroy()


def _write_onnx(
    network: nn.Module, spec: PipelineSpec, example: torch.Tensor, file: Path
) -> probes.Network:
    with needs_extra("onnx", "--runtime onnx"):
        import onnx  # noqa: F401  torch's exporter needs it
        import onnxruntime

    names = spec.network.input, spec.network.output
    free = {axis: f"size_{axis}" for axis in range(example.ndim) if axis != 1}
    with explained("the network cannot be exported to ONNX"):
        torch.onnx.export(
            network,
            (example,),
            file,
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={
                names[0]: free,
                names[1]: free if spec.task == "segmentation" else {0: free[0]},
            },
            opset_version=17,
            dynamo=False,
        )
        session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {names[0]: batch.numpy()})[0])
