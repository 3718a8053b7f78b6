"""The class that a stored `model.py` imports. What it does comes from `pipeline.json`."""

import os
from collections.abc import Callable

import triton_python_backend_utils as pb_utils
from threadpoolctl import ThreadpoolController

from monai_triton_server.backend.heap import Heap, release_freed_memory
from monai_triton_server.backend.served import Served
from monai_triton_server.backend.tasks.imports import import_monai
from monai_triton_server.backend.tasks.privacy import close_shared_memory
from monai_triton_server.backend.tensors import Requests, Responses
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.integrity import FAIL_DAMAGED_VARIABLE, DamagedError, read_spec

__all__ = ["TritonPythonModel"]


def _pipeline(served: Served) -> Callable[[Requests], Responses]:
    """Imports only what this model needs."""
    import_monai(read_spec(served.folder))
    from monai_triton_server.backend.pair import Pair

    pair = Pair(served)
    if pair.plan.task == "segmentation":
        from monai_triton_server.backend.tasks.segmentation import SegmentationTask

        return SegmentationTask(served, pair)
    from monai_triton_server.backend.tasks.classification import ClassificationTask

    return ClassificationTask(served, pair)


def _handler(served: Served) -> Callable[[Requests], Responses]:
    if served.info.task in ("decode", "encode"):
        from monai_triton_server.backend.tasks.file_steps import FileStep

        return FileStep(served)
    try:
        return _pipeline(served)
    except (DamagedError, SpecError) as error:
        if len(versions(served.folder.parent)) < 2 or FAIL_DAMAGED_VARIABLE in os.environ:
            raise
        # To fail here would fail the model's good versions too, so this one loads, and refuses.
        damage = DamagedError(str(error))
        pb_utils.Logger.log_error(f"{served.name} version {served.version} is damaged: {damage}")
        return lambda requests: [served.failure(damage) for _ in requests]


class TritonPythonModel:
    """The class that Triton looks for, by this name."""

    def initialize(self, args: dict[str, str]) -> None:
        """Compile the plan and rehearse it, so that a fault fails the load."""
        close_shared_memory()
        self._served = Served(args)
        self._heap = Heap(self._served.device)
        self._handle = _handler(self._served)
        # Even a 4 x 4 affine wakes NumPy's threads, which then spin on the network's cores.
        ThreadpoolController().select(threading_layer="pthreads").limit(limits=1)
        release_freed_memory()

    def execute(self, requests: Requests) -> Responses:
        """One response for each request, whatever becomes of it."""
        with self._heap.in_use():
            return self._handle(requests)

    def finalize(self) -> None:
        """Called when the model is unloaded."""
        self._served.metrics.close()
