"""The network as a callable, reached through Triton's business logic scripting (BLS)."""

from typing import Any

import torch
import triton_python_backend_utils as pb_utils

from monai_triton.errors import ServerUnavailableError
from monai_triton_server.backend.tensors import release_freed_memory, to_torch, to_triton
from monai_triton_server.pipeline.blend import SLAB_BYTES
from monai_triton_server.pipeline.spec import Network
from monai_triton_server.pipeline.windows import is_out_of_memory


class CancelledError(Exception):
    """The caller no longer waits for the answer."""


class BlsNetwork:
    """Calls one version of the network model on behalf of `requests`."""

    def __init__(
        self, network: Network, version: int | None, device: torch.device, requests: list[Any]
    ) -> None:
        self._network = network
        self._version = version
        self._device = device
        self._requests = requests
        self._held: torch.Tensor | None = None

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        if all(request.is_cancelled() for request in self._requests):
            raise CancelledError
        on_gpu = self._device.type == "cuda"
        if not on_gpu and batch[:, 0].nbytes * self._network.out_channels > SLAB_BYTES:
            release_freed_memory()  # blending scores this large leaves big holes in the heap
        windows = to_triton(self._network.input, batch)
        # Triton frees an output at once, whatever kernels still read it. Handing over the next
        # input has waited for those, so holding it until here costs no wait of its own.
        self._held = None
        memory = pb_utils.TRITONSERVER_MEMORY_GPU if on_gpu else pb_utils.TRITONSERVER_MEMORY_CPU
        response = pb_utils.InferenceRequest(
            model_name=self._network.model,
            model_version=self._version or -1,
            inputs=[windows],
            requested_output_names=[self._network.output],
            preferred_memory=pb_utils.PreferredMemory(memory, self._device.index or 0),
        ).exec()
        if response.has_error():
            raise self._failure(response.error().message())
        self._held = to_torch(pb_utils.get_output_tensor_by_name(response, self._network.output))
        return self._held.to(self._device)

    def _failure(self, message: str) -> Exception:
        name = self._network.model
        if is_out_of_memory(RuntimeError(message)) or "No space left" in message:
            return MemoryError(message)
        if "Stub process" in message or not self._is_ready():
            version = f" (version {self._version})" if self._version else ""
            return ServerUnavailableError(f"the network model {name}{version} is not ready")
        return RuntimeError(f"{name} failed: {message}")

    def _is_ready(self) -> bool:
        try:
            return bool(pb_utils.is_model_ready(self._network.model, str(self._version or "")))
        except pb_utils.TritonModelException:
            return False
