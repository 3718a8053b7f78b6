"""The formats that a network is served in. A new one is a package, and an entry in `RUNTIMES`."""

import zipfile

from monai_triton_server.runtimes.base import Runtime

# By the name that `add --runtime` takes.
RUNTIMES = {
    "torchscript": Runtime(
        title="TorchScript",
        platform="pytorch_libtorch",
        backend="pytorch",
        file="model.pt",
        # The JIT would profile and recompile for every new batch size and tile shape.
        parameters={"DISABLE_OPTIMIZED_EXECUTION": "true"},
        exporter=f"{__name__}.torchscript.exporting:TorchScriptExporter",
        loader=f"{__name__}.torchscript.loading:TorchScriptNetwork",
        looks_whole=zipfile.is_zipfile,
        takes_gpu_tensors=True,
        has_folds=True,
    ),
    "onnx": Runtime(
        title="ONNX",
        platform="onnxruntime_onnx",
        backend="onnxruntime",
        file="model.onnx",
        # The default times every cuDNN algorithm again for each new batch size and tile shape.
        parameters={"cudnn_conv_algo_search": "1"},
        exporter=f"{__name__}.onnx.exporting:OnnxExporter",
        loader=f"{__name__}.onnx.loading:OnnxNetwork",
        has_tensorrt=True,
    ),
    "aoti": Runtime(
        title="AOTInductor",
        platform="torch_aoti",
        backend="pytorch",
        file="model.pt2",
        parameters={},
        exporter=f"{__name__}.aoti.exporting:AotiExporter",
        loader=f"{__name__}.aoti.loading:AotiNetwork",
        looks_whole=zipfile.is_zipfile,
        takes_gpu_tensors=True,
        is_compiled=True,
        tensor_names=("INPUT__0", "OUTPUT__0"),
        first_triton="26.06",  # the platform came in 26.03, but without batches
    ),
}
PORTABLE = RUNTIMES["torchscript"]  # its file lies beside a compiled one, and runs on any machine
