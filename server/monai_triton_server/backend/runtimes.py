"""Python-based stand-ins for the libtorch and ONNX Runtime backends, which the wheel lacks."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton._extras import needs_extra
from monai_triton_server.backend.tensors import prepare_device, to_torch, to_triton


class _Runtime:
    """Runs the requests of a dynamic batch as one call, and parts the outputs again."""

    default_file: str

    def initialize(self, args: dict[str, str]) -> None:
        self.config = json.loads(args["model_config"])
        self.device = prepare_device(args)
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
            # TorchScript's message is a traceback, of which the last line is the cause.
            cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
            failure = pb_utils.TritonError(cause)
            return [pb_utils.InferenceResponse(output_tensors=[], error=failure) for _ in requests]

    @torch.inference_mode()
    def _respond(self, requests: list[Any]) -> list[Any]:
        parts = [
            [to_torch(pb_utils.get_input_tensor_by_name(r, name)).to(self.device) for r in requests]
            for name in self.inputs
        ]
        outputs = self.run([torch.cat(p) if len(p) > 1 else p[0] for p in parts])
        sizes = [len(part) for part in parts[0]]
        shares = [o.split(sizes) if len(requests) > 1 else [o] for o in outputs]
        return [
            pb_utils.InferenceResponse(
                output_tensors=[to_triton(*pair) for pair in zip(self.outputs, share, strict=True)]
            )
            for share in zip(*shares, strict=True)
        ]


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
            providers.insert(0, (cuda, {"device_id": self.device.index}))
        self.device = torch.device("cpu")  # the session takes and gives host arrays
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would spin against the pipeline's process.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(str(file), options, providers=providers)

    def run(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(self.inputs, inputs, strict=True)}
        return [torch.from_numpy(array) for array in self._session.run(self.outputs, feed)]
