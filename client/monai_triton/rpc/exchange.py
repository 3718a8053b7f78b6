"""One scan to one server and its mask back, by the best transport that works."""

import json
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core import contract
from monai_triton.core.errors import ServerError
from monai_triton.core.geometry import permuted
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import Report
from monai_triton.core.scan import Scan
from monai_triton.rpc.connection import (
    Deadline,
    Input,
    Request,
    Shared,
    SharedMemoryError,
)
from monai_triton.rpc.region import gpu_of
from monai_triton.rpc.replicas import Replica

TRANSPORTS = ("auto", "shm", "cuda-shm", "wire")
_ALIGNMENT = 256

Volumes = dict[str, NDArray[Any]]
_logger = logging.getLogger("monai_triton")


def parse_report(tensor: NDArray[Any]) -> Report:
    return dict(json.loads(tensor.tobytes()))


@dataclass
class Exchange:
    replica: Replica
    model: ModelInfo
    version: str
    scan: Scan
    outputs: tuple[str, ...]
    parameters: dict[str, str | bool]
    deadline: Deadline

    def run(self, transport: str) -> tuple[Volumes, Report]:
        """The outputs, each with a channel axis and in the scan's axis order, and the report."""
        choices = [transport]
        if transport == "auto":
            choices = [*(["cuda-shm"] if self.scan.on_gpu else []), "shm", "wire"]
        reason = None
        for choice in choices:
            try:
                volumes, report = self._by(choice)
            except SharedMemoryError as error:
                reason = str(error)
                continue
            report["transport"] = choice
            if reason:
                report["transport_reason"] = reason
                _logger.info("sent the scan by %s, because %s", choice, reason)
            return volumes, report
        raise ServerError(f"the transport {transport} cannot be used: {reason}")

    def _by(self, transport: str) -> tuple[Volumes, Report]:
        scan = self.scan if transport == "cuda-shm" else self.scan.on_host()
        axes = self._memory_order(scan)
        voxels = scan.voxels[None] if scan.voxels.ndim == 3 else scan.voxels
        voxels = voxels if scan.on_gpu else voxels.transpose(0, *(1 + axis for axis in axes))
        affine = None if scan.affine is None else permuted(scan.affine, axes)
        if transport == "wire":
            data = np.ascontiguousarray(voxels, self.model.dtype(contract.IMAGE))
            reply = self._infer(voxels.shape, data, affine, dict.fromkeys(self.outputs))
            volumes = {name: reply[name][0].copy() for name in self.outputs}
        else:
            gpu = gpu_of(voxels) if transport == "cuda-shm" else None
            try:
                volumes, reply = self._through_region(voxels, affine, gpu)
            except SharedMemoryError as error:
                if "unable to find" not in str(error).lower():
                    raise
                self.replica.regions.forget()
                volumes, reply = self._through_region(voxels, affine, gpu)
        back = (0, *(1 + int(axis) for axis in np.argsort(axes)))
        return {n: v.transpose(back) for n, v in volumes.items()}, parse_report(
            reply[contract.REPORT]
        )

    def _memory_order(self, scan: Scan) -> tuple[int, ...]:
        """Files store the first axis fastest. Sent as stored, with an affine to match, a scan
        needs no transposing on either side."""
        if scan.on_gpu or scan.affine is None or not self.model.any_axis_order:
            return (0, 1, 2)
        return tuple(sorted(range(3), key=lambda axis: -abs(scan.voxels.strides[axis - 3])))

    def _through_region(self, voxels: Any, affine: Any, gpu: int | None) -> tuple[Volumes, Volumes]:
        shapes = {contract.IMAGE: tuple(voxels.shape)}
        shapes |= {name: (self.model.dims[name][0], *voxels.shape[1:]) for name in self.outputs}
        spans, end = {}, 0
        for name, shape in shapes.items():
            size = math.prod(shape) * self.model.dtype(name).itemsize
            spans[name] = (size, end)
            end += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        with self.replica.regions.lease(end, gpu, self.deadline) as region:
            region.write(voxels, self.model.dtype(contract.IMAGE))
            shared = {name: Shared(region.name, *span) for name, span in spans.items()}
            reply = self._infer(voxels.shape, shared.pop(contract.IMAGE), affine, dict(shared))
            read = {
                n: region.read(shapes[n], self.model.dtype(n), s.offset) for n, s in shared.items()
            }
        return read, reply

    def _infer(
        self, shape: tuple[int, ...], data: Any, affine: Any, outputs: dict[str, Shared | None]
    ) -> Volumes:
        wire_shape = tuple(shape) if shape[0] == 1 else (1, *shape)
        inputs = {contract.IMAGE: Input(self.model.types[contract.IMAGE], wire_shape, data)}
        if affine is not None:
            inputs[contract.AFFINE] = Input("FP64", (1, 4, 4), np.ascontiguousarray(affine))
        outputs = outputs | {contract.REPORT: None}
        request = Request(self.model.name, self.version, inputs, outputs, self.parameters)
        return self.replica.connection.infer(request, self.deadline)
