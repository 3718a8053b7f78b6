"""Requests to a segmentation model."""

from __future__ import annotations

import contextlib
import json
import time

import torch
import triton_python_backend_utils as pb_utils
from pydantic import TypeAdapter, ValidationError

from monai_triton.core import contract
from monai_triton.core.errors import ScanError
from monai_triton.core.findings import enforce_findings
from monai_triton.core.report import MODES
from monai_triton_server.backend.pair import Pair
from monai_triton_server.backend.served import Served, accepted
from monai_triton_server.backend.tasks.following import Followed
from monai_triton_server.backend.tensors import Requests, Responses, input_of, to_torch, to_triton
from monai_triton_server.engine.mask.components import cupy_fault
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.engine.segment import ScanRequest, Segmenter

_TORCH_TYPES = {
    "TYPE_FP16": torch.float16,
    "TYPE_UINT8": torch.uint8,
    "TYPE_UINT16": torch.uint16,
    "TYPE_FP32": torch.float32,
}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_QUICK_PROBE_S = 2
_LABELS = TypeAdapter(list[str | int])


class SegmentationTask:
    """A scan's tensor in, and its mask, contour, probabilities and report out."""

    def __init__(self, served: Served, pair: Pair) -> None:
        self._served, self._pair = served, pair
        self._segmenter = Segmenter(pair.plan, served.device, served.limits)
        if served.device.type == "cuda" and (fault := cupy_fault(served.device)):
            served.fall_back(f"CuPy does not work ({fault}), so components are found on the CPU")
        rehearse(pair.plan, served.device)
        self._probes_are_quick = False
        # Triton does not check a Python model's outputs against its config.
        self._types = {o["name"]: _TORCH_TYPES[o["data_type"]] for o in served.config["output"]}

    def __call__(self, requests: Requests) -> Responses:
        """A response for each request. One that fails leaves the others alone."""
        return [self._respond(request) for request in requests]

    def _respond(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        try:
            if json.loads(request.parameters()).get("probe") is True:
                return self._probe(request)
            with Followed(self._served.name, request) as observer:
                return pb_utils.InferenceResponse(output_tensors=self._outputs(request, observer))
        except Exception as error:
            return self._served.failure(error)

    def _probe(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        """It counts as a run only if the network is slow. With a quick one, a late probe is a hang."""
        started, followed = time.monotonic(), not self._probes_are_quick
        with Followed(self._served.name, request) if followed else contextlib.nullcontext():
            response = self._pair.probe(request)
        self._probes_are_quick = time.monotonic() - started < _QUICK_PROBE_S
        return response

    def _outputs(
        self, request: pb_utils.InferenceRequest, observer: Followed
    ) -> list[pb_utils.Tensor]:
        network = self._pair.network()
        asked, wanted = _read(request), request.requested_output_names()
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
        report = self._pair.reports.of_mask(network, result, observer)
        enforce_findings(report, asked.accept)
        return [*volumes, self._served.finish(report, asked.scan.squeeze(0).shape)]


def _read(request: pb_utils.InferenceRequest) -> ScanRequest:
    given = json.loads(request.parameters())
    mode = given.get("mode", "exact")
    if mode not in MODES:
        raise ScanError(f"mode must be one of {', '.join(MODES)}, got {mode!r}", "parameter")
    scan = input_of(request, contract.IMAGE)
    affine = pb_utils.get_input_tensor_by_name(request, contract.AFFINE)
    return ScanRequest(
        scan=scan if scan.ndim == 4 else scan[0],  # the batch axis of one doubles as one channel
        affine=None if affine is None else to_torch(affine)[0].cpu().numpy().copy(),
        mode=mode,
        keep_largest=_flag(given, "keep_largest"),
        contour=contract.CONTOUR in request.requested_output_names(),
        labels=_labels(given["labels"]) if "labels" in given else None,
        # Not by the output alone: a client that names no outputs asks for all of them.
        probabilities=bool(_flag(given, "probabilities")),
        # The tutorial's contract has no parameters, and takes an array as it comes.
        accept=accepted(request, otherwise=("assumed_geometry",)),
    )


def _flag(given: dict[str, object], name: str) -> bool | None:
    if name in given and str(given[name]).lower() not in _BOOLEANS:
        raise ScanError(f"{name} must be true or false, got {given[name]!r}", "parameter")
    return _BOOLEANS.get(str(given.get(name)).lower())


def _labels(given: object) -> list[str]:
    try:
        return [str(label) for label in _LABELS.validate_json(str(given))]
    except ValidationError as error:
        message = f'labels must be a JSON list, such as ["spleen"], got {given!r}'
        raise ScanError(message, "parameter") from error
