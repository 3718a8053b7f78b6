"""A loaded pipeline: its plan, its checked network, and the reports of what it has done."""

from collections.abc import Sequence

import monai
import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core import VERSION, report
from monai_triton.core.contract import REPORT
from monai_triton_server import gpu
from monai_triton_server.backend.compiled import CompiledCheck
from monai_triton_server.backend.failures import not_ready
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.rooms import PipelineRooms
from monai_triton_server.backend.route import TensorRoute, find_route
from monai_triton_server.backend.tensors import Outputs, json_to_triton, log_fallback
from monai_triton_server.engine import findings
from monai_triton_server.engine.classify import ClassifiedImage
from monai_triton_server.engine.method import method_of
from monai_triton_server.engine.observer import Observer
from monai_triton_server.engine.segment import SegmentedScan
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion

_VERSIONS = {"monai-triton": VERSION, "monai": monai.__version__, "torch": str(torch.__version__)}
_OVERFLOW = "half precision overflowed, so some or all of the network's work was done in float32"


class LoadedPipeline:
    """A stored pipeline, compiled, and the one version of the network model that it calls."""

    def __init__(self, instance: ModelInstance) -> None:
        self._instance = instance
        self._stored = PipelineVersion.read(instance.folder)
        self._stored.check_network()
        self._unchecked = CompiledCheck.of(self._stored)
        spec, export = self._stored.spec, self._stored.export
        self.plan = compile_plan(spec, export)
        window = self.plan.parts[0].tiling.network_window
        channels = export.probe_shape[0] if export.probe_shape else len(spec.input.channels)
        usual = (channels, *(window or (64,) * spec.input.spatial_dims))
        self._probe_shape = export.probe_shape or usual
        if instance.info.parameters.get(FIXED_WINDOWS) == "true" and gpu.count():
            self.plan = compile_plan(spec, export.model_copy(update={"stride": None}))
            self._probe_shape = usual if window else self._probe_shape
        self._method = method_of(self.plan, self._stored.about)
        self._proved = bool((proof := self._stored.proof) and proof.is_conclusive)
        self._overflowed = False
        self._damage: DamagedError | None = None
        self._rooms = PipelineRooms()
        instance.heap.on_rest(self._rooms.release)
        # A pipeline on the CPU may still call a network on a GPU.
        self._route = None if gpu.count() else TensorRoute()
        if export.network_file and not self._stored.network_folder.parent.is_dir():
            pb_utils.Logger.log_warn(
                f"{instance.name}: {spec.network.model} is not in the same folder, so it cannot "
                "be checked until it is"
            )

    def network(self) -> BlsNetwork:
        """Return the network as a callable, for one request or for one batch of requests."""
        self._check()
        if self._route is None:
            self._route = self._find_route()
        if self._unchecked:
            trial = BlsNetwork(self._stored, self._instance.device, self._route, self._rooms)
            self._unchecked.check_scores(trial, self._instance.device)
            self._unchecked = None
        return BlsNetwork(self._stored, self._instance.device, self._route, self._rooms)

    def _check(self) -> None:
        """Check the network at each request, since Triton may load it later, or load it anew."""
        try:
            if not self._damage:
                self._stored.check_network()
        except DamagedError as error:
            # Never cleared: Triton may keep the wrong network loaded when the right file is back.
            self._damage = error
        if self._damage:
            raise self._damage.with_traceback(None)
        file = self._stored.network_file
        if file and file.parents[1].is_dir() and not file.exists():
            raise not_ready(self._stored.spec.network.model, self._stored.network_version)

    def _find_route(self) -> TensorRoute:
        """Find the route at the first request, since Triton allows no BLS call during a load."""
        trial = BlsNetwork(self._stored, self._instance.device, None, self._rooms)
        route = find_route(
            self._instance.device,
            lambda device, by_host: trial.exchange(self._zeros(device), by_host).device,
        )
        if route.by_host:
            self._instance.fall_back(
                f"GPU tensors cannot cross to Triton ({route.fault}), so they go through the host"
            )
        return route

    def _zeros(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(1, *self._probe_shape, device=device)

    def probe(self) -> Outputs:
        """Call the network once, and return a report of what this model is."""
        network = self.network()
        network(self._zeros(self._instance.device))
        own = {"keep_largest": self.plan.keep_largest, "method": self._method}
        return [json_to_triton(REPORT, {**self._common(network, []), **own})]

    def mask_report(
        self, network: BlsNetwork, result: SegmentedScan, observer: Observer
    ) -> report.SegmentationReport:
        """Return the report of a mask: its measures, and how it was made."""
        made: report.SegmentationReport = {
            **self._common(network, result.warnings),  # type: ignore[typeddict-item]  # optional keys
            "mode": result.mode,
            "keep_largest": result.keep_largest,
            "axis_order": axis_order(self._stored.spec),
            "method": self._method,
            "labels": result.labels,
            "windows": result.windows,
            "seconds": observer.seconds(),
        }
        if result.probabilities is not None:
            made["probabilities"] = True
        return made

    def class_report(
        self, network: BlsNetwork, found: ClassifiedImage, batch: int, observer: Observer
    ) -> report.ClassificationReport:
        """Return the report of one image, which ran in a batch of `batch` images."""
        return {
            **self._common(network, [*findings.about_weights(self.plan)]),
            "label": found.label,
            "probabilities": found.probabilities,
            "batch_size": batch,
            "seconds": observer.seconds(),
        }

    def _common(
        self, network: BlsNetwork, warnings: Sequence[report.ReportWarning]
    ) -> report.Report:
        instance, halves = self._instance, network.halves()
        overflowed = self._stored.export.half_on_gpu and not all(halves)
        notes = [*instance.fallbacks, *[_OVERFLOW] * overflowed]
        if overflowed and not self._overflowed:
            self._overflowed = True
            log_fallback(instance.name, _OVERFLOW)
        return {
            "format_version": report.FORMAT_VERSION,
            "model": instance.name,
            "model_version": int(instance.version),
            "weights": self.plan.weights.published(),
            "device": network.device,
            "precision": self._precision(halves),
            "form": network.form,
            "versions": dict(_VERSIONS),
            "proved": self._proved,
            "warnings": [*warnings, *(report.warning("gpu_fallback", note) for note in notes)],
        }

    def _precision(self, halves: list[bool]) -> str:
        """Tell the precision from the scores, since TensorRT 11 ignores what was asked for."""
        if halves and self._instance.info.parameters.get(TENSORRT_HALF) == "true":
            # It chooses layer by layer, so float32 scores say nothing of the layers before.
            return "float16" if all(halves) else "float16 or float32"
        return "float16" if self._stored.export.half_on_gpu and any(halves) else "float32"
