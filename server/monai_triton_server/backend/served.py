"""What every served pipeline shares: its files, its device, and how it answers and fails."""

import json
import traceback
from pathlib import Path
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.contract import REPORT, REPORT_FORMAT_VERSION, Report
from monai_triton.errors import MonaiTritonError, ScanError, ServerUnavailableError
from monai_triton.model_info import ModelInfo
from monai_triton_server.backend.metrics import Metrics
from monai_triton_server.backend.network import BlsNetwork, CancelledError
from monai_triton_server.backend.tensors import bytes_to_triton, prepare_device
from monai_triton_server.pipeline.spec import Export, PipelineSpec
from monai_triton_server.pipeline.spec import Network as NetworkSpec
from monai_triton_server.pipeline.windows import Inferer, is_out_of_memory


class Served:
    """One instance of one version of a model."""

    def __init__(self, args: dict[str, str]) -> None:
        self.name, self.version = args["model_name"], args["model_version"]
        self.folder = Path(pb_utils.get_model_dir())
        self.config = json.loads(args["model_config"])
        self.info = ModelInfo.from_config(self.config)
        self.limits = self.info.limits
        self.device = prepare_device(args)
        record = self.folder / "export.json"
        self.export = Export.parse(record.read_text(), record.name) if record.exists() else Export()
        self.metrics = Metrics(self.name, self.version)

    def network(self, spec: NetworkSpec, requests: list[Any]) -> BlsNetwork:
        return BlsNetwork(spec, self.export.network_version, self.device, requests)

    def probe(self, spec: PipelineSpec, request: Any) -> Any | None:
        """If the request is a probe: call the network, and answer with what this model is."""
        if json.loads(request.parameters()).get("probe") is not True:
            return None
        shape = self.export.probe_shape or (
            len(spec.input.channels),
            *(Inferer.from_step(spec.inferer).window or (64,) * 3),
        )
        self.network(spec.network, [request])(torch.zeros(1, *shape, device=self.device))
        report = self._report({"keep_largest": spec.keep_largest})
        return pb_utils.InferenceResponse(output_tensors=[report])

    def _report(self, content: Report) -> Any:
        half = self.device.type == "cuda" and self.export.half_on_gpu
        report = {
            "format_version": REPORT_FORMAT_VERSION,
            "model": self.name,
            "model_version": int(self.version),
            "weights": self.export.weights.model_dump(include={"source", "sha256"}),
            "device": str(self.device),
            "precision": "float16" if half else "float32",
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
        return self._report(report)

    def failure(self, error: Exception) -> Any:
        """The response to a failed request. Tracebacks and paths go to the log alone."""
        codes = pb_utils.TritonError
        if isinstance(error, ScanError):
            status, code, message = codes.INVALID_ARG, error.code, str(error)
        elif isinstance(error, ServerUnavailableError):
            status, code, message = codes.UNAVAILABLE, "unavailable", str(error)
        elif isinstance(error, CancelledError):
            status, code, message = codes.CANCELLED, "cancelled", "the request was cancelled"
        elif is_out_of_memory(error):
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
