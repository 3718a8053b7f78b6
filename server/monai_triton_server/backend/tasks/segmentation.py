"""Requests to a segmentation model. One request may name other models too, for the same scan."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import contract
from monai_triton.core.contract import with_code
from monai_triton.core.report import AS_STORED, JointReport, ModelAnswer, Report
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.pipeline import LoadedPipeline
from monai_triton_server.backend.tasks.guests import Guests
from monai_triton_server.backend.tasks.parameters import ModelParameters, RequestParameters
from monai_triton_server.backend.tasks.progress import ProgressReporter
from monai_triton_server.backend.tasks.scans import ScanModel, SharedWork
from monai_triton_server.backend.tensors import (
    Outputs,
    Requests,
    Responses,
    json_to_triton,
    to_triton,
)
from monai_triton_server.engine.mask.components import cupy_fault
from monai_triton_server.engine.observer import CancelledError, Observer, shares_of
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.repository.integrity import DamagedError

_TORCH_TYPES = {
    "TYPE_FP16": torch.float16,
    "TYPE_UINT8": torch.uint8,
    "TYPE_UINT16": torch.uint16,
    "TYPE_FP32": torch.float32,
}
_QUICK_PROBE_S = 2
_NOT_HERE = with_code("this model needs a request of its own", contract.ASK_ALONE)


class SegmentationTask:
    """Takes a scan's tensor, and answers with its mask, contour, probabilities and report."""

    def __init__(self, instance: ModelInstance, pipeline: LoadedPipeline) -> None:
        self._instance, self._own = instance, ScanModel(instance, pipeline)
        self._guests = Guests(self._own)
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
            if parameters.models:
                return self._outputs(*self._of_several(request, parameters.models, observer))
            return self._outputs(*self._own.segment(request, parameters, observer, SharedWork()))

    def _probe(self, request: pb_utils.InferenceRequest) -> Outputs:
        """A probe reports progress only if the network is slow. With a quick one, delay is a hang."""
        started, is_slow = time.monotonic(), not self._probes_are_quick
        with (
            ProgressReporter(self._instance.name, request) if is_slow else contextlib.nullcontext()
        ):
            outputs = self._outputs({}, self._own.pipeline.probe())
        self._probes_are_quick = time.monotonic() - started < _QUICK_PROBE_S
        return outputs

    def _of_several(
        self, request: pb_utils.InferenceRequest, asked: Sequence[ModelParameters], whole: Observer
    ) -> tuple[dict[str, torch.Tensor], JointReport]:
        """Run each model in turn, and stack their volumes. One that fails leaves the others alone."""
        models = [self._guests.find(own.model, own.version) for own in asked]
        pairs = list(zip(models, asked, strict=True))
        works = [model.pipeline.plan.work for model, own in pairs if model and not own.probe]
        observers, shared = iter(shares_of(whole, works)), SharedWork()
        stacks: dict[str, list[torch.Tensor]] = defaultdict(list)
        answers: list[ModelAnswer] = []
        for model, own in pairs:
            if not model:
                answers.append({"error": _NOT_HERE})
                continue
            try:
                if own.probe:
                    answers.append({"probe": model.pipeline.probe()})
                    continue
                volumes, report = model.segment(request, own, next(observers), shared)
            except CancelledError:
                raise
            except Exception as error:
                answers.append({"error": self._failure(model, own, error)})
                continue
            channels = {}
            for name, volume in volumes.items():
                channels[name] = (first := len(stacks[name]), first + len(volume))
                stacks[name] += self._typed(name, volume)
            answers.append({"report": report, "channels": channels})
        joint: JointReport = {"answers": answers}
        if any(a["report"]["axis_order"] == AS_STORED for a in answers if "report" in a):
            joint["axis_order"] = AS_STORED
        # An output that was asked for must be there, even if no model has given it.
        names = set(request.requested_output_names()) - {contract.REPORT}
        return {name: torch.stack(stacks[name] or [torch.zeros(1, 1, 1)]) for name in names}, joint

    def _failure(self, model: ScanModel, asked: ModelParameters, error: Exception) -> str:
        """Triton knows nothing of a guest, whose model may since have been mended or removed."""
        if model is not self._own and (
            isinstance(error, DamagedError)
            or self._guests.find(asked.model, asked.version) is not model
        ):
            return _NOT_HERE
        told = model.instance.count_failure(error)
        return with_code(str(told), told.code)

    def _typed(self, name: str, volume: torch.Tensor) -> torch.Tensor:
        """Return a volume in its output's type, and on the host: see `GPU_ANSWER`."""
        return volume.to(self._types[name]).cpu()

    def _outputs(
        self, volumes: Mapping[str, torch.Tensor], report: Report | JointReport
    ) -> Outputs:
        tensors = [to_triton(name, self._typed(name, one[None])) for name, one in volumes.items()]
        return [*tensors, json_to_triton(contract.REPORT, report)]
