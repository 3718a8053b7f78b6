"""The first and last step of a file endpoint: NIfTI bytes to tensors, and a mask to NIfTI bytes."""

import json
from typing import Any

import nibabel
import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton_server.backend import decode
from monai_triton_server.backend.served import Served
from monai_triton_server.backend.tensors import bytes_to_triton, to_torch, to_triton


def _input(request: Any, name: str) -> Any:
    return to_torch(pb_utils.get_input_tensor_by_name(request, name))[0].numpy()


class FileStep:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._info = served.info

    def __call__(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        try:
            step = self._decode if self._info.task == "decode" else self._encode
            return pb_utils.InferenceResponse(output_tensors=step(request))
        except Exception as error:
            return self._served.failure(error)

    def _decode(self, request: Any) -> list[Any]:
        content = _input(request, contract.FILE).tobytes()
        scan = decode.decode_volume(content, len(self._info.channels), self._served.limits)
        self._info.check(scan)
        voxels = np.array(scan.voxels, self._info.dtype(contract.IMAGE), order="C")
        header = {"block": scan.header.binaryblock.hex(), "warnings": scan.warnings}
        return [
            to_triton(contract.IMAGE, torch.from_numpy(voxels)[None]),
            to_triton(contract.AFFINE, torch.tensor(scan.affine)[None]),
            bytes_to_triton(contract.HEADER, json.dumps(header).encode()),
        ]

    def _encode(self, request: Any) -> list[Any]:
        source, report = (
            json.loads(_input(request, n).tobytes()) for n in (contract.HEADER, contract.REPORT)
        )
        report["warnings"] = source["warnings"] + report["warnings"]
        block = bytes.fromhex(source["block"])
        kind = (
            nibabel.Nifti1Header
            if len(block) == nibabel.Nifti1Header.sizeof_hdr
            else nibabel.Nifti2Header
        )
        mask = _input(request, contract.MASK)
        mask = mask[0] if len(mask) == 1 else mask
        content = nifti.encode(
            mask, Scan(mask, None, header=kind(block)), packed=True, comment=json.dumps(report)
        )
        return [bytes_to_triton(contract.OUTPUT, content)]
