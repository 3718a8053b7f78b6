"""The formats that a network is served in. A new one is a `Runtime`, and a line in `RUNTIMES`."""

from monai_triton_server.runtimes import onnx, torchscript

# By the name that `add --runtime` takes.
RUNTIMES = {
    "torchscript": torchscript.RUNTIME,
    "onnx": onnx.RUNTIME,
}
