"""What every loaded model has: its config, its device, and the way it answers and fails."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import triton_python_backend_utils as pb_utils
from typing_extensions import override

from monai_triton.core.contract import REPORT
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import ClassificationReport, SegmentationReport
from monai_triton_server.backend import failures
from monai_triton_server.backend.metrics import Metrics
from monai_triton_server.backend.tensors import (
    Outputs,
    Requests,
    Responses,
    json_to_triton,
    log_fallback,
    prepare_device,
)
from monai_triton_server.engine.observer import Observer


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
        self.device, note = prepare_device(args)
        self.fallbacks = [note] if note else []  # each of which every report mentions
        self.metrics = Metrics(self.name, self.version)

    def fall_back(self, note: str) -> None:
        """Log that something runs elsewhere than it should, and say so in every report."""
        self.fallbacks.append(log_fallback(self.name, note))

    def finish(
        self, report: SegmentationReport | ClassificationReport, shape: Sequence[int]
    ) -> pb_utils.Tensor:
        """Count and log an answered request, and return its REPORT tensor."""
        self.metrics.answered(report)
        warnings = ",".join(sorted({warning["code"] for warning in report["warnings"]}))
        self._log(
            f"status=ok shape={'x'.join(map(str, shape))} mode={report.get('mode', 'exact')} "
            f"seconds={report['seconds']['total']:.3f} warnings={warnings or 'none'}"
        )
        return json_to_triton(REPORT, report)

    def answer_each(
        self, requests: Requests, answer: Callable[[pb_utils.InferenceRequest], Outputs]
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
        told = failures.for_caller(error, self.name, self.version)
        self.metrics.refused(told.code)
        self._log(f"status={told.code}")
        return failures.to_response(told)

    def _log(self, text: str) -> None:
        pb_utils.Logger.log_info(f"request model={self.name} version={self.version} {text}")
