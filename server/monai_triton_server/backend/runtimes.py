"""A Python-based stand-in for each runtime's backend, which the embedded server's wheel lacks."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import torch
import triton_python_backend_utils as pb_utils

from monai_triton_server.backend import tensors
from monai_triton_server.backend.heap import Heap, release_freed_memory
from monai_triton_server.backend.rooms import ROOM, MappedRoom, MappedRooms, Note
from monai_triton_server.backend.tensors import Requests, Responses
from monai_triton_server.engine import memory
from monai_triton_server.engine.faults import cause_of, is_out_of_memory
from monai_triton_server.plan.budgets import SLAB_BYTES
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.runtimes.base import LoadedNetwork, LoadJob


class StandInBackend:
    """Runs the requests of a dynamic batch as one call, and parts the outputs again."""

    def __init__(self, args: dict[str, str], kind: str) -> None:
        """Load the version's file on the instance's device. `kind` is a key of `RUNTIMES`."""
        config, runtime = json.loads(args["model_config"]), RUNTIMES[kind]
        self._device, _ = tensors.prepare_device(args)
        self._heap = Heap(self._device)
        self._input_device = self._device if runtime.takes_gpu_tensors else torch.device("cpu")
        self._inputs, self._outputs = ([t["name"] for t in config[s]] for s in ("input", "output"))
        parameters = {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()}
        # Triton names the Python backend's own file here when the config names none.
        name = config.get("default_model_filename")
        file = Path(pb_utils.get_model_dir(), name if name and name != "model.py" else runtime.file)

        def fall_back(reason: str) -> None:
            tensors.fall_back_to_cpu(config["name"], reason)
            self._device = torch.device("cpu")

        def log(line: str) -> None:
            pb_utils.Logger.log_info(f"{config['name']}: {line}")

        job = LoadJob(file, self._inputs, self._outputs, parameters, self._device, fall_back, log)
        self._run: LoadedNetwork = pkgutil.resolve_name(runtime.loader)(job)
        self._rooms = MappedRooms()
        self._heap.on_rest(self._run.rest)
        self._heap.on_rest(self._rooms.release)
        release_freed_memory()

    def execute(self, requests: Requests) -> Responses:
        """Return one response for each request. The requests of a batch fail together."""
        try:
            with self._heap.in_use():
                return self._respond(requests)
        except Exception as error:
            pb_utils.Logger.log_error(str(error))
            cause, exhausted = cause_of(error), is_out_of_memory(error)
        if exhausted:  # out here the traceback is gone, and the tensors that it held
            memory.release_cached()
        failure = pb_utils.TritonError(f"out of memory: {cause}" if exhausted else cause)
        return [pb_utils.InferenceResponse(output_tensors=[], error=failure) for _ in requests]

    @torch.inference_mode()
    def _respond(self, requests: Requests) -> Responses:
        parts = {
            name: [tensors.input_of(request, name).to(self._input_device) for request in requests]
            for name in self._inputs
        }
        rooms = [self._rooms.find(json.loads(r.parameters()).get(ROOM)) for r in requests]
        # A room is one request's, and must never hold the scores of another.
        own = rooms[0].values if rooms[0] and len(rooms) == 1 and self._fills_rooms else None
        inputs = {n: torch.cat(p) if len(p) > 1 else p[0] for n, p in parts.items()}
        outputs = self._run(inputs, own)
        sizes = [len(part) for part in parts[self._inputs[0]]]
        shares = [o.split(sizes) if len(requests) > 1 else [o] for o in outputs]
        return [
            self._answer(request, self._left_to_send(room, [share[at] for share in shares]))
            for at, (request, room) in enumerate(zip(requests, rooms, strict=True))
        ]

    @property
    def _fills_rooms(self) -> bool:
        return self._device.type == "cpu" and len(self._outputs) == 1

    def _left_to_send(
        self, room: MappedRoom | None, outputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """Put what can go there in a pipeline's room, and return the outputs that Triton must carry."""
        if room:
            taken = self._fills_rooms and room.take(outputs[0])
            room.write(Note(self._run.form, list(outputs[0].shape) if taken else None))
            if taken:
                return []
        if any(output.is_cpu and output.nbytes > SLAB_BYTES for output in outputs):
            release_freed_memory()  # Triton copies it twice, and no hole would hold such a copy
        return outputs

    def _answer(
        self, request: pb_utils.InferenceRequest, outputs: Sequence[torch.Tensor]
    ) -> pb_utils.InferenceResponse:
        """A pipeline's answer stays on the network's device, which shows it where that ran."""
        direct = json.loads(request.parameters()).get(tensors.GPU_ANSWER)
        moved = [output.to(self._device if direct else "cpu") for output in outputs]
        return pb_utils.InferenceResponse(list(map(tensors.to_triton, self._outputs, moved)))
