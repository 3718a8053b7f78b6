"""A pipeline's tie to its network: that it is the right one, how to reach it, and how it ran."""

import json
from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core.report import Report
from monai_triton_server import gpu
from monai_triton_server.backend.crossing import Crossing, find_crossing
from monai_triton_server.backend.network import BlsNetwork, not_ready
from monai_triton_server.backend.served import Served
from monai_triton_server.backend.tensors import log_fallback
from monai_triton_server.engine import findings
from monai_triton_server.engine.tiling.windows import Inferer
from monai_triton_server.plan.stored import FIXED_WINDOWS, TENSORRT_HALF
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion

_OVERFLOW = "half precision overflowed, so some or all of the network's work was done in float32"


class Pair:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._stored = PipelineVersion.read(served.folder)
        self._stored.check_network()
        self.spec, self.export = self._stored.spec, self._stored.export
        self._damage: DamagedError | None = None
        # A pipeline on the CPU may still call a network on a GPU.
        self._crossing = None if gpu.count() else Crossing()
        self._overflowed = False
        if served.info.parameters.get(FIXED_WINDOWS) == "true" and gpu.count():
            window = Inferer.from_step(self.spec.inferer).window
            shape = (len(self.spec.input.channels), *window) if window else self.export.probe_shape
            self.export = self.export.model_copy(update={"stride": None, "probe_shape": shape})
        if self.export.network_file and not self._stored.network_folder.parent.is_dir():
            pb_utils.Logger.log_warn(
                f"{served.name}: {self.spec.network.model} is not in the same folder, so it cannot "
                "be checked until it is"
            )

    @property
    def by_host(self) -> bool:
        """Whether tensors must leave this process from the host's memory."""
        return bool(self._crossing and self._crossing.by_host)

    def network(self, requests: list[Any]) -> BlsNetwork:
        self._check()
        if self._crossing is None:
            self._crossing = self._find_crossing(requests)
        return BlsNetwork(self._stored, self._served.device, self._crossing, requests)

    def _check(self) -> None:
        """On each request, since Triton may load the network after the pipeline, or load it anew."""
        try:
            if not self._damage:
                self._stored.check_network()
        except DamagedError as error:
            self._damage = (
                error  # for good: Triton may keep the wrong network when the file is back
            )
        if self._damage:
            raise self._damage.with_traceback(None)
        file = self._stored.network_file
        if file and file.parents[1].is_dir() and not file.exists():
            raise not_ready(self.spec.network.model, self._stored.network_version)

    def _find_crossing(self, requests: list[Any]) -> Crossing:
        """With the first request or probe, since Triton allows no BLS call while a model loads."""
        trial = BlsNetwork(self._stored, self._served.device, None, requests)
        crossing = find_crossing(
            self._served.device,
            lambda device, by_host: trial.exchange(self._zeros(device), by_host).device,
        )
        if crossing.by_host:
            self._served.fall_back(
                f"GPU tensors cannot cross to Triton ({crossing.fault}), so they go through the host"
            )
        return crossing

    def _zeros(self, device: torch.device) -> torch.Tensor:
        window = Inferer.from_step(self.spec.inferer).window or (64,) * self.spec.input.spatial_dims
        shape = self.export.probe_shape or (len(self.spec.input.channels), *window)
        return torch.zeros(1, *shape, device=device)

    def probe(self, request: Any) -> Any | None:
        """If the request is a probe: call the network, and answer with what this model is."""
        if json.loads(request.parameters()).get("probe") is not True:
            return None
        network = self.network([request])
        network(self._zeros(self._served.device))
        report = self.account(network, {"keep_largest": self.spec.keep_largest})
        return pb_utils.InferenceResponse(output_tensors=[self._served.report_tensor(report)])

    def account(self, network: BlsNetwork, content: Report) -> Report:
        """A report, with what made it."""
        halves = network.halves()
        notes = [*self._served.fallbacks, *([] if all(halves) else [_OVERFLOW])]
        if not all(halves) and not self._overflowed:
            self._overflowed = True
            log_fallback(self._served.name, _OVERFLOW)
        tensorrt = self._served.info.parameters.get(TENSORRT_HALF) == "true"
        half = any(halves) or (tensorrt and network.device != "cpu")
        return {
            "weights": self.export.weights.model_dump(include={"source", "sha256"}),
            "device": network.device,
            "precision": "float16" if half else "float32",
            **content,
            "warnings": [*content.get("warnings", ()), *findings.about_fallbacks(notes)],
        }
