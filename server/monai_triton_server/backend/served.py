"""What every served pipeline shares: its device, and how it answers and fails."""

import json
import traceback
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from monai_triton.core.contract import REPORT
from monai_triton.core.errors import MonaiTritonError, ScanError, ServerUnavailableError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import FORMAT_VERSION as REPORT_FORMAT_VERSION
from monai_triton.core.report import Report
from monai_triton_server.backend.metrics import Metrics
from monai_triton_server.backend.network import CancelledError
from monai_triton_server.backend.tensors import bytes_to_triton, log_fallback, prepare_device
from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import is_out_of_memory
from monai_triton_server.repository.integrity import DamagedError


class Served:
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
        self.fallbacks.append(log_fallback(self.name, note))

    def report_tensor(self, content: Report) -> Any:
        report = {
            "format_version": REPORT_FORMAT_VERSION,
            "model": self.name,
            "model_version": int(self.version),
            **content,
        }
        return bytes_to_triton(REPORT, json.dumps(report).encode())

    def finish(self, report: Report, shape: tuple[int, ...]) -> Any:
        """Count and log an answered request, and return its REPORT tensor."""
        self.metrics.answered(report)
        warnings = ",".join(sorted({warning["code"] for warning in report["warnings"]}))
        self._log(
            f"status=ok shape={'x'.join(map(str, shape))} mode={report.get('mode', 'exact')} "
            f"seconds={report['seconds']['total']:.3f} warnings={warnings or 'none'}"
        )
        return self.report_tensor(report)

    def failure(self, error: Exception) -> Any:
        """The response to a failed request. Tracebacks and paths go to the log alone."""
        codes = pb_utils.TritonError
        if isinstance(error, ScanError):
            status, code, message = codes.INVALID_ARG, error.code, str(error)
        elif isinstance(error, ServerUnavailableError):
            status, code, message = codes.UNAVAILABLE, "unavailable", str(error)
        elif isinstance(error, CancelledError):
            status, code, message = codes.CANCELLED, "cancelled", "the request was cancelled"
        elif isinstance(error, DamagedError):
            status, code = codes.INTERNAL, "damaged"
            message = f"{self.name} version {self.version} is damaged: {error}"
        elif is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the request's tensors
            memory.release_cached()
            where = "space in /dev/shm" if "No space left" in str(error) else "memory"
            status, code, message = (
                codes.INTERNAL,
                "out_of_memory",
                f"the server ran out of {where}",
            )
        else:
            pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
            status, code = codes.INTERNAL, "internal"
            message = f"{self.name} failed with {type(error).__name__}; see the server's log"
            message = str(error) if isinstance(error, MonaiTritonError) else message
        self.metrics.refused(code)
        self._log(f"status={code}")
        return pb_utils.InferenceResponse(output_tensors=[], error=codes(message, status))

    def _log(self, text: str) -> None:
        pb_utils.Logger.log_info(f"request model={self.name} version={self.version} {text}")
