"""A network as an ONNX file that agrees with its config, and TensorRT's part of that config."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from monai_triton.core.errors import MonaiTritonError
from monai_triton.extras import needs_extra
from monai_triton_server.messages import explained
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF
from monai_triton_server.runtimes import probes
from monai_triton_server.runtimes.base import ModelConfig
from monai_triton_server.runtimes.export import Exporter, NetworkProbe

with needs_extra("onnx", "--runtime onnx"):
    import onnx
    import onnxruntime

_PROFILE = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


class OnnxExporter(Exporter):
    """Leaves the network as it is, since ONNX Runtime optimises graphs by itself."""

    @property
    def _dims(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the input and the output, batch first. -1 stands for any size."""
        return {t.name: (-1, *t.dims) for t in (*self.config.input, *self.config.output)}

    def write(self, network: torch.nn.Module, file: Path, probe: NetworkProbe) -> bool:
        """Write the file, which always computes in float32."""
        dims, names = self._dims, list(self._dims)
        free = {n: {a: f"size_{a}" for a, size in enumerate(dims[n]) if size < 0} for n in names}
        with explained("the network cannot be exported to ONNX"):
            torch.onnx.export(
                network,
                (probes.noise(1, *self.shape),),
                file,
                input_names=names[:1],
                output_names=names[1:],
                dynamic_axes=free,
                opset_version=17,
                dynamo=False,
            )
            # TensorRT's cache tells graphs apart by their names, and not by their weights.
            prefix = f"w{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}"
            model = onnx.load(file)
            model = onnx.compose.add_prefix(
                model, prefix, rename_inputs=False, rename_outputs=False
            )
            model.graph.name = prefix
            # Triton compares shapes exactly, and torch leaves open what it could not infer.
            for tensor in (*model.graph.input, *model.graph.output):
                for axis, dim in enumerate(tensor.type.tensor_type.shape.dim):
                    if axis in free[tensor.name]:
                        dim.dim_param = free[tensor.name][axis]
                    else:
                        dim.dim_value = dims[tensor.name][axis]
            onnx.save(model, file)
        return False

    def check(self, file: Path) -> None:
        """Refuse shapes, as ONNX Runtime reports them, that are not the config's."""
        session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
        tensors = (*session.get_inputs(), *session.get_outputs())
        dims = {t.name: tuple(n if isinstance(n, int) else -1 for n in t.shape) for t in tensors}
        if dims != self._dims:
            raise MonaiTritonError(f"the ONNX file's shapes are {dims}, and not {self._dims}")

    def tune(
        self,
        network: ModelConfig,
        pipeline: ModelConfig,
        plans: Sequence[Plan],
        tensorrt: bool,
        recorded: bool,
    ) -> None:
        """Turn TensorRT on if asked. Wherever it is on, give it a shape profile and a cache."""
        accelerators = network.optimization.execution_accelerators.gpu_execution_accelerator
        if tensorrt and not any(accelerator.name == "tensorrt" for accelerator in accelerators):
            accelerators.add(name="tensorrt", parameters={"precision_mode": "FP16"})
        for settings in (a.parameters for a in accelerators if a.name == "tensorrt"):
            half = settings.get("precision_mode") == "FP16"
            pipeline.parameters[TENSORRT_HALF].string_value = str(half).lower()
            # A graph with no recorded digest may not be named by its weights, and the cache
            # would then run another version's engine for it.
            if recorded and "trt_engine_cache_enable" not in settings:
                settings["trt_engine_cache_enable"] = "true"
                settings["trt_engine_cache_path"] = f"/tmp/tensorrt-engines-{network.name}"
            if shapes := _profile(network, plans):
                for key, shape in zip(_PROFILE, shapes, strict=True):
                    settings[key] = f"{network.input[0].name}:{'x'.join(map(str, shape))}"
                pipeline.parameters[FIXED_WINDOWS].string_value = "true"
            elif pipeline.parameters.pop(FIXED_WINDOWS, None) is not None:
                for key in _PROFILE:  # `add` wrote them, and they do not fit the new version
                    settings.pop(key, None)


def _profile(network: ModelConfig, plans: Sequence[Plan]) -> list[list[int]] | None:
    """Return the least, the usual and the largest input, or None if the size follows the scan's."""
    channels, *dims = network.input[0].dims
    windows = [dims if min(dims) > 0 else plan.parts[0].tiling.network_window for plan in plans]
    if not all(windows):
        return None
    sides = list(zip(*(window or () for window in windows), strict=True))
    return [
        [1, channels, *map(min, sides)],
        [plans[-1].networks[0].gpu_batch, channels, *(side[-1] for side in sides)],
        [network.max_batch_size, channels, *map(max, sides)],
    ]
