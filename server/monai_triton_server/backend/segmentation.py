"""Requests to a segmentation model."""

import json
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton_server.backend.pair import Pair
from monai_triton_server.backend.served import Served
from monai_triton_server.backend.tensors import to_torch, to_triton
from monai_triton_server.engine.mask.components import cupy_fault
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.engine.segment import Segmenter

_TORCH_TYPES = {"TYPE_UINT8": torch.uint8, "TYPE_UINT16": torch.uint16, "TYPE_FP32": torch.float32}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class Segmentation:
    def __init__(self, served: Served, pair: Pair) -> None:
        self._served, self._pair = served, pair
        self._segmenter = Segmenter(pair.spec, pair.export, served.device, served.limits)
        if served.device.type == "cuda" and (fault := cupy_fault(served.device)):
            served.fall_back(f"CuPy does not work ({fault}), so components are found on the CPU")
        rehearse(pair.spec, served.device)
        # Triton does not check a Python model's outputs against its config.
        self._types = {o["name"]: _TORCH_TYPES[o["data_type"]] for o in served.config["output"]}

    def __call__(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            return self._pair.probe(request) or pb_utils.InferenceResponse(
                output_tensors=self._outputs(request)
            )
        except Exception as error:
            return self._served.failure(error)

    def _outputs(self, request: Any) -> list[Any]:
        network = self._pair.network([request])
        scan = to_torch(pb_utils.get_input_tensor_by_name(request, contract.IMAGE))
        affine = pb_utils.get_input_tensor_by_name(request, contract.AFFINE)
        wanted = request.requested_output_names()
        result = self._segmenter(
            scan if scan.ndim == 4 else scan[0],  # the batch axis of one doubles as one channel
            None if affine is None else to_torch(affine)[0].cpu().numpy().copy(),
            network,
            contour=contract.CONTOUR in wanted,
            **_parameters(request),
        )
        device = "cpu" if self._pair.by_host else self._served.device
        volumes = [
            to_triton(name, volume[None].to(device, self._types[name]))
            for name, volume in ((contract.MASK, result.mask), (contract.CONTOUR, result.contour))
            if name in wanted and volume is not None
        ]
        report = self._pair.account(network, result.report)
        return [*volumes, self._served.finish(report, tuple(scan.shape[1:]))]


def _parameters(request: Any) -> dict[str, Any]:
    given = json.loads(request.parameters())
    parameters = {"mode": given["mode"]} if "mode" in given else {}
    if "keep_largest" in given:
        value = given["keep_largest"]
        if str(value).lower() not in _BOOLEANS:
            raise ScanError(f"keep_largest must be true or false, got {value!r}", "parameter")
        parameters["keep_largest"] = _BOOLEANS[str(value).lower()]
    return parameters
