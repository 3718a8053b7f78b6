"""Check a compiled network that NVIDIA's own backend runs, which checks nothing and cannot fall back."""

import torch

from monai_triton.core.errors import ServerUnavailableError
from monai_triton_server import gpu
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.stored import Compiled
from monai_triton_server.repository.integrity import DamagedError, PipelineVersion
from monai_triton_server.runtimes import PORTABLE, RUNTIMES, machine, probes


class CompiledCheck:
    """The container's libtorch is not this process's torch, so the scores must show that it fits."""

    def __init__(self, stored: PipelineVersion, compiled: Compiled) -> None:
        """Raise `DamagedError` if the code cannot run here, before any call could crash Triton."""
        self._stored, self._compiled = stored, compiled
        on_gpu = gpu.count() and stored.network_setting("kind") != "KIND_CPU"
        capabilities = [card.capability for card in gpu.cards()] if on_gpu else [None]
        misfits = [machine.hardware_misfit(compiled, capability) for capability in capabilities]
        if misfits and all(misfits):
            raise DamagedError(self._with_way_out(f"cannot run here: {misfits[0]}"))

    @classmethod
    def of(cls, stored: PipelineVersion) -> "CompiledCheck | None":
        """Return None if the network's config asks for a stand-in, or for the portable file."""
        served_by = stored.network_setting("platform") or stored.network_setting("backend")
        compiled = stored.export.compiled
        return (
            cls(stored, compiled)
            if compiled and served_by in (None, RUNTIMES["aoti"].platform)
            else None
        )

    def check_scores(self, network: Network, device: torch.device) -> None:
        """Raise unless the network gives the scores that `add` recorded."""
        made = f"It was compiled with torch {self._compiled.torch}, which libtorch must match"
        try:
            scores = network(probes.noise(1, *self._compiled.shape).to(device))
        except ServerUnavailableError as error:
            raise ServerUnavailableError(self._with_way_out(f"is not ready. {made}")) from error
        if not probes.gives_recorded_scores(scores, self._compiled):
            raise DamagedError(self._with_way_out(f"gives wrong scores here. {made}"))

    def _with_way_out(self, fault: str) -> str:
        name = self._stored.spec.network.model
        text = f"{name} (version {self._stored.network_version}) {fault}. {machine.COMPILE_AGAIN}"
        if self._compiled.portable_file:
            text += f' Or set the platform in its config to "{PORTABLE.platform}", which runs {PORTABLE.file}.'
        return text
