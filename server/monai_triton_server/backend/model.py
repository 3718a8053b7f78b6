"""The classes that a `model.py` imports. They import torch only when their model starts.

A model starts at its load or, if its config says so, at its first request. Until then its process is
small, so a repository can hold many more models than are in use.
"""

from __future__ import annotations

import json
import traceback
from typing import Protocol

import triton_python_backend_utils as pb_utils

from monai_triton.allowance import limit_threads
from monai_triton.core.contract import START_ON_REQUEST, with_code
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.backend.tasks.privacy import close_shared_memory

_Requests = list["pb_utils.InferenceRequest"]
_Responses = list["pb_utils.InferenceResponse"]


class _Started(Protocol):
    def execute(self, requests: _Requests) -> _Responses: ...


class ServedModel:
    """A pipeline or a step of a file endpoint, as Triton runs it."""

    def initialize(self, args: dict[str, str]) -> None:
        """Start the model, unless that is to wait for a request."""
        close_shared_memory()
        limit_threads()  # for NVIDIA's server, whose container may have a CPU quota
        waits = json.loads(args["model_config"]).get("parameters", {}).get(START_ON_REQUEST, {})
        self._args = args
        self._started = None if waits.get("string_value") == "true" else self._start(args)

    def execute(self, requests: _Requests) -> _Responses:
        """Return one response for each request, whether it succeeds or fails."""
        try:
            self._started = self._started or self._start(self._args)
        except Exception as error:
            pb_utils.Logger.log_error(traceback.format_exc())
            known = (
                error
                if isinstance(error, MonaiTritonError)
                else MonaiTritonError("see the server's log")
            )
            message = with_code(f"{self._args['model_name']} cannot start: {known}", known.code)
            return [pb_utils.InferenceResponse([], pb_utils.TritonError(message)) for _ in requests]
        return self._started.execute(requests)

    def _start(self, args: dict[str, str]) -> _Started:
        from monai_triton_server.backend.tasks.dispatch import StartedModel

        return StartedModel(args)


class ServedNetwork(ServedModel):
    """A network in the embedded server, whose wheel lacks NVIDIA's backends."""

    runtime: str  # a key of `RUNTIMES`, which the stand-in's `model.py` sets in a subclass

    def _start(self, args: dict[str, str]) -> _Started:
        from monai_triton_server.backend.runtimes import StandInBackend

        return StandInBackend(args, self.runtime)


TritonPythonModel = ServedModel  # the name that Triton looks for, and that each model.py imports
