"""The config.pbtxt of each kind of model."""

import re
from dataclasses import asdict, dataclass

from tritonclient.grpc import model_config_pb2 as pb

from monai_triton.core import contract
from monai_triton.core.contract import AFFINE, FILE, HEADER, IMAGE, MASK, OUTPUT, REPORT
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.stored import FOLD
from monai_triton_server.repository import card, layout
from monai_triton_server.repository.layout import set_parameters
from monai_triton_server.runtimes.base import ModelConfig, Runtime

_QUEUE_LENGTH = 16
_WINDOW_BATCHING_US = 2_000
_FILE_BATCH = 12  # as in MONAI's Triton demo
_ANY_VOLUME = (-1, -1, -1)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ServingOptions:
    """The options of `add` that tune a model. What is not given stays as the config has it."""

    gpus: tuple[int, ...] = ()
    instances: int | None = None
    dynamic_batching: bool = False
    tensorrt: bool = False


def model_name(text: str) -> str:
    """Return the text with `_` for each character that a model's name cannot have."""
    return re.sub(r"(?a)[^\w.-]", "_", text)


def _base_config(name: str, max_batch_size: int, **fields: str) -> ModelConfig:
    """Return a config with what all models have in common."""
    config = pb.ModelConfig(name=name, max_batch_size=max_batch_size, **fields)
    config.version_policy.all.SetInParent()  # so that a client can pin one
    return config


def _python_config(name: str, max_batch_size: int) -> ModelConfig:
    """Return the config of a model that runs in the packed environment, with the default limits."""
    config = _base_config(name, max_batch_size, backend="python")
    config.instance_group.add(count=1)  # with no kind: a GPU if there is one, else the CPU
    # Triton limits a queue only under dynamic batching, even with batches of one.
    config.dynamic_batching.default_queue_policy.max_queue_size = _QUEUE_LENGTH * max_batch_size
    set_parameters(config, {layout.ENVIRONMENT: f"$$TRITON_MODEL_DIRECTORY/{layout.ARCHIVE}"})
    limits = asdict(contract.Limits()).items()
    set_parameters(config, {name: str(limit) for name, limit in limits if name.startswith("max_")})
    return config


def segmentation_config(name: str, plan: Plan, input_type: str) -> ModelConfig:
    """Return the config of a pipeline that takes a scan's voxels, as `input_type`."""
    config = _python_config(name, 1)
    card.describe(config, plan)
    set_parameters(config, {"FORCE_CPU_ONLY_INPUT_TENSORS": "no"})
    channels = len(plan.input.channels)
    dims: Shape = (channels, *_ANY_VOLUME) if channels > 1 else _ANY_VOLUME
    config.input.add(name=IMAGE, data_type=f"TYPE_{input_type.upper()}", dims=dims)
    dims = (plan.mask_channels, *(plan.mask_shape or _ANY_VOLUME))
    if plan.mask_shape:  # the tutorial's clients expect floats, and send no affine
        mask_type = contour_type = "TYPE_FP32"
    else:
        mask_type, contour_type = "TYPE_UINT16" if plan.wide_labels else "TYPE_UINT8", "TYPE_UINT8"
        config.input.add(name=AFFINE, data_type="TYPE_FP64", dims=(4, 4), optional=True)
    config.output.add(name=MASK, data_type=mask_type, dims=dims)
    config.output.add(name=contract.CONTOUR, data_type=contour_type, dims=dims)
    config.output.add(name=REPORT, data_type="TYPE_UINT8", dims=(-1,))
    return config


def classification_config(name: str, plan: Plan) -> ModelConfig:
    """Return the config of a pipeline that takes image files' bytes, and batches them."""
    config = _python_config(name, _FILE_BATCH)
    card.describe(config, plan)
    # Files that wait while a batch runs form the next. With a delay besides the queue's limit,
    # Triton before 26.08 loses count of its idle instances, and slows down until it stalls.
    config.dynamic_batching.preferred_batch_size.extend(range(2, _FILE_BATCH + 1, 2))
    config.input.add(name=IMAGE, data_type="TYPE_STRING", dims=(1,))
    config.output.add(name=OUTPUT, data_type="TYPE_STRING", dims=(1,))
    config.output.add(name=REPORT, data_type="TYPE_UINT8", dims=(-1,))
    return config


def file_endpoint_configs(segmentation: ModelConfig, plan: Plan) -> list[ModelConfig]:
    """Return the configs that decode a .nii.gz, encode its mask, and join those to the pipeline."""
    if plan.task != "segmentation" or plan.mask_shape:
        raise MonaiTritonError("--file-endpoint is for models that give a mask on the scan's grid")
    name = segmentation.name
    tensors = {t.name: (t.data_type, t.dims) for t in (*segmentation.input, *segmentation.output)}
    tensors |= dict.fromkeys((FILE, HEADER, OUTPUT), (pb.TYPE_UINT8, [-1]))  # suits curl
    decode, encode = _python_config(f"{name}_decode", 1), _python_config(f"{name}_encode", 1)
    ensemble = _base_config(f"{name}_file", 1, platform="ensemble")
    if (taken := plan.networks[0].model) in (decode.name, encode.name, ensemble.name):
        raise MonaiTritonError(f"the file endpoint needs the name {taken} for itself")
    flow = [
        (decode, (FILE,), (IMAGE, AFFINE, HEADER)),
        (segmentation, (IMAGE, AFFINE), (MASK, REPORT)),
        (encode, (MASK, REPORT, HEADER), (OUTPUT,)),
    ]
    for config, inputs, outputs in flow:
        ensemble.ensemble_scheduling.step.add(
            model_name=config.name,
            model_version=-1,
            input_map={tensor: tensor for tensor in inputs},
            output_map={tensor: tensor for tensor in outputs},
        )
    for config, inputs, outputs in (flow[0], flow[2], (ensemble, (FILE,), (OUTPUT,))):
        for side, names in ((config.input, inputs), (config.output, outputs)):
            for tensor in names:
                side.add(name=tensor, data_type=tensors[tensor][0], dims=tensors[tensor][1])
    for config, task in ((decode, "decode"), (encode, "encode")):
        config.instance_group[0].kind = pb.ModelInstanceGroup.KIND_CPU
        set_parameters(config, {"task": task, "channels": ",".join(plan.input.channels)})
    set_parameters(ensemble, {"task": "file"})
    return [decode, encode, ensemble]


def network_config(
    plan: Plan, runtime: Runtime, shape: Shape, fixed_size: Shape | None, batch: int | None
) -> ModelConfig:
    """Return the config of a network whose typical input has this `shape`, channels first.

    A recipe may fix the input's size and the batch.
    """
    network, segmenting = plan.networks[0], plan.task == "segmentation"
    if runtime.is_compiled:  # its code would read past an input of another size
        fixed_size = shape[1:]
    # Room for two scans' windows, which dynamic batching may join.
    batch = batch or (2 * network.gpu_batch if segmenting else _FILE_BATCH)
    served_by = {"platform": runtime.platform} if runtime.platform else {"backend": runtime.backend}
    config = _base_config(network.model, batch, **served_by)
    sizes = fixed_size or (-1,) * (len(shape) - 1)
    scores = (network.out_channels, *(sizes if segmenting else ()))
    config.input.add(name=network.input, data_type="TYPE_FP32", dims=(shape[0], *sizes))
    if network.folds > 1:
        config.input.add(name=FOLD, data_type="TYPE_INT32", dims=(1,))
    config.output.add(name=network.output, data_type="TYPE_FP32", dims=scores)
    config.instance_group.add(count=1)
    set_parameters(config, runtime.parameters)
    # Only a network warms up: Triton would warm a pipeline up before its network has loaded.
    # A warm-up would run compiled code before anything has checked that it suits the machine.
    if (plan.parts[0].tiling.window or fixed_size) and not runtime.is_compiled:
        # One window: a request halves a batch that does not fit, but a warm-up would fail the load.
        warmup = config.model_warmup.add(name=layout.WARMUP, batch_size=1)
        for tensor, dims in zip(config.input, (shape, (1,)), strict=False):
            zeros = warmup.inputs[tensor.name]
            zeros.data_type, zeros.zero_data = tensor.data_type, True
            zeros.dims.extend(dims)
    return config


def make_room(network: ModelConfig, fresh: ModelConfig, plan: Plan) -> None:
    """Make a network's config, which all its versions share, suit a new version too."""
    if network.max_batch_size < min(plan.networks[0].most_windows, fresh.max_batch_size):
        network.max_batch_size = fresh.max_batch_size
    # A warm-up runs for every version, and an input that does not suit one would fail its load.
    if layout.warmup_inputs(network) != layout.warmup_inputs(fresh):
        for warmup in [warmup for warmup in network.model_warmup if warmup.name == layout.WARMUP]:
            network.model_warmup.remove(warmup)


def tune(pipeline: ModelConfig, network: ModelConfig, serving: ServingOptions) -> None:
    """Apply the options that were given to the two configs."""
    _place(pipeline, serving)
    if serving.instances:
        pipeline.instance_group[0].count = serving.instances
    tune_network(network, serving)


def tune_network(network: ModelConfig, serving: ServingOptions) -> None:
    """Apply the options that were given to a network's config."""
    _place(network, serving)
    if serving.dynamic_batching:
        network.dynamic_batching.max_queue_delay_microseconds = _WINDOW_BATCHING_US


def _place(config: ModelConfig, serving: ServingOptions) -> None:
    if not config.instance_group:
        config.instance_group.add(count=1)
    if serving.gpus:
        config.instance_group[0].kind = pb.ModelInstanceGroup.KIND_GPU
        config.instance_group[0].gpus[:] = serving.gpus
