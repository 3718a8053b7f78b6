"""The one place where the server writes reports."""

from collections.abc import Sequence
from typing import cast

import monai
import torch

from monai_triton.core import VERSION
from monai_triton.core.report import (
    FORMAT_VERSION,
    ClassificationReport,
    ProbeReport,
    Report,
    ReportWarning,
    SegmentationReport,
    warning,
)
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.tensors import log_fallback
from monai_triton_server.engine import findings
from monai_triton_server.engine.classify import ClassifiedImage
from monai_triton_server.engine.method import method_of
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.segment import SegmentedScan
from monai_triton_server.plan.plan import Plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import TENSORRT_HALF
from monai_triton_server.repository.integrity import PipelineVersion

_VERSIONS = {"monai-triton": VERSION, "monai": monai.__version__, "torch": str(torch.__version__)}
_OVERFLOW = "half precision overflowed, so some or all of the network's work was done in float32"


class ReportWriter:
    """Writes one model's reports, each with the weights, the device and the precision used."""

    def __init__(self, instance: ModelInstance, plan: Plan, stored: PipelineVersion) -> None:
        self._instance, self._plan, self._half_on_gpu = instance, plan, stored.export.half_on_gpu
        self._overflowed = False
        self._axis_order = axis_order(stored.spec)
        self._proved = bool((proof := stored.proof) and proof.is_conclusive)
        self._method = method_of(plan, stored.about)

    def of_probe(self, network: BlsNetwork) -> ProbeReport:
        """Return the report of a probe, which says what the model is."""
        own = {"keep_largest": self._plan.keep_largest, "method": self._method}
        return cast(ProbeReport, {**self._common(network, []), **own})

    def of_mask(
        self, network: BlsNetwork, result: SegmentedScan, observer: Observer
    ) -> SegmentationReport:
        """Return the report of a mask: its measures, and how it was made."""
        report: SegmentationReport = {
            **self._common(network, result.warnings),  # type: ignore[typeddict-item]  # optional keys
            "mode": result.mode,
            "keep_largest": result.keep_largest,
            "axis_order": self._axis_order,
            "method": self._method,
            "labels": result.labels,
            "windows": result.windows,
            "seconds": observer.seconds(),
        }
        if result.probabilities is not None:
            report["probabilities"] = True
        return report

    def of_class(
        self, network: BlsNetwork, found: ClassifiedImage, batch: int, observer: Observer
    ) -> ClassificationReport:
        """Return the report of one image, which ran in a batch of `batch` images."""
        return {
            **self._common(network, [*findings.about_weights(self._plan)]),
            "label": found.label,
            "probabilities": found.probabilities,
            "batch_size": batch,
            "seconds": observer.seconds(),
        }

    def _common(self, network: BlsNetwork, warnings: Sequence[ReportWarning]) -> Report:
        instance, halves = self._instance, network.halves()
        overflowed = self._half_on_gpu and not all(halves)
        notes = [*instance.fallbacks, *[_OVERFLOW] * overflowed]
        if overflowed and not self._overflowed:
            self._overflowed = True
            log_fallback(instance.name, _OVERFLOW)
        return {
            "format_version": FORMAT_VERSION,
            "model": instance.name,
            "model_version": int(instance.version),
            "weights": self._plan.weights.published(),
            "device": network.device,
            "precision": self._precision(halves),
            "versions": dict(_VERSIONS),
            "proved": self._proved,
            "warnings": [*warnings, *(warning("gpu_fallback", note) for note in notes)],
        }

    def _precision(self, halves: list[bool]) -> str:
        """Tell the precision from the scores, since TensorRT 11 ignores what was asked for."""
        if halves and self._instance.info.parameters.get(TENSORRT_HALF) == "true":
            # It chooses layer by layer, so float32 scores say nothing of the layers before.
            return "float16" if all(halves) else "float16 or float32"
        return "float16" if self._half_on_gpu and any(halves) else "float32"
