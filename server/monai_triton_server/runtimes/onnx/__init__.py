"""ONNX, for Triton's ONNX Runtime backend."""

from monai_triton_server.runtimes.base import Runtime

RUNTIME = Runtime(
    title="ONNX",
    platform="onnxruntime_onnx",
    backend="onnxruntime",
    file="model.onnx",
    # The default times every cuDNN algorithm again for each new batch size and tile shape.
    parameters={"cudnn_conv_algo_search": "1"},
    exporter=f"{__name__}.exporting:OnnxExporter",
    loader=f"{__name__}.loading:load",
    has_tensorrt=True,
)
