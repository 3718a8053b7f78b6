"""Requests to a segmentation model, and how each tells the progress model how far it is."""

from __future__ import annotations

import contextlib
import json
import socket
import time

import torch
import triton_python_backend_utils as pb_utils
from typing_extensions import override

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton.core.findings import enforce_findings
from monai_triton_server.backend.instance import CancelWatcher, ModelInstance
from monai_triton_server.backend.pipeline import LoadedPipeline
from monai_triton_server.backend.tasks import board
from monai_triton_server.backend.tasks.parameters import RequestParameters
from monai_triton_server.backend.tensors import Outputs, Requests, Responses, input_of, to_triton
from monai_triton_server.engine.mask.components import cupy_fault
from monai_triton_server.engine.observer import Stage
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.engine.segment import ScanRequest, Segmenter

_TORCH_TYPES = {
    "TYPE_FP16": torch.float16,
    "TYPE_UINT8": torch.uint8,
    "TYPE_UINT16": torch.uint16,
    "TYPE_FP32": torch.float32,
}
_QUICK_PROBE_S = 2


class SegmentationTask:
    """Takes a scan's tensor, and answers with its mask, contour, probabilities and report."""

    def __init__(self, instance: ModelInstance, pipeline: LoadedPipeline) -> None:
        self._instance, self._pipeline = instance, pipeline
        self._segmenter = Segmenter(pipeline.plan, instance.device, instance.limits)
        if instance.device.type == "cuda" and (fault := cupy_fault(instance.device)):
            instance.fall_back(f"CuPy does not work ({fault}), so components are found on the CPU")
        rehearse(pipeline.plan, instance.device)
        self._probes_are_quick = False
        # Triton does not check a Python model's outputs against its config.
        self._types = {o["name"]: _TORCH_TYPES[o["data_type"]] for o in instance.config["output"]}

    def __call__(self, requests: Requests) -> Responses:
        """Return a response for each request."""
        return self._instance.answer_each(requests, self._answer)

    def _answer(self, request: pb_utils.InferenceRequest) -> Outputs:
        parameters = RequestParameters.parse(request.parameters())
        if parameters.probe:
            return self._probe(request)
        with ProgressReporter(self._instance.name, request) as observer:
            return self._segment(request, _read(request, parameters), observer)

    def _probe(self, request: pb_utils.InferenceRequest) -> Outputs:
        """A probe reports progress only if the network is slow. With a quick one, delay is a hang."""
        started, is_slow = time.monotonic(), not self._probes_are_quick
        with (
            ProgressReporter(self._instance.name, request) if is_slow else contextlib.nullcontext()
        ):
            outputs = self._pipeline.probe()
        self._probes_are_quick = time.monotonic() - started < _QUICK_PROBE_S
        return outputs

    def _segment(
        self, request: pb_utils.InferenceRequest, asked: ScanRequest, observer: ProgressReporter
    ) -> Outputs:
        network, wanted = self._pipeline.network(), request.requested_output_names()
        if asked.probabilities and contract.PROBABILITIES not in wanted:
            raise ScanError(
                f"probabilities come as the output {contract.PROBABILITIES}", "parameter"
            )
        result = self._segmenter(asked, network.folds(), observer)
        made = {
            contract.MASK: result.mask,
            contract.CONTOUR: result.contour,
            contract.PROBABILITIES: result.probabilities,
        }
        volumes = [  # from the host: see `GPU_ANSWER`
            to_triton(name, volume[None].to(self._types[name]).cpu())
            for name, volume in made.items()
            if name in wanted and volume is not None
        ]
        report = self._pipeline.mask_report(network, result, observer)
        enforce_findings(report, asked.accept)
        return [*volumes, self._instance.finish(report, asked.scan.squeeze(0).shape)]


def _read(request: pb_utils.InferenceRequest, parameters: RequestParameters) -> ScanRequest:
    scan = input_of(request, contract.IMAGE)
    affine = pb_utils.get_input_tensor_by_name(request, contract.AFFINE)
    return ScanRequest(
        scan=scan if scan.ndim == 4 else scan[0],  # the batch axis of one doubles as one channel
        affine=None if affine is None else torch.from_dlpack(affine)[0].cpu().numpy().copy(),
        mode=parameters.mode,
        keep_largest=parameters.keep_largest,
        contour=contract.CONTOUR in request.requested_output_names(),
        labels=None if parameters.labels is None else list(map(str, parameters.labels)),
        # Not by the output alone: a client that names no outputs asks for all of them.
        probabilities=parameters.probabilities,
        # The tutorial's contract has no parameters, and takes an array as it comes.
        accept=parameters.accepted(otherwise=("assumed_geometry",)),
    )


class ProgressReporter(CancelWatcher):
    """Reports each step of one request to the progress model, and learns there of a cancellation.

    It never waits for the progress model, and works as well on a server that has none.
    """

    def __init__(self, model: str, request: pb_utils.InferenceRequest) -> None:
        super().__init__([request])
        self._names = {"model": model, "request": request.request_id()}
        self._socket = _new_socket()
        self._first_call_at: float | None = None
        self._done = 0.0
        self._ends_at: float | None = None

    def __enter__(self) -> ProgressReporter:
        self._report()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @override
    def timed(self, stage: Stage, seconds: float) -> None:
        super().timed(stage, seconds)
        self._report()

    @override
    def progressed(self, done: float, total: int) -> None:
        if done and self._first_call_at is not None:
            now, self._done = time.monotonic(), done / max(done, total)
            self._ends_at = self._first_call_at + (now - self._first_call_at) / self._done
        self._report()

    @override
    def is_cancelled(self) -> bool:
        # Asked before each call. The time spent on preparing says nothing of the calls' pace.
        self._first_call_at = self._first_call_at or time.monotonic()
        with contextlib.suppress(OSError):
            if self._socket.recv(1, socket.MSG_PEEK):
                return True
        return super().is_cancelled()

    def _report(self) -> None:
        left = self._ends_at and max(self._ends_at - time.monotonic(), 0.0)
        message = json.dumps({**self._names, "done": self._done, "seconds_left": left})
        with contextlib.suppress(OSError):
            try:
                self._socket.send(message.encode(), socket.MSG_NOSIGNAL)
            except BlockingIOError:  # the progress model is behind, and will hear of a later step
                pass
            except OSError:  # this is the first step, or the progress model was loaded anew
                self._socket.close()
                self._socket = _new_socket()
                self._socket.connect(board.address())
                self._socket.send(message.encode(), socket.MSG_NOSIGNAL)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
