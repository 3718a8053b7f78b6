"""A pipeline's tie to its network: that it is the right one, and how to reach it."""

from __future__ import annotations

import json

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.core.contract import REPORT
from monai_triton_server import gpu
from monai_triton_server.backend.crossing import Crossing, find_crossing
from monai_triton_server.backend.failures import not_ready
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.reports import Reports
from monai_triton_server.backend.served import Served
from monai_triton_server.backend.tensors import json_to_triton
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import FIXED_WINDOWS
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion


class Pair:
    """A stored pipeline, compiled, and the one version of the network model that it calls."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._stored = PipelineVersion.read(served.folder)
        self._stored.check_network()
        spec, export = self._stored.spec, self._stored.export
        self.plan = compile_plan(spec, export)
        window = self.plan.parts[0].tiling.network_window
        channels = export.probe_shape[0] if export.probe_shape else len(spec.input.channels)
        usual = (channels, *(window or (64,) * spec.input.spatial_dims))
        self._probe_shape = export.probe_shape or usual
        if served.info.parameters.get(FIXED_WINDOWS) == "true" and gpu.count():
            self.plan = compile_plan(spec, export.model_copy(update={"stride": None}))
            self._probe_shape = usual if window else self._probe_shape
        self.reports = Reports(served, self.plan, export.half_on_gpu)
        self._damage: DamagedError | None = None
        # A pipeline on the CPU may still call a network on a GPU.
        self._crossing = None if gpu.count() else Crossing()
        if export.network_file and not self._stored.network_folder.parent.is_dir():
            pb_utils.Logger.log_warn(
                f"{served.name}: {spec.network.model} is not in the same folder, so it cannot "
                "be checked until it is"
            )

    def network(self) -> BlsNetwork:
        """A callable for one request, or for one batch of them."""
        self._check()
        if self._crossing is None:
            self._crossing = self._find_crossing()
        return BlsNetwork(self._stored, self._served.device, self._crossing)

    def _check(self) -> None:
        """On each request, since Triton may load the network after the pipeline, or load it anew."""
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

    def _find_crossing(self) -> Crossing:
        """With the first request or probe, since Triton allows no BLS call while a model loads."""
        trial = BlsNetwork(self._stored, self._served.device, None)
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
        return torch.zeros(1, *self._probe_shape, device=device)

    def probe(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse | None:
        """If the request is a probe: call the network, and answer with what this model is."""
        if json.loads(request.parameters()).get("probe") is not True:
            return None
        network = self.network()
        network(self._zeros(self._served.device))
        report = json_to_triton(REPORT, self.reports.of_probe(network))
        return pb_utils.InferenceResponse(output_tensors=[report])
