"""Python-based stand-ins for the libtorch and ONNX Runtime backends, which the wheel lacks."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core.extras import needs_extra
from monai_triton_server.backend.tensors import (
    HOST_TENSORS,
    fall_back_to_cpu,
    prepare_device,
    to_torch,
    to_triton,
)
from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import cause_of, is_out_of_memory

# By default, every cuDNN algorithm is timed again for each new batch size and tile shape.
_QUICK_SEARCH = {"cudnn_conv_algo_search": "HEURISTIC"}


class _Runtime:
    """Runs the requests of a dynamic batch as one call, and parts the outputs again."""

    default_file: str

    def initialize(self, args: dict[str, str]) -> None:
        self.config = json.loads(args["model_config"])
        self.device, _ = prepare_device(args)
        self.input_device = self.device
        self.inputs = [tensor["name"] for tensor in self.config["input"]]
        self.outputs = [tensor["name"] for tensor in self.config["output"]]
        name = self.config.get("default_model_filename")
        # Triton names the Python runtime's own file here when the config names none.
        name = self.default_file if name in (None, "", "model.py") else name
        self.load(Path(pb_utils.get_model_dir()) / name)

    def load(self, file: Path) -> None:
        raise NotImplementedError

    def run(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The values of `self.outputs`, given those of `self.inputs`."""
        raise NotImplementedError

    def execute(self, requests: list[Any]) -> list[Any]:
        try:
            return self._respond(requests)
        except Exception as error:
            pb_utils.Logger.log_error(str(error))
            cause, exhausted = cause_of(error), is_out_of_memory(error)
        if exhausted:  # out here the traceback is gone, and the tensors that it held
            memory.release_cached()
        failure = pb_utils.TritonError(f"out of memory: {cause}" if exhausted else cause)
        return [pb_utils.InferenceResponse(output_tensors=[], error=failure) for _ in requests]

    @torch.inference_mode()
    def _respond(self, requests: list[Any]) -> list[Any]:
        parts = [
            [
                to_torch(pb_utils.get_input_tensor_by_name(r, name)).to(self.input_device)
                for r in requests
            ]
            for name in self.inputs
        ]
        outputs = self.run([torch.cat(p) if len(p) > 1 else p[0] for p in parts])
        sizes = [len(part) for part in parts[0]]
        shares = [o.split(sizes) if len(requests) > 1 else [o] for o in outputs]
        return [
            self._answer(*pair) for pair in zip(requests, zip(*shares, strict=True), strict=True)
        ]

    def _answer(self, request: Any, outputs: Sequence[torch.Tensor]) -> Any:
        """On the device that computed it, from which the pipeline learns where that was."""
        device = "cpu" if json.loads(request.parameters()).get(HOST_TENSORS) else self.device
        pairs = zip(self.outputs, outputs, strict=True)
        return pb_utils.InferenceResponse(
            output_tensors=[to_triton(name, tensor.to(device)) for name, tensor in pairs]
        )


class TorchScriptRuntime(_Runtime):
    default_file = "model.pt"

    def load(self, file: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self._module = torch.jit.load(file, map_location=self.device)
        # As in libtorch's backend: by forward's argument names, else by `__<index>`, else in order.
        arguments = [argument.name for argument in self._module.forward.schema.arguments[1:]]
        if set(self.inputs) <= set(arguments):
            self.inputs.sort(key=arguments.index)
        else:
            self.inputs = [
                name for _, name in sorted(zip(_indices(self.inputs), self.inputs, strict=True))
            ]
        self._positions = _indices(self.outputs)
        flag = self.config.get("parameters", {}).get("DISABLE_OPTIMIZED_EXECUTION", {})
        self._optimize = flag.get("string_value", "false").lower() != "true"

    def run(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.jit.optimized_execution(self._optimize):
            result = self._module(*inputs)
        results = [result] if isinstance(result, torch.Tensor) else result
        return [results[position] for position in self._positions]


def _indices(names: list[str]) -> list[int]:
    found = [int(match[1]) for name in names if (match := re.search(r"__(\d+)$", name))]
    return found if len(found) == len(names) else list(range(len(names)))


class OnnxRuntime(_Runtime):
    default_file = "model.onnx"

    def load(self, file: Path) -> None:
        with needs_extra("onnx", "Serving an ONNX model"):
            import onnxruntime

        providers: list[Any] = ["CPUExecutionProvider"]
        cuda = "CUDAExecutionProvider"
        if self.device.type == "cuda" and cuda in onnxruntime.get_available_providers():
            providers.insert(0, (cuda, {"device_id": self.device.index, **_QUICK_SEARCH}))
        self.input_device = torch.device("cpu")  # the session takes and gives host arrays
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would spin against the pipeline's process.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(str(file), options, providers=providers)
        if self.device.type == "cuda" and cuda not in self._session.get_providers():
            reason = "this onnxruntime cannot use a GPU (onnxruntime-gpu, in its place, can)"
            fall_back_to_cpu(self.config["name"], reason)
            self.device = torch.device("cpu")

    def run(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(self.inputs, inputs, strict=True)}
        return [torch.from_numpy(array) for array in self._session.run(self.outputs, feed)]
