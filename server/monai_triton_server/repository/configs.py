"""The config.pbtxt of each kind of model."""

from dataclasses import asdict, dataclass

from tritonclient.grpc import model_config_pb2 as pb

from monai_triton.core import contract
from monai_triton_server.plan.compiler import compile_tiling
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.repository.layout import ARCHIVE, ENVIRONMENT, ModelConfig
from monai_triton_server.sources.bundle.find import Recipe

_QUEUE_LENGTH = 16
_WINDOW_BATCHING_US = 2_000
_FILE_BATCH, _FILE_BATCHING_US = 12, 50_000  # as in MONAI's Triton demo
_ANY_VOLUME = (-1, -1, -1)
_WARMUP = "zeros"


@dataclass(frozen=True)
class Serving:
    """The options of `add` that tune a model. What is not given stays as the config has it."""

    gpus: tuple[int, ...] = ()
    instances: int | None = None
    dynamic_batching: bool = False
    tensorrt: bool = False


def base_config(name: str, max_batch_size: int, **fields: str) -> ModelConfig:
    config = pb.ModelConfig(name=name, max_batch_size=max_batch_size, **fields)
    config.version_policy.all.SetInParent()  # so that a client can pin one
    return config


def python_config(name: str, max_batch_size: int) -> ModelConfig:
    config = base_config(name, max_batch_size, backend="python")
    config.instance_group.add(count=1)  # with no kind: a GPU if there is one, else the CPU
    # Triton limits a queue only under dynamic batching, even with batches of one.
    config.dynamic_batching.default_queue_policy.max_queue_size = _QUEUE_LENGTH * max_batch_size
    set_parameters(config, {ENVIRONMENT: f"$$TRITON_MODEL_DIRECTORY/{ARCHIVE}"})
    set_parameters(config, {name: str(limit) for name, limit in asdict(contract.Limits()).items()})
    return config


def set_parameters(config: ModelConfig, parameters: dict[str, str]) -> None:
    for name, value in parameters.items():
        config.parameters[name].string_value = value


def published(spec: Plan) -> dict[str, str]:
    """What a client needs to know before it sends a scan."""
    return {
        "task": spec.task,
        "modality": spec.input.modality or "",
        "channels": ",".join(spec.input.channels),
        "spacing_mm": ",".join(f"{mm:g}" for mm in spec.spacing_mm or ()),
        "any_axis_order": str(spec.any_axis_order).lower(),
    }


def segmentation_config(name: str, spec: Plan, input_type: str) -> ModelConfig:
    config = python_config(name, 1)
    set_parameters(config, {"FORCE_CPU_ONLY_INPUT_TENSORS": "no", **published(spec)})
    channels = len(spec.input.channels)
    config.input.add(
        name=contract.IMAGE,
        data_type=f"TYPE_{input_type.upper()}",
        dims=(channels, *_ANY_VOLUME) if channels > 1 else _ANY_VOLUME,
    )
    dims = (spec.mask_channels, *(spec.mask_shape or _ANY_VOLUME))
    if spec.mask_shape:  # the tutorial's contract
        mask_type = contour_type = "TYPE_FP32"
    else:
        mask_type, contour_type = "TYPE_UINT16" if spec.wide_labels else "TYPE_UINT8", "TYPE_UINT8"
        config.input.add(name=contract.AFFINE, data_type="TYPE_FP64", dims=(4, 4), optional=True)
    config.output.add(name=contract.MASK, data_type=mask_type, dims=dims)
    config.output.add(name=contract.CONTOUR, data_type=contour_type, dims=dims)
    config.output.add(name=contract.REPORT, data_type="TYPE_UINT8", dims=(-1,))
    return config


def classification_config(name: str, spec: Plan) -> ModelConfig:
    config = python_config(name, _FILE_BATCH)
    set_parameters(config, published(spec))
    config.dynamic_batching.preferred_batch_size.extend(range(2, _FILE_BATCH + 1, 2))
    config.dynamic_batching.max_queue_delay_microseconds = _FILE_BATCHING_US
    config.input.add(name=contract.IMAGE, data_type="TYPE_STRING", dims=(1,))
    config.output.add(name=contract.OUTPUT, data_type="TYPE_STRING", dims=(1,))
    config.output.add(name=contract.REPORT, data_type="TYPE_UINT8", dims=(-1,))
    return config


def network_config(
    spec: PipelineSpec, recipe: Recipe, shape: tuple[int, ...], runtime: str
) -> ModelConfig:
    """`shape` is that of a typical input, channels first."""
    platform = "onnxruntime_onnx" if runtime == "onnx" else "pytorch_libtorch"
    # Room for two scans' windows, which dynamic batching may join.
    batch = 2 * spec.network.gpu_batch if spec.task == "segmentation" else _FILE_BATCH
    batch = recipe.network_batch or batch
    config = base_config(spec.network.model, batch, platform=platform)
    sizes = recipe.network_shape or (-1,) * (len(shape) - 1)
    scores = sizes if spec.task == "segmentation" else ()
    config.input.add(name=spec.network.input, data_type="TYPE_FP32", dims=(shape[0], *sizes))
    config.output.add(
        name=spec.network.output, data_type="TYPE_FP32", dims=(spec.network.out_channels, *scores)
    )
    config.instance_group.add(count=1)
    if runtime == "onnx":
        # The default times every cuDNN algorithm again for each new batch size and tile shape.
        set_parameters(config, {"cudnn_conv_algo_search": "1"})
    else:
        # The JIT would profile and recompile for every new batch size and tile shape.
        set_parameters(config, {"DISABLE_OPTIMIZED_EXECUTION": "true"})
    # Only here: Triton would warm a pipeline up before its network has loaded.
    if compile_tiling(spec.inferer).window or recipe.network_shape:
        warmup = config.model_warmup.add(name=_WARMUP, batch_size=spec.network.gpu_batch)
        zeros = warmup.inputs[spec.network.input]
        zeros.data_type, zeros.zero_data = pb.TYPE_FP32, True
        zeros.dims.extend(shape)
    return config


def make_room(network: ModelConfig, fresh: ModelConfig, spec: PipelineSpec) -> None:
    """One config serves every version of a network, so it must also suit the one being added."""
    if network.max_batch_size < min(spec.network.most_windows, fresh.max_batch_size):
        network.max_batch_size = fresh.max_batch_size
    wanted = [dict(warmup.inputs) for warmup in fresh.model_warmup]
    for warmup in list(network.model_warmup):
        # No one input may suit both windows, and a warm-up that fails would fail the load.
        if warmup.name == _WARMUP and dict(warmup.inputs) not in wanted:
            network.model_warmup.remove(warmup)


def tune(pipeline: ModelConfig, network: ModelConfig, serving: Serving) -> None:
    for config in (pipeline, network):
        if not config.instance_group:
            config.instance_group.add(count=1)
        if serving.gpus:
            config.instance_group[0].kind = pb.ModelInstanceGroup.KIND_GPU
            config.instance_group[0].gpus[:] = serving.gpus
    if serving.instances:
        pipeline.instance_group[0].count = serving.instances
    if serving.dynamic_batching:
        network.dynamic_batching.max_queue_delay_microseconds = _WINDOW_BATCHING_US
