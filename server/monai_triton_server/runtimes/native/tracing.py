"""Find the layers that a network runs, by giving it a tensor that has a shape and no values.

The network's own code takes every branch, so the graph is right for that shape by construction.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_triton_server.runtimes.native.graph import (
    Activation,
    Add,
    Concatenate,
    Convolve,
    Interpolate,
    Node,
    NoNativeFormError,
    Rescale,
    Triple,
)

_Call = SimpleNamespace  # an operator's arguments by name, with a `Node` for each traced tensor


def trace(network: Callable[[torch.Tensor], torch.Tensor], shape: Sequence[int]) -> Node:
    """Return the network's output for one window of this shape, which has its channels first."""
    if len(shape) != 4:
        raise NoNativeFormError("it is not a 3-D network")
    tracer = _Tracer()
    # In inference mode, operators such as `group_norm` arrive whole.
    with torch.inference_mode():
        window = tracer.tensor(Node(shape[0], tuple(shape[1:])))
        try:
            with tracer:
                return tracer.nodes[id(network(window))][0]
        except Exception as error:  # TorchScript turns the tracer's own error into text
            raise NoNativeFormError(tracer.fault or "its layers cannot be traced") from error


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[int, tuple[Node, torch.Tensor]] = {}  # the tensor keeps its id taken
        self.fault: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def tensor(self, node: Node, existing: torch.Tensor | None = None) -> torch.Tensor:
        """Return a tensor that stands for the node from now on."""
        shape = (1, node.channels, *node.size)
        tensor = torch.empty(shape, device="meta") if existing is None else existing
        self.nodes[id(tensor)] = node, tensor
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "size" or not any(id(x) in self.nodes for x in tree_leaves((args, kwargs))):
            result = func(*args, **kwargs)  # of weights or sizes alone
            # Weights that were moved to the input's device have lost their values.
            _require(not any(getattr(x, "is_meta", False) for x in tree_leaves(result)))
            return result
        arguments = func._schema.arguments
        given = {a.name: a.default_value for a in arguments} | kwargs
        given |= {a.name: value for a, value in zip(arguments, args, strict=False)}
        call = _Call(**{key.replace("self", "input"): self._seen(v) for key, v in given.items()})
        try:
            node = _OPERATORS[name.rstrip("_")](call)
        except (KeyError, AttributeError, NoNativeFormError):
            self.fault = f"it runs {name} in a way that has no native kernel"
            raise
        aliases = name.endswith("_") or node is getattr(call, "input", None)
        return self.tensor(node, args[0] if aliases and name != "clone" else None)

    def _seen(self, value: object) -> object:
        if isinstance(value, list):
            return [self._seen(each) for each in value]
        return self.nodes[id(value)][0] if id(value) in self.nodes else value


def _require(condition: object) -> None:
    if not condition:
        raise NoNativeFormError


def _triple(values: Sequence[int]) -> Triple:
    return tuple(values) * (3 // len(values))


def _each_channel(values: torch.Tensor | float | None, default: float, node: Node) -> torch.Tensor:
    tensor = torch.as_tensor(default if values is None else values).detach()
    return tensor.double().expand(node.channels)


def _convolve(call: _Call, transposed: bool) -> Node:
    weight = call.weight.detach().transpose(0, 1) if transposed else call.weight.detach()
    _require(call.groups == 1 and weight.dim() == 5 and not isinstance(call.padding, str))
    _require(weight.shape[1] == call.input.channels and weight.dtype == torch.float32)
    geometry = [_triple(each) for each in (call.stride, call.padding, call.dilation)]
    extra = _triple(call.output_padding if transposed else [0])
    size = tuple(
        (n - 1) * s - 2 * p + d * (k - 1) + e + 1
        if transposed
        else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, e, s, p, d in zip(
            call.input.size, weight.shape[2:], extra, *geometry, strict=True
        )
    )
    _require(min(size) > 0)
    stride, padding, dilation = geometry
    operation = Convolve(weight, call.bias, stride, padding, dilation, transposed)
    return Node(len(weight), size, operation, (call.input,))


def _after(call: _Call, operation: Rescale | Activation) -> Node:
    return Node(call.input.channels, call.input.size, operation, (call.input,))


def _norm(call: _Call, groups: int | None) -> Node:
    """Without `groups`, the norm uses the moments that it has stored."""
    scale, shift = (
        _each_channel(call.weight, 1, call.input),
        _each_channel(call.bias, 0, call.input),
    )
    if groups:
        return _after(call, Rescale(scale, shift, groups, call.eps))
    _require(not getattr(call, "training", False))
    scale = scale / (call.running_var.double() + call.eps).sqrt()
    return _after(call, Rescale(scale, shift - call.running_mean * scale))


def _leaky(call: _Call, slopes: torch.Tensor | float) -> Node:
    return _after(call, Activation(_each_channel(slopes, 0, call.input)))


def _add(call: _Call) -> Node:
    first, second = call.input, call.other
    _require(call.alpha == 1 and (first.channels, first.size) == (second.channels, second.size))
    return Node(first.channels, first.size, Add(), (first, second))


def _concatenate(call: _Call) -> Node:
    _require(call.dim == 1 and len({node.size for node in call.tensors}) == 1)
    channels = sum(node.channels for node in call.tensors)
    return Node(channels, call.tensors[0].size, Concatenate(), tuple(call.tensors))


def _interpolate(call: _Call, along: Callable[[torch.Tensor, int], torch.Tensor]) -> Node:
    """Learn each axis' map from what torch's 1-D operator does to an identity matrix."""
    maps = tuple(along(torch.eye(n)[None], axis)[0].T for axis, n in enumerate(call.input.size))
    _require(all(each.count_nonzero(1).max() <= 2 for each in maps))
    return Node(call.input.channels, tuple(map(len, maps)), Interpolate(maps), (call.input,))


def _upsample(call: _Call, mode: str) -> Node:
    def along(identity: torch.Tensor, axis: int) -> torch.Tensor:
        size, factor = (each and each[axis] for each in (call.output_size, call.scale_factors))
        corners = getattr(call, "align_corners", None)
        result: torch.Tensor = F.interpolate(identity, size, factor, mode, corners)
        return result

    return _interpolate(call, along)


def _average(call: _Call) -> Node:
    _require(call.divisor_override is None)
    kernel, stride = _triple(call.kernel_size), _triple(call.stride or call.kernel_size)
    padding, rest = _triple(call.padding), (call.ceil_mode, call.count_include_pad)
    return _interpolate(call, lambda x, a: F.avg_pool1d(x, kernel[a], stride[a], padding[a], *rest))


def _unchanged(call: _Call, condition: bool = True) -> Node:
    _require(condition)
    node: Node = call.input
    return node


_OPERATORS: dict[str, Callable[[_Call], Node]] = {
    "conv3d": lambda call: _convolve(call, False),
    "conv_transpose3d": lambda call: _convolve(call, True),
    "_convolution": lambda call: _convolve(call, call.transposed),  # as tracing records both
    "group_norm": lambda call: _norm(call, call.num_groups),
    "instance_norm": lambda call: _norm(call, call.input.channels * call.use_input_stats),
    "batch_norm": lambda call: _norm(call, None),
    "relu": lambda call: _leaky(call, 0.0),
    "leaky_relu": lambda call: _leaky(call, call.negative_slope),
    "prelu": lambda call: _leaky(call, call.weight),
    "mish": lambda call: _after(call, Activation(None)),
    "add": _add,
    "cat": _concatenate,
    "upsample_trilinear3d": lambda call: _upsample(call, "linear"),
    "upsample_nearest3d": lambda call: _upsample(call, "nearest"),
    "avg_pool3d": _average,
    "dropout": lambda call: _unchanged(call, not call.train),
    "feature_dropout": lambda call: _unchanged(call, not call.train),
    "contiguous": _unchanged,
    "clone": _unchanged,
    "slice": lambda call: _unchanged(call, call.dim == 0 and not call.start and call.end != 0),
}
