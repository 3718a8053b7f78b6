"""The first and last step of a file endpoint: NIfTI bytes to tensors, and a mask to NIfTI bytes."""

from __future__ import annotations

import json

import nibabel
import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from monai_triton.core import contract
from monai_triton.core.findings import enforce_findings, refuse
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton_server.backend import tensors
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.tasks import decode
from monai_triton_server.backend.tasks.parameters import RequestParameters
from monai_triton_server.backend.tensors import Outputs, Requests, Responses


def _input(request: pb_utils.InferenceRequest, name: str) -> NDArray[np.generic]:
    return tensors.input_of(request, name)[0].numpy()


class FileStep:
    """The decoding or the encoding step, as the model's `task` parameter says."""

    def __init__(self, instance: ModelInstance) -> None:
        self._instance = instance
        self._info = instance.info

    def __call__(self, requests: Requests) -> Responses:
        """Return a response for each request."""
        step = self._decode if self._info.card.task == "decode" else self._encode
        return self._instance.answer_each(requests, step)

    def _decode(self, request: pb_utils.InferenceRequest) -> Outputs:
        content = _input(request, contract.FILE).tobytes()
        scan = decode.decode_volume(content, len(self._info.channels), self._instance.limits)
        self._info.check(scan)
        refuse(scan.warnings, RequestParameters.parse(request.parameters()).accepted())
        voxels = np.array(scan.voxels, self._info.dtype(contract.IMAGE), order="C")
        header = {"block": scan.header.binaryblock.hex(), "warnings": scan.warnings}
        return [
            tensors.to_triton(contract.IMAGE, torch.from_numpy(voxels)[None]),
            tensors.to_triton(contract.AFFINE, torch.tensor(scan.affine)[None]),
            tensors.json_to_triton(contract.HEADER, header),
        ]

    def _encode(self, request: pb_utils.InferenceRequest) -> Outputs:
        source = json.loads(_input(request, contract.HEADER).tobytes())
        report = json.loads(_input(request, contract.REPORT).tobytes())
        report["warnings"] = source["warnings"] + report["warnings"]
        enforce_findings(report, RequestParameters.parse(request.parameters()).accepted())
        block = bytes.fromhex(source["block"])
        is_nifti_1 = len(block) == nibabel.Nifti1Header.sizeof_hdr
        header = (nibabel.Nifti1Header if is_nifti_1 else nibabel.Nifti2Header)(block)
        mask = _input(request, contract.MASK)
        mask = mask[0] if len(mask) == 1 else mask
        like = Scan(mask, None, header=header)
        content = nifti.encode(mask, like, packed=True, comment=json.dumps(report))
        return [tensors.bytes_to_triton(contract.OUTPUT, content)]
