"""The pipeline's own Prometheus metrics, served with Triton's."""

from __future__ import annotations

import ctypes
from typing import cast

import triton_python_backend_utils as pb_utils

from monai_triton.core.report import ClassificationReport, SegmentationReport

_BUCKETS_S = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_FAMILIES = {
    "stage_seconds": ("Time per request in each stage", "HISTOGRAM"),
    "windows_total": ("Windows run, skipped, and run as a scout", "COUNTER"),
    "warnings_total": ("Warnings in reports", "COUNTER"),
    "refusals_total": ("Requests answered with an error", "COUNTER"),
}


class Metrics:
    """The metrics of one version of a model. If Triton's metrics are off, nothing is recorded."""

    def __init__(self, model: str, version: str) -> None:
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

    def _record(self, family: str, label: str, value: str, amount: float) -> None:
        if not self._families:
            return
        histogram = _FAMILIES[family][1] == "HISTOGRAM"
        if (family, value) not in self._metrics:
            self._metrics[family, value] = self._families[family].Metric(
                labels=self._labels | {label: value}, **{"buckets": _BUCKETS_S} if histogram else {}
            )
        metric = self._metrics[family, value]
        (metric.observe if histogram else metric.increment)(amount)

    def answered(self, report: SegmentationReport | ClassificationReport) -> None:
        """Count a request's time, windows and warnings."""
        for stage, seconds in report["seconds"].items():
            self._record("stage_seconds", "stage", stage, seconds)
        for outcome, count in cast("dict[str, int]", report.get("windows", {})).items():
            self._record("windows_total", "outcome", outcome, count)
        for warning in report["warnings"]:
            self._record("warnings_total", "code", warning["code"], 1)

    def refused(self, code: str) -> None:
        """Count an error by its code."""
        self._record("refusals_total", "code", code, 1)

    def close(self) -> None:
        """Keep the metrics for good: a reloaded version shares them, and freeing them crashes Triton."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
