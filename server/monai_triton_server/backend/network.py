"""The network as a callable, reached through Triton's business logic scripting (BLS)."""

import functools

import torch
import triton_python_backend_utils as pb_utils

from monai_triton_server.backend import failures
from monai_triton_server.backend.rooms import ROOM, PipelineRooms
from monai_triton_server.backend.route import TensorRoute
from monai_triton_server.backend.tensors import GPU_ANSWER, to_triton
from monai_triton_server.engine.scores import Network, came_from_half
from monai_triton_server.plan.stored import FOLD
from monai_triton_server.repository.integrity import PipelineVersion
from monai_triton_server.runtimes import RUNTIMES


class BlsNetwork:
    """Calls one version of the network model, and notes how it ran."""

    def __init__(
        self,
        stored: PipelineVersion,
        device: torch.device,
        route: TensorRoute | None,
        rooms: PipelineRooms,
    ) -> None:
        """`route` is None while `find_route` is still trying the routes."""
        self._network, self._version = stored.spec.network, stored.network_version
        self._stored, self._device, self._route, self._rooms = stored, device, route, rooms
        self._last_scores: torch.Tensor | None = None
        self.devices: set[str] = set()  # that have run it
        self.forms: set[str | None] = set()  # that have run; None for a file that is not known
        self._halves: list[torch.Tensor] = []

    def folds(self) -> list[Network]:
        """Return a callable for each fold that the network's file holds."""
        return [functools.partial(self, fold=fold) for fold in range(self._network.folds)]

    def __call__(self, batch: torch.Tensor, fold: int = 0) -> torch.Tensor:
        """Return the scores of a batch, on the pipeline's device."""
        route = self._route or TensorRoute()
        answer = self.exchange(batch.cpu() if route.by_host else batch, route.by_host, fold)
        self.devices.add(ran_on := route.network_device or str(answer.device))
        scores = answer.to(self._device)
        if ran_on != "cpu":
            self._halves.append(came_from_half(scores))
        return scores

    @functools.cached_property
    def _form_of_file(self) -> str | None:
        """The form that NVIDIA's backends run, which is the file as it is."""
        names = [file.name for file in reversed(self._stored.export.files)]
        names = names or [file.name for file in self._stored.network_folder.glob("*")]
        forms = [
            form for name in names for form, runtime in RUNTIMES.items() if runtime.file == name
        ]
        platform = self._stored.network_setting("platform")  # which chooses among several files
        return min(forms, key=lambda form: RUNTIMES[form].platform != platform, default=None)

    def halves(self) -> list[bool]:
        """Return for each call on a GPU whether it ran in half precision. This waits for the GPU."""
        return torch.stack(self._halves).cpu().tolist() if self._halves else []

    def exchange(self, batch: torch.Tensor, by_host: bool, fold: int = 0) -> torch.Tensor:
        """Call the network. Its scores stay on its own device, unless they come `by_host`."""
        host = pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0)
        per_class = batch[:, 0].numel() if self._stored.spec.task == "segmentation" else len(batch)
        try:
            inputs = [to_triton(self._network.input, batch)]
            if self._network.folds > 1:
                inputs.append(to_triton(FOLD, torch.full((len(batch), 1), fold, dtype=torch.int32)))
            # Triton frees an output at once, whatever kernels still read it. Handing over the next
            # input has waited for those, so holding it until here costs no wait of its own.
            self._last_scores = None
            room = self._rooms.vacant(per_class * self._network.out_channels)
            response = pb_utils.InferenceRequest(
                model_name=self._network.model,
                model_version=self._version,
                inputs=inputs,
                requested_output_names=[self._network.output],
                parameters={ROOM: room.address, GPU_ANSWER: not by_host},
                **{"preferred_memory": host} if by_host else {},
            ).exec()
        except pb_utils.TritonModelException as error:
            raise self._failure(str(error)) from error
        if response.has_error():
            raise self._failure(response.error().message())
        note = room.note()
        self.forms.add(note.form if note else self._form_of_file)
        if note and note.shape:
            return room.lend(note.shape)
        scores = pb_utils.get_output_tensor_by_name(response, self._network.output)
        if not scores.is_cpu() and not torch.cuda.is_available():
            raise RuntimeError(f"torch {torch.__version__} cannot read a GPU's tensors")
        self._last_scores = torch.from_dlpack(scores)
        return self._last_scores

    def _failure(self, message: str) -> Exception:
        # Triton gives up on a stand-in that stalls for a second, which may then still write.
        self._rooms.release()
        tried = self._route is not None
        return failures.from_triton(message, self._network.model, self._version, ipc_works=tried)
