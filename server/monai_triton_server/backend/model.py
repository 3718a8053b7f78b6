"""The class that a stored `model.py` imports. What it does comes from `pipeline.json`."""

import os
from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as pb_utils

from monai_triton_server.backend.classification import Classification
from monai_triton_server.backend.file_steps import FileStep
from monai_triton_server.backend.pair import Pair
from monai_triton_server.backend.segmentation import Segmentation
from monai_triton_server.backend.served import Served
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.integrity import FAIL_DAMAGED_VARIABLE, DamagedError

__all__ = ["TritonPythonModel"]


def _handler(served: Served) -> Callable[[list[Any]], list[Any]]:
    if served.info.task in ("decode", "encode"):
        return FileStep(served)
    try:
        pair = Pair(served)
        return (Segmentation if pair.spec.task == "segmentation" else Classification)(served, pair)
    except (DamagedError, SpecError) as error:
        if len(versions(served.folder.parent)) < 2 or FAIL_DAMAGED_VARIABLE in os.environ:
            raise
        # To fail here would fail the model's good versions too, so this one loads, and refuses.
        damage = DamagedError(str(error))
        pb_utils.Logger.log_error(f"{served.name} version {served.version} is damaged: {damage}")
        return lambda requests: [served.failure(damage) for _ in requests]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._served = Served(args)
        self._handle = _handler(self._served)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._handle(requests)

    def finalize(self) -> None:
        self._served.metrics.close()
