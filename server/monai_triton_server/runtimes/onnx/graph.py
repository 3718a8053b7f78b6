"""A network as an ONNX file that agrees with its config, as Triton's backend demands."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_triton.core.extras import needs_extra
from monai_triton_server.repository.files import digest
from monai_triton_server.runtimes import probes

Dims = dict[str, tuple[int, ...]]  # of the input and then the output, batch first; -1 is free


def _libraries() -> tuple[Any, Any]:
    with needs_extra("onnx", "--runtime onnx"):
        import onnx
        import onnxruntime
    return onnx, onnxruntime


def write_onnx(network: nn.Module, example: torch.Tensor, dims: Dims, file: Path) -> None:
    onnx, _ = _libraries()
    names = list(dims)
    free = {
        name: {axis: f"size_{axis}" for axis, size in enumerate(sizes) if size < 0}
        for name, sizes in dims.items()
    }
    torch.onnx.export(
        network,
        (example,),
        file,
        input_names=names[:1],
        output_names=names[1:],
        dynamic_axes=free,
        opset_version=17,
        dynamo=False,
    )
    # TensorRT's cache tells graphs apart by their names, and not by their weights.
    model = onnx.compose.add_prefix(
        onnx.load(file), f"w{digest(file)[:16]}", rename_inputs=False, rename_outputs=False
    )
    model.graph.name = f"w{digest(file)[:16]}"
    # The backend compares shapes exactly, and the exporter leaves open what it could not infer.
    for tensor in (*model.graph.input, *model.graph.output):
        for axis, dim in enumerate(tensor.type.tensor_type.shape.dim):
            if axis in free[tensor.name]:
                dim.dim_param = free[tensor.name][axis]
            else:
                dim.dim_value = dims[tensor.name][axis]
    onnx.save(model, file)


def load_onnx(file: Path) -> tuple[probes.Network, Dims]:
    """The network, and the shapes that ONNX Runtime reports for it."""
    session = _libraries()[1].InferenceSession(str(file), providers=["CPUExecutionProvider"])
    tensors = (*session.get_inputs(), *session.get_outputs())
    dims = {t.name: tuple(n if isinstance(n, int) else -1 for n in t.shape) for t in tensors}

    def network(batch: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {tensors[0].name: batch.numpy()})[0])

    return network, dims
