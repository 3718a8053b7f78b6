"""One request to one model of one server. A scan goes by the best transport that works."""

import contextlib
import json
import logging
import math
import time
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from monai_triton.core import contract
from monai_triton.core.card import VersionCard
from monai_triton.core.errors import (
    BusyError,
    DeadlineError,
    ScanError,
    ServerError,
    SharedMemoryError,
)
from monai_triton.core.geometry import Affine, is_oblique, permuted
from monai_triton.core.report import AS_STORED, JointReport, ProbeReport, Report, SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.rpc import progress
from monai_triton.rpc.connection import Deadline, InferenceRequest, InputTensor, RegionSpan
from monai_triton.rpc.monitor import ServerMonitor
from monai_triton.rpc.replicas import Replica

TRANSPORTS = ("auto", "shm", "cuda-shm", "wire")
_ALIGNMENT = 256
_STATISTICS_S, _PAUSE_S = 5, 0.25

Volumes = dict[str, NDArray[Any]]
Inputs = dict[str, InputTensor]
Outputs = dict[str, RegionSpan | None]
Parameters = dict[str, str | bool]
_logger = logging.getLogger("monai_triton")


class ModelCall:
    """The requests of one attempt to a model on one server. Version None is the newest."""

    def __init__(
        self, replica: Replica, monitor: ServerMonitor, name: str, version: int | None
    ) -> None:
        self.replica, self._monitor, self.deadline = replica, monitor, monitor.deadline
        self.version = None if version is None else int(version)
        self._version = "" if version is None else str(self.version)
        self.model = replica.model(name, self._version, self.deadline)

    def beside(self, name: str, version: int | None) -> "ModelCall":
        """Return the call of another model on the same server, within the same attempt."""
        return ModelCall(self.replica, self._monitor, name, version)

    def version_card(self) -> VersionCard | None:
        """Return the card of the version that will answer, which may not be the card's newest."""
        cards = self.model.card.versions
        if self._version or not cards:
            return cards.get(self._version)
        entries = self.replica.connection.statistics(self.deadline)
        loaded = [int(entry["version"]) for entry in entries if entry["name"] == self.model.name]
        return cards.get(str(max(loaded or map(int, cards))))

    def infer(
        self, inputs: Inputs, outputs: Outputs, parameters: Parameters, wire_bytes: int = 0
    ) -> tuple[Volumes, Report]:
        """Send a request, and return the outputs that did not go to a region, and the report."""
        outputs = outputs | {contract.REPORT: None}
        request = InferenceRequest(
            self.model.name, self._version, inputs, outputs, parameters, wire_bytes
        )
        reply = self._monitor.infer(request)
        return reply, json.loads(reply[contract.REPORT].tobytes())

    def send_file(self, content: bytes, **parameters: str | bool) -> Report:
        """Send an image file's bytes, and return the report."""
        image = InputTensor("BYTES", (1, 1), np.array([content], dtype=object))
        return self.infer({contract.IMAGE: image}, {}, parameters)[1]

    def probe(self) -> ProbeReport:
        """Have the pipeline call its network on a small input, and return the model's report."""
        if self.model.card.task == "classification":
            return cast(ProbeReport, self.send_file(b"", probe=True))
        return cast(ProbeReport, self._without_scan({"probe": True}))

    def probe_of(self, name: str, version: int | None) -> ProbeReport | None:
        """Probe another model in this one's process, so that its own need not start. None on failure."""
        asked = json.dumps([{"model": name, "version": version, "probe": True}])
        with contextlib.suppress(ScanError):  # the server's code may not know that parameter
            joint = cast(JointReport, self._without_scan({"models": asked}))
            return next((answer.get("probe") for answer in joint.get("answers", ())), None)
        return None

    def _without_scan(self, parameters: Parameters) -> Report:
        shape = (1, *(n if n > 0 else 2 for n in self.model.dims[contract.IMAGE]))
        zeros = np.zeros(shape, self.model.dtype(contract.IMAGE))
        image = InputTensor(self.model.types[contract.IMAGE], shape, zeros)
        return self.infer({contract.IMAGE: image}, {}, parameters)[1]


@dataclass
class Exchange:
    """Sends a scan to a model, and fetches the mask and the other outputs."""

    call: ModelCall
    scan: Scan
    outputs: dict[str, int]  # the number of channels of each
    parameters: Parameters
    as_given: bool = (
        False  # the scan's axes must stay in their order, whatever the model's card says
    )

    def run(self, transport: str) -> tuple[Volumes, SegmentationReport]:
        """Return the outputs, each with a channel axis and in the scan's axis order, and the report."""
        choices = [transport]
        if transport == "auto":
            choices = [*(["cuda-shm"] if self.scan.on_gpu else []), "shm", "wire"]
        reason = None
        for choice in choices:
            try:
                volumes, report = self._send_by(choice, as_given=self.as_given)
            except SharedMemoryError as error:
                reason = str(error)
                continue
            report["transport"] = choice
            if reason:
                report["transport_reason"] = reason
                _logger.info("sent the scan by %s, because %s", choice, reason)
            return volumes, report
        raise ServerError(f"the transport {transport} cannot be used: {reason}")

    def _send_by(self, transport: str, *, as_given: bool) -> tuple[Volumes, SegmentationReport]:
        scan = self.scan if transport == "cuda-shm" else self.scan.on_host()
        axes = (0, 1, 2) if as_given else self._memory_order(scan)
        voxels = scan.voxels[None] if scan.voxels.ndim == 3 else scan.voxels
        voxels = voxels if scan.on_gpu else voxels.transpose(0, *(1 + axis for axis in axes))
        affine = None if (stated := scan.affine_for_model) is None else permuted(stated, axes)
        if transport == "wire":
            data = np.ascontiguousarray(voxels, self.call.model.dtype(contract.IMAGE))
            reply, report = self._infer(voxels.shape, data, affine, dict.fromkeys(self.outputs))
            volumes = {name: reply[name][0].copy() for name in self.outputs}
        else:
            gpu = self._shared_gpu(scan) if transport == "cuda-shm" else None
            try:
                volumes, report = self._through_region(voxels, affine, gpu)
            except SharedMemoryError as error:
                if error.code != "region_unknown":
                    raise
                self.call.replica.regions.forget()
                volumes, report = self._through_region(voxels, affine, gpu)
        if axes != (0, 1, 2) and report.get("axis_order") == AS_STORED:
            # A version that depends on the voxel order was loaded after the config was read.
            return self._send_by(transport, as_given=True)
        back = (0, *(1 + int(axis) for axis in np.argsort(axes)))
        volumes = {name: volume.transpose(back) for name, volume in volumes.items()}
        return volumes, cast(SegmentationReport, report)

    def _shared_gpu(self, scan: Scan) -> int:
        """Return a GPU that the model runs on. On any other, Triton may have no pool, and crash."""
        gpus = self.call.model.gpus
        gpu = min(gpus, default=0)
        if scan.on_gpu:  # the device is torch's or CuPy's
            device = scan.voxels.device
            gpu = int(device.index if hasattr(scan.voxels, "detach") else device.id)
        if gpu not in gpus:
            raise SharedMemoryError(f"no CUDA shared memory: the model does not run on GPU {gpu}")
        return gpu

    def _memory_order(self, scan: Scan) -> tuple[int, ...]:
        """Return the order in which to send the scan's axes.

        Sent as it lies in memory, with an affine to match, a scan needs no transposing on either side.
        But on an oblique grid the order changes MONAI's roundings, which can change the mask.
        """
        fixed = 1 in scan.shape or not self.call.model.card.any_axis_order
        if scan.on_gpu or scan.affine is None or fixed or is_oblique(scan.affine):
            return (0, 1, 2)
        return tuple(sorted(range(3), key=lambda axis: -abs(scan.voxels.strides[axis - 3])))

    def _through_region(
        self, voxels: Any, affine: Affine | None, gpu: int | None
    ) -> tuple[Volumes, Report]:
        model, shapes = self.call.model, {contract.IMAGE: tuple(voxels.shape)}
        shapes |= {name: (n, *voxels.shape[1:]) for name, n in self.outputs.items()}
        spans, end = {}, 0
        for name, shape in shapes.items():
            size = math.prod(shape) * model.dtype(name).itemsize
            spans[name] = (size, end)
            end += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        with self.call.replica.regions.lease(end, gpu, self.call.deadline) as region:
            region.write(voxels, model.dtype(contract.IMAGE))
            shared = {name: RegionSpan(region.name, *span) for name, span in spans.items()}
            _, report = self._infer(voxels.shape, shared.pop(contract.IMAGE), affine, dict(shared))
            read = {n: region.read(shapes[n], model.dtype(n), s.offset) for n, s in shared.items()}
        return read, report

    def _infer(
        self,
        shape: tuple[int, ...],
        data: NDArray[Any] | RegionSpan,
        affine: Affine | None,
        to: Outputs,
    ) -> tuple[Volumes, Report]:
        model, wire_shape = self.call.model, tuple(shape) if shape[0] == 1 else (1, *shape)
        inputs = {contract.IMAGE: InputTensor(model.types[contract.IMAGE], wire_shape, data)}
        if affine is not None:
            inputs[contract.AFFINE] = InputTensor("FP64", (1, 4, 4), np.ascontiguousarray(affine))
        voxel_bytes = sum(self.outputs[n] * model.dtype(n).itemsize for n in to if not to[n])
        wire_bytes = max(getattr(data, "nbytes", 0), voxel_bytes * math.prod(shape[1:]))
        return self.call.infer(inputs, to, self.parameters, wire_bytes)


def check_alive(replica: Replica, model: str, timeout_s: float) -> str:
    """Return "alive" if the model answers a probe, or "busy" if other work advances meanwhile.

    Triton 24.10 itself reports ready even when the model's process is dead.
    """
    if progress.is_working(replica.connection, model):  # probes would only fill its queue
        return "busy"
    monitor = ServerMonitor(replica.connection, Deadline(timeout_s))
    monitor.has_finished_work(Deadline(_STATISTICS_S))  # later questions count from here
    while True:
        try:
            ModelCall(replica, monitor, model, None).probe()
            return "alive"
        except (BusyError, DeadlineError):
            # A hung model fills its queue too, so a full queue alone shows nothing.
            advanced = monitor.has_finished_work(Deadline(_STATISTICS_S))
            if advanced or progress.is_working(replica.connection):
                return "busy"
            if monitor.deadline.left < 2 * _PAUSE_S:
                raise
            time.sleep(_PAUSE_S)
