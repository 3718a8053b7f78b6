"""What every loaded model has: its config, device, heap and metrics, and the way it answers and fails."""

from __future__ import annotations

import copy
import ctypes
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import triton_python_backend_utils as pb_utils
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import ClassificationReport, SegmentationReport
from monai_triton_server.backend import failures, tensors
from monai_triton_server.backend.heap import Heap
from monai_triton_server.backend.rooms import PipelineRooms
from monai_triton_server.backend.tensors import Outputs, Requests, Responses
from monai_triton_server.engine.observer import Observer

_Item = TypeVar("_Item")
_BUCKETS_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_FAMILIES = {
    "stage_seconds": ("Time per request in each stage", "HISTOGRAM"),
    "windows_total": ("Windows run, skipped, and run as a scout", "COUNTER"),
    "warnings_total": ("Warnings in reports", "COUNTER"),
    "refusals_total": ("Requests answered with an error", "COUNTER"),
}


class Metrics:
    """One version's own Prometheus metrics. If Triton's are off, nothing is recorded."""

    def __init__(self, model: str, version: str) -> None:
        # Never freed: a reloaded version shares them, and freeing them crashes Triton.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._labels = {"model": model, "version": version}
        self._metrics: dict[tuple[str, ...], pb_utils.Metric] = {}
        self._families: dict[str, pb_utils.MetricFamily] = {}
        try:
            for name, (description, kind) in _FAMILIES.items():
                self._families[name] = pb_utils.MetricFamily(
                    name=f"monai_triton_{name}",
                    description=description,
                    kind=getattr(pb_utils.MetricFamily, kind),
                )
        except pb_utils.TritonModelException as error:
            pb_utils.Logger.log_warn(f"{model}: serving without metrics: {error}")
            self._families.clear()

    def record(self, family: str, label: str, value: str, amount: float = 1) -> None:
        """Add an amount to the family's metric whose `label` has this value."""
        if not self._families:
            return
        histogram = _FAMILIES[family][1] == "HISTOGRAM"
        if (family, value) not in self._metrics:
            self._metrics[family, value] = self._families[family].Metric(
                labels=self._labels | {label: value}, **{"buckets": _BUCKETS_S} if histogram else {}
            )
        metric = self._metrics[family, value]
        (metric.observe if histogram else metric.increment)(amount)


class CancelWatcher(Observer):
    """Cancels a run when none of its requests' callers waits any longer."""

    def __init__(self, requests: Requests) -> None:
        super().__init__()
        self._requests = requests

    @override
    def is_cancelled(self) -> bool:
        return all(request.is_cancelled() for request in self._requests)


class ModelInstance:
    """One instance of one version of a model."""

    def __init__(self, args: dict[str, str]) -> None:
        self.name, self.version = args["model_name"], args["model_version"]
        self.folder = Path(pb_utils.get_model_dir())
        self.config = json.loads(args["model_config"])
        self.info = ModelInfo.from_config(self.config)
        self.limits = self.info.limits
        self.device, note = tensors.prepare_device(args)
        self.heap = Heap(self.device)
        self.rooms = PipelineRooms()
        self.heap.on_rest(self.rooms.release)
        self.fallbacks = [note] if note else []  # each of which every report mentions
        self.metrics = Metrics(self.name, self.version)

    def as_guest(self, folder: Path) -> ModelInstance:
        """Return the instance as the version of another model, in this `folder`, that runs here."""
        guest = copy.copy(self)
        guest.folder, guest.name, guest.version = folder, folder.parent.name, folder.name
        guest.metrics = Metrics(guest.name, guest.version)
        return guest

    def fall_back(self, note: str) -> None:
        """Log that something runs elsewhere than it should, and say so in every report."""
        self.fallbacks.append(tensors.log_fallback(self.name, note))

    def count(
        self, report: SegmentationReport | ClassificationReport, shape: Sequence[int]
    ) -> None:
        """Count and log an answered request."""
        for stage, seconds in report["seconds"].items():
            self.metrics.record("stage_seconds", "stage", stage, seconds)
        for outcome, count in cast("dict[str, int]", report.get("windows", {})).items():
            self.metrics.record("windows_total", "outcome", outcome, count)
        for warning in report["warnings"]:
            self.metrics.record("warnings_total", "code", warning["code"])
        warnings = ",".join(sorted({warning["code"] for warning in report["warnings"]}))
        self._log(
            f"status=ok shape={'x'.join(map(str, shape))} mode={report.get('mode', 'exact')} "
            f"seconds={report['seconds']['total']:.3f} warnings={warnings or 'none'}"
        )

    def answer_each(
        self, requests: Iterable[_Item], answer: Callable[[_Item], Outputs]
    ) -> Responses:
        """Return a response for each request. A request that fails leaves the others alone."""
        responses = []
        for request in requests:
            try:
                responses.append(pb_utils.InferenceResponse(output_tensors=answer(request)))
            except Exception as error:
                responses.append(self.failure(error))
        return responses

    def failure(self, error: Exception) -> pb_utils.InferenceResponse:
        """Count and log a failed request, and return its response."""
        return failures.to_response(self.count_failure(error))

    def count_failure(self, error: Exception) -> MonaiTritonError:
        """Count and log a failed request, and return the error that its caller is told."""
        told = failures.for_caller(error, self.name, self.version)
        self.metrics.record("refusals_total", "code", told.code)
        self._log(f"status={told.code}")
        return told

    def _log(self, text: str) -> None:
        pb_utils.Logger.log_info(f"request model={self.name} version={self.version} {text}")
