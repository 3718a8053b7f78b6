"""A network as a TorchScript file that the libtorch of every listed Triton can load."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of
from monai_triton_server.runtimes.torchscript import operators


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


def to_torchscript(network: nn.Module, example: torch.Tensor, *, half: bool) -> Any:
    """The first form that holds no operator that is too new."""
    reason = ""
    for form in _forms(network, example, half=half):
        try:
            module = form()
            unknown = operators.too_new(module)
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
    """From the one that keeps most of the network's own code to the one that keeps least."""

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
