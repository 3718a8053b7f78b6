"""A network as a TorchScript file that the libtorch of every listed Triton can load."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.export import Exporter, NetworkProbe
from monai_triton_server.runtimes.torchscript import operators
from monai_triton_server.runtimes.torchscript.rewrites import REWRITES

_HALF_TOLERANCE = 1e-2


class TorchScriptExporter(Exporter):
    """Makes the network faster first, which libtorch does not do by itself."""

    rewrites = REWRITES

    def write(self, network: nn.Module, file: Path, probe: NetworkProbe) -> bool:
        """Write the file, with a half-precision copy if the network was trained so, or survives that."""
        if self.trained_in_half:  # not tried, which would take a CPU minutes
            # The makers keep a batch norm's variance in float32, and it may be too large for half.
            half = all(t.half().isfinite().all() for t in _float_tensors(network))
            to_torchscript(network, probe.sample[:1], half=half).save(str(file))
            return half
        example = probes.noise(1, *self.shape)
        half = bool(probe.stride) and survives_half(network, probe.sample[:1], probe.input_range)
        module = to_torchscript(network, example, half=half)
        # Tracing can freeze a dtype that the network's own code takes from its input.
        scores = probes.attempt(module.half_unless_it_overflows, probe.sample) if half else None
        if half and not probes.agree(scores, probe.expected, _HALF_TOLERANCE):
            half, module = False, to_torchscript(network, example, half=False)
        module.save(str(file))
        return half

    def join(self, folds: Sequence[Path], file: Path) -> None:
        """Join the folds' files. Each fold keeps its own form and precision."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.jit.script(_Folds([torch.jit.load(fold) for fold in folds]).eval()).save(
                str(file)
            )

    def check(self, file: Path) -> None:
        """Refuse operators that the oldest listed Triton lacks."""
        if unknown := ", ".join(operators.too_new(file.read_bytes())):
            raise MonaiTritonError(f"it holds {unknown}, which older Tritons cannot load")


def _float_tensors(network: nn.Module) -> Iterator[torch.Tensor]:
    return (tensor for tensor in network.state_dict().values() if tensor.is_floating_point())


def survives_half(network: nn.Module, noise: torch.Tensor, given: tuple[float, float]) -> bool:
    """Whether half precision keeps the scores, on `noise` and on that spread over the `given` range."""
    halved, (low, high) = copy.deepcopy(network).half(), given
    for sample in [noise] if (low, high) == (0, 1) else [noise, low + noise * (high - low)]:
        scores = probes.attempt(lambda batch: halved(batch.half()).float(), sample)
        if not probes.agree(scores, network(sample.clone()), _HALF_TOLERANCE):
            return False
    return True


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

    def half_unless_it_overflows(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.halved(x.half()).float()
        if not bool(scores.sum().isfinite()):
            scores = self.full(x)
        return scores

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.half_unless_it_overflows(x) if x.is_cuda else self.full(x)
        return scores.contiguous()


class _Folds(nn.Module):
    """Runs each window through its own fold, since dynamic batching may mix requests' folds."""

    def __init__(self, folds: Sequence[nn.Module]) -> None:
        super().__init__()
        self.folds = nn.ModuleList(folds)

    def forward(self, x: torch.Tensor, fold: torch.Tensor) -> torch.Tensor:
        chosen: list[int] = fold.flatten().long().tolist()
        scores: list[torch.Tensor] = []
        first = 0
        for stop in range(1, len(chosen) + 1):
            if stop == len(chosen) or chosen[stop] != chosen[first]:
                for index, network in enumerate(self.folds):
                    if index == chosen[first]:
                        scores.append(network(x[first:stop]))
                first = stop
        return scores[0] if len(scores) == 1 else torch.cat(scores)


def to_torchscript(network: nn.Module, example: torch.Tensor, *, half: bool) -> Any:
    """Return the network scripted, frozen or traced: the first form with no operator that is too new."""
    reason = ""
    for form in _forms(network, example, half=half):
        try:
            module = form()
            unknown = operators.too_new(module.save_to_buffer())
        except Exception as error:
            reason = reason or f"can be neither scripted nor traced: {cause_of(error)}"
            continue
        if not unknown:
            return module
        reason = (
            f"runs {', '.join(unknown)}, which Triton 24.10's libtorch ({operators.OLDEST_TORCH}) "
            "does not have; try --runtime onnx"
        )
    raise MonaiTritonError(f"the network {reason}")


def _forms(
    network: nn.Module, example: torch.Tensor, *, half: bool
) -> Iterator[Callable[[], torch.jit.ScriptModule]]:
    """Yield ways to compile the network, starting with the one that keeps most of its own code."""

    def served(inner: Any) -> Any:
        outer = _HalfOnGpu(inner, copy.deepcopy(inner).half()) if half else _Contiguous(inner)
        return torch.jit.script(outer.eval())  # Triton never calls eval

    if (scripted := _scripted(network)) is not None:
        yield lambda: served(scripted)
        kept = ["training", "half_unless_it_overflows"] if half else ["training"]
        # Freezing drops the branches that the network's settings never take, and keeps those
        # that depend on the input's size.
        yield lambda: _on_any_device(
            torch.jit.freeze(served(scripted), kept, optimize_numerics=False)
        )
    if not isinstance(network, torch.jit.ScriptModule):
        yield lambda: served(_on_any_device(torch.jit.trace(network, example, check_trace=False)))


def _scripted(network: nn.Module) -> Any:
    try:
        scripted: Any = torch.jit.script(network)
    except Exception:
        return None
    # Scripted, torchvision's Inception returns a tuple.
    return scripted if str(scripted.forward.schema.returns[0].type) == "Tensor" else None


def _on_any_device(compiled: Any) -> Any:
    """Tracing and freezing record a device as the constant "cpu"; make it the input's again."""
    for module in compiled.modules():
        for name in module._c._method_names():
            graph = module._c._get_method(name).graph
            tensor = next((i for i in graph.inputs() if i.type().kind() == "TensorType"), None)
            for node in list(graph.findAllNodes("prim::Constant")) if tensor else []:
                if node.output().type().kind() == "DeviceObjType":
                    device = graph.create("prim::device", [tensor]).insertBefore(node)
                    device.output().setType(node.output().type())
                    node.output().replaceAllUsesWith(device.output())
                    node.destroy()
    return compiled
