"""TensorRT's part of an ONNX network's config: its shape profile and its cache of engines."""

from collections.abc import Sequence

from monai_triton_server.plan.compiler import compile_tiling
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF, PipelineSpec
from monai_triton_server.repository.configs import set_parameters
from monai_triton_server.repository.layout import ModelConfig

_PROFILE = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


def accelerate(
    network: ModelConfig,
    pipeline: ModelConfig,
    specs: Sequence[PipelineSpec],
    *,
    asked: bool,
    cacheable: bool,
) -> None:
    """Turn TensorRT on if `asked`; wherever it is on, fit it to all `specs`, the newest last.

    Engines are `cacheable` if each version's graph is named by its weights. The cache goes by
    names alone, so it would otherwise run one version's engine for another.
    """
    accelerators = network.optimization.execution_accelerators.gpu_execution_accelerator
    if asked and not any(accelerator.name == "tensorrt" for accelerator in accelerators):
        accelerators.add(name="tensorrt", parameters={"precision_mode": "FP16"})
    for settings in (a.parameters for a in accelerators if a.name == "tensorrt"):
        set_parameters(
            pipeline, {TENSORRT_HALF: str(settings.get("precision_mode") == "FP16").lower()}
        )
        if cacheable and "trt_engine_cache_enable" not in settings:
            settings["trt_engine_cache_enable"] = "true"
            settings["trt_engine_cache_path"] = f"/tmp/tensorrt-engines-{network.name}"
        if shapes := _profile(network, specs):
            for key, shape in zip(_PROFILE, shapes, strict=True):
                settings[key] = f"{network.input[0].name}:{'x'.join(map(str, shape))}"
            set_parameters(pipeline, {FIXED_WINDOWS: "true"})
        elif pipeline.parameters.pop(FIXED_WINDOWS, None) is not None:
            for key in _PROFILE:  # ours, and too narrow for the new version
                settings.pop(key, None)


def _profile(network: ModelConfig, specs: Sequence[PipelineSpec]) -> list[list[int]] | None:
    """The least, the usual and the largest input; None if its size follows the scan's."""
    channels, *dims = network.input[0].dims
    windows = [dims if min(dims) > 0 else compile_tiling(s.inferer).window for s in specs]
    if not all(windows):
        return None
    sides = list(zip(*(window or () for window in windows), strict=True))
    return [
        [1, channels, *map(min, sides)],
        [specs[-1].network.gpu_batch, channels, *(side[-1] for side in sides)],
        [network.max_batch_size, channels, *map(max, sides)],
    ]
