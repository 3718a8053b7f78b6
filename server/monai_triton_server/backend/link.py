"""A pipeline's link to one version of a network model: checked, and with a route for its tensors."""

import torch
import triton_python_backend_utils as pb_utils

from monai_triton_server import gpu
from monai_triton_server.backend.compiled import CompiledCheck
from monai_triton_server.backend.failures import not_ready
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.network import BlsNetwork
from monai_triton_server.backend.route import TensorRoute, find_route
from monai_triton_server.plan.plan import Plan
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion


class NetworkLink:
    """The network of one `stored` stage, whose own plan is `plan`."""

    def __init__(
        self, instance: ModelInstance, stored: PipelineVersion, plan: Plan, *, whole_window: bool
    ) -> None:
        """With `whole_window`, the network may take no smaller input than its window."""
        self._instance, self._stored = instance, stored
        stored.check_network()
        self._unchecked = CompiledCheck.of(stored)
        window, cheap = plan.parts[0].tiling.network_window, stored.export.probe_shape
        channels = cheap[0] if cheap else len(plan.input.channels)
        usual = (channels, *(window or (64,) * plan.input.spatial_dims))
        self._probe_shape = usual if whole_window and window else cheap or usual
        self._damage: DamagedError | None = None
        # A pipeline on the CPU may still call a network on a GPU.
        self._route = None if gpu.count() else TensorRoute()
        if stored.export.network_file and not stored.network_folder.parent.is_dir():
            pb_utils.Logger.log_warn(
                f"{instance.name}: {stored.spec.network.model} is not in the same folder, so it "
                "cannot be checked until it is"
            )

    @property
    def name(self) -> str:
        """The network's version, as MODEL/VERSION."""
        return f"{self._stored.spec.network.model}/{self._stored.network_version}"

    def network(self) -> BlsNetwork:
        """Return the network as a callable, for one request or for one batch of requests."""
        self._check()
        if self._route is None:
            self._route = self._find_route()
        if self._unchecked:
            self._unchecked.check_scores(self._callable(self._route), self._instance.device)
            self._unchecked = None
        return self._callable(self._route)

    def zeros(self, device: torch.device) -> torch.Tensor:
        """Return a cheap input that the network takes."""
        return torch.zeros(1, *self._probe_shape, device=device)

    def _callable(self, route: TensorRoute | None) -> BlsNetwork:
        return BlsNetwork(self._stored, self._instance.device, route, self._instance.rooms)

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
        trial = self._callable(None)
        route = find_route(
            self._instance.device,
            lambda device, by_host: trial.exchange(self.zeros(device), by_host).device,
        )
        if route.by_host:
            self._instance.fall_back(
                f"GPU tensors cannot cross to Triton ({route.fault}), so they go through the host"
            )
        return route
