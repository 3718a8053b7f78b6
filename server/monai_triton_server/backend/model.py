"""The class that a stored `model.py` imports. What it does comes from `pipeline.json`."""

from collections.abc import Callable
from typing import Any

from monai_triton_server.backend.classification import Classification
from monai_triton_server.backend.file_steps import FileStep
from monai_triton_server.backend.segmentation import Segmentation
from monai_triton_server.backend.served import Served
from monai_triton_server.pipeline.spec import PipelineSpec

__all__ = ["TritonPythonModel"]


def _handler(served: Served) -> Callable[[list[Any]], list[Any]]:
    if served.info.task in ("decode", "encode"):
        return FileStep(served)
    file = served.folder / "pipeline.json"
    spec = PipelineSpec.parse(file.read_text(), file.name)
    return (
        Segmentation(served, spec) if spec.task == "segmentation" else Classification(served, spec)
    )


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._served = Served(args)
        self._handle = _handler(self._served)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._handle(requests)

    def finalize(self) -> None:
        self._served.metrics.close()
