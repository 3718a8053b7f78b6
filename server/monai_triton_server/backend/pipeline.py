"""A loaded pipeline: its plan, its checked networks, and the reports of what it has done."""

from collections.abc import Sequence
from typing import cast

import monai
import torch

from monai_triton.core import VERSION, report
from monai_triton_server import gpu
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.link import NetworkLink
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.tensors import log_fallback
from monai_triton_server.engine import findings
from monai_triton_server.engine.classify import ClassifiedImage
from monai_triton_server.engine.method import method_of
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.segment import SegmentedScan
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF
from monai_triton_server.repository.integrity import PipelineVersion

_VERSIONS = {"monai-triton": VERSION, "monai": monai.__version__, "torch": str(torch.__version__)}
_OVERFLOW = "half precision overflowed, so some or all of the network's work was done in float32"


Networks = Sequence[BlsNetwork]  # one for each plan of a chain


class LoadedPipeline:
    """A stored pipeline, compiled, and the one version of each network model that it calls."""

    def __init__(self, instance: ModelInstance) -> None:
        self._instance = instance
        self.stored = stored = PipelineVersion.read(instance.folder)
        fixed = instance.info.parameters.get(FIXED_WINDOWS) == "true" and bool(gpu.count())
        export = stored.export.model_copy(update={"stride": None}) if fixed else stored.export
        self.plan = compile_plan(stored.spec, export)
        # Only the config of the pipeline that a stage was taken from tells of its fixed windows.
        self._links = [
            NetworkLink(
                instance, own, plan, whole_window=fixed if own is stored else gpu.count() > 0
            )
            for own, plan in zip(stored.chain, self.plan.chain, strict=True)
        ]
        self._method = method_of(self.plan, stored.about)
        self.proof = stored.proof
        self._overflowed = False

    def networks(self, in_use: dict[str, BlsNetwork] | None = None) -> Networks:
        """Return the chain's networks for one request, whose other models may have some `in_use`."""
        in_use = {} if in_use is None else in_use
        return [in_use.setdefault(link.name, link.network()) for link in self._links]

    def probe(self) -> report.ProbeReport:
        """Call each network once, and return a report of what this model is."""
        networks = self.networks()
        for network, link in zip(networks, self._links, strict=True):
            network(link.zeros(self._instance.device))
        own = {"keep_largest": self.plan.keep_largest, "method": self._method}
        return cast(report.ProbeReport, {**self._common(networks, []), **own})

    def mask_report(
        self, networks: Networks, result: SegmentedScan, observer: Observer
    ) -> report.SegmentationReport:
        """Return the report of a mask: its measures, and how it was made."""
        made: report.SegmentationReport = {
            **self._common(networks, result.warnings),  # type: ignore[typeddict-item]  # optional keys
            "mode": result.mode,
            "keep_largest": result.keep_largest,
            "axis_order": axis_order(self.stored.spec),
            "method": self._method,
            "labels": result.labels,
            "windows": result.windows,
            "seconds": observer.seconds(),
        }
        if result.probabilities is not None:
            made["probabilities"] = True
        return made

    def class_report(
        self, networks: Networks, found: ClassifiedImage, batch: int, observer: Observer
    ) -> report.ClassificationReport:
        """Return the report of one image, which ran in a batch of `batch` images."""
        return {
            **self._common(networks, [*findings.about_weights(self.plan)]),
            "label": found.label,
            "probabilities": found.probabilities,
            "batch_size": batch,
            "seconds": observer.seconds(),
        }

    def _common(
        self, networks: Networks, warnings: Sequence[report.ReportWarning]
    ) -> report.Report:
        instance, halves = self._instance, [network.halves() for network in networks]
        pairs = zip(self.stored.export.chain, halves, strict=True)
        meant = [half for export, own in pairs if export.half_on_gpu for half in own]
        overflowed = not all(meant)
        devices = {device for network in networks for device in network.devices}
        forms = {form for network in networks for form in network.forms}
        notes = [*instance.fallbacks, *[_OVERFLOW] * overflowed]
        if overflowed and not self._overflowed:
            self._overflowed = True
            log_fallback(instance.name, _OVERFLOW)
        return {
            "format_version": report.FORMAT_VERSION,
            "model": instance.name,
            "model_version": int(instance.version),
            "weights": self.plan.weights.published(),
            "device": ",".join(sorted(devices)) or str(instance.device),
            "precision": self._precision(halves[0], meant),
            "form": ",".join(sorted(filter(None, forms))) or None,
            "versions": dict(_VERSIONS),
            "proved": bool(self.proof and self.proof.is_conclusive),
            "warnings": [*warnings, *(report.warning("gpu_fallback", note) for note in notes)],
        }

    def _precision(self, halves: list[bool], meant: list[bool]) -> str:
        """Tell the precision from the scores, since TensorRT 11 ignores what was asked for.

        `halves` are of the last network's calls, and `meant` of all that were to be in half precision.
        """
        if halves and self._instance.info.parameters.get(TENSORRT_HALF) == "true":
            # It chooses layer by layer, so float32 scores say nothing of the layers before.
            return "float16" if all(halves) else "float16 or float32"
        return "float16" if any(meant) else "float32"
