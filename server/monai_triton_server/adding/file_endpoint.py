"""The ensemble that takes a .nii.gz and returns one: decode, segment, encode."""

from tritonclient.grpc import model_config_pb2 as pb

from monai_triton.core.contract import AFFINE, FILE, HEADER, IMAGE, MASK, OUTPUT, REPORT
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.plan import Plan
from monai_triton_server.repository.configs import base_config, python_config
from monai_triton_server.repository.layout import ModelConfig, set_parameters


def file_endpoint_configs(segmentation: ModelConfig, plan: Plan) -> list[ModelConfig]:
    """Return the configs of the two steps and the ensemble. Files travel as UINT8, which suits curl."""
    if plan.task != "segmentation" or plan.mask_shape:
        raise MonaiTritonError("--file-endpoint is for models that give a mask on the scan's grid")
    name = segmentation.name
    tensors = {t.name: (t.data_type, t.dims) for t in (*segmentation.input, *segmentation.output)}
    tensors |= dict.fromkeys((FILE, HEADER, OUTPUT), (pb.TYPE_UINT8, [-1]))
    decode, encode = python_config(f"{name}_decode", 1), python_config(f"{name}_encode", 1)
    ensemble = base_config(f"{name}_file", 1, platform="ensemble")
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
