"""A started model, which hands requests to the task that its config and `pipeline.json` state."""

import os
from collections.abc import Callable

import triton_python_backend_utils as pb_utils
from threadpoolctl import ThreadpoolController

from monai_triton_server.backend.heap import release_freed_memory
from monai_triton_server.backend.instance import ModelInstance
from monai_triton_server.backend.tasks.imports import import_monai
from monai_triton_server.backend.tensors import Requests, Responses
from monai_triton_server.plan.stored import PipelineSpec, SpecError
from monai_triton_server.repository.files import PIPELINE, versions
from monai_triton_server.repository.integrity import (
    FAIL_DAMAGED_VARIABLE,
    DamagedError,
    read_record,
)


def _pipeline_task(instance: ModelInstance) -> Callable[[Requests], Responses]:
    """Load the pipeline, and import only what its task needs."""
    import_monai(read_record(PipelineSpec, instance.folder / PIPELINE))
    from monai_triton_server.backend.pipeline import LoadedPipeline

    pipeline = LoadedPipeline(instance)
    if pipeline.plan.task == "segmentation":
        from monai_triton_server.backend.tasks.segmentation import SegmentationTask

        return SegmentationTask(instance, pipeline)
    from monai_triton_server.backend.tasks.classification import ClassificationTask

    return ClassificationTask(instance, pipeline)


def _handler(instance: ModelInstance) -> Callable[[Requests], Responses]:
    if instance.info.card.task in ("decode", "encode"):
        from monai_triton_server.backend.tasks.file_steps import FileStep

        return FileStep(instance)
    try:
        return _pipeline_task(instance)
    except (DamagedError, SpecError) as error:
        if len(versions(instance.folder.parent)) < 2 or FAIL_DAMAGED_VARIABLE in os.environ:
            raise
        # To fail here would fail the model's good versions too, so this one loads, and refuses.
        damage = DamagedError(str(error))
        pb_utils.Logger.log_error(f"{instance.name} version {instance.version} is damaged: {error}")
        return lambda requests: [instance.failure(damage) for _ in requests]


class StartedModel:
    """A pipeline or a step of a file endpoint, as Triton runs it."""

    def __init__(self, args: dict[str, str]) -> None:
        """Compile the plan and rehearse it, so that a fault fails the start."""
        self._instance = ModelInstance(args)
        self._handle = _handler(self._instance)
        # Even a 4 x 4 affine wakes NumPy's threads, which then spin on the network's cores.
        ThreadpoolController().select(threading_layer="pthreads").limit(limits=1)
        release_freed_memory()

    def execute(self, requests: Requests) -> Responses:
        """Return one response for each request, whether it succeeds or fails."""
        with self._instance.heap.in_use():
            return self._handle(requests)
