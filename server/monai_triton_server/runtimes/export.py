"""Write a network as TorchScript or ONNX, checked against the original at each step."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.engine.faults import cause_of
from monai_triton_server.plan.compiler import compile_tiling
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.repository.layout import ModelConfig
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.onnx.graph import Dims, load_onnx, write_onnx
from monai_triton_server.runtimes.torchscript import operators
from monai_triton_server.runtimes.torchscript.rewrites import REWRITES
from monai_triton_server.runtimes.torchscript.scripting import to_torchscript
from monai_triton_server.sources.bundle.config import explained

_HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Exported:
    file: Path
    network: probes.Network  # loaded back from the file
    stride: int | None
    half_on_gpu: bool
    rewrites: tuple[str, ...]
    probe_shape: tuple[int, ...]


@torch.no_grad()
def export_network(
    original: nn.Module,
    spec: PipelineSpec,
    shape: tuple[int, ...],
    config: ModelConfig,
    *,
    input_range: tuple[float, float],
    file: Path,
    say: Callable[[str], None],
) -> Exported:
    """`shape` is one input's, channels first; `config` is the network's; `file` sets the format."""
    file.parent.mkdir(exist_ok=True)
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
    as_it_is = file.suffix == ".onnx" or isinstance(original, torch.jit.ScriptModule)
    network, rewrites = (original, ()) if as_it_is else _rewrite(original, sample, expected, say)
    resizable = compile_tiling(spec.inferer).window is not None
    stride = probes.find_stride(network, shape[0], sample.shape[2]) if resizable else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates the formats that Triton serves
        if file.suffix == ".onnx":
            half = False
            with explained("the network cannot be exported to ONNX"):
                write_onnx(network, probes.noise(1, *shape), _dims(config), file)
        else:
            half = bool(stride) and survives_half(network, sample[:1], input_range)
            module = to_torchscript(network, probes.noise(1, *shape), half=half)
            # A trace can fix a type that the network's own code takes from its input.
            if half and not probes.agree(
                probes.attempt(module.half_unless_it_overflows, sample), expected, _HALF_TOLERANCE
            ):
                half, module = False, to_torchscript(network, probes.noise(1, *shape), half=False)
            module.save(str(file))
    loaded = _load(file, config)
    if not probes.agree(probes.attempt(loaded, sample), expected):
        # A trace may hold for its own size alone.
        stride, sample = None, probes.noise(2, *shape)
        if not probes.agree(probes.attempt(loaded, sample), original(sample.clone())):
            raise MonaiTritonError("the exported network does not give the original's scores")
    return Exported(file, loaded, stride, half, rewrites, tuple(sample.shape[1:]))


@torch.no_grad()
def stored_fault(
    file: Path, original: nn.Module, shape: tuple[int, ...], config: ModelConfig
) -> str | None:
    """Why a stored network cannot stand for `original`, if it cannot."""
    try:
        stored = _load(file, config)
    except Exception as error:
        return cause_of(error)
    for sample in (probes.small_input(original, shape), probes.noise(1, *shape)):
        if probes.agree(probes.attempt(stored, sample), original(sample.clone())):
            return None
    return "it does not give the scores of this bundle with these weights"


def _dims(config: ModelConfig) -> Dims:
    return {tensor.name: (-1, *tensor.dims) for tensor in (*config.input, *config.output)}


def _load(file: Path, config: ModelConfig) -> probes.Network:
    """Raises if one of NVIDIA's backends would refuse the file."""
    if file.suffix == ".onnx":
        network, dims = load_onnx(file)
        if dims != _dims(config):
            raise MonaiTritonError(f"the ONNX file's shapes are {dims}, and not {_dims(config)}")
        return network
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module: torch.jit.ScriptModule = torch.jit.load(file)
        if unknown := operators.too_new(module):
            raise MonaiTritonError(
                f"it holds {', '.join(unknown)}, which older Tritons cannot load"
            )
    return module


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


def survives_half(
    network: nn.Module, noise: torch.Tensor, input_range: tuple[float, float]
) -> bool:
    """On `noise` from 0 to 1, and on that noise spread over what the transforms really give."""
    halved, (low, high) = copy.deepcopy(network).half(), input_range
    for sample in [noise] if (low, high) == (0, 1) else [noise, low + noise * (high - low)]:
        scores = probes.attempt(halved, sample.half())
        if scores is None or not probes.agree(
            scores.float(), network(sample.clone()), _HALF_TOLERANCE
        ):
            return False
    return True
