"""Other models of the repository, run in this model's process so that they share its scan.

A guest's plan runs here, and calls the guest's own networks. The guest's process is not needed.
"""

import contextlib
from pathlib import Path

import triton_python_backend_utils as pb_utils

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.backend.pipeline import LoadedPipeline
from monai_triton_server.backend.tasks.imports import can_run
from monai_triton_server.backend.tasks.scans import ScanModel
from monai_triton_server.repository.files import versions
from monai_triton_server.repository.integrity import PipelineVersion


class Guests:
    """The models that have been asked for together with the `host`."""

    def __init__(self, host: ScanModel) -> None:
        self._host = host
        self._loaded: dict[Path, ScanModel] = {}

    def find(self, name: str, version: int | None) -> ScanModel | None:
        """Return that version or else the newest. None unless it would give the same mask here."""
        instance = self._host.instance
        if name == instance.name and version in (None, int(instance.version)):
            return self._host
        model = instance.folder.parents[1] / name
        # If the model is missing or damaged, its own request will say so.
        with contextlib.suppress(OSError, MonaiTritonError, pb_utils.TritonModelException):
            for number in [version] if version else reversed(versions(model)):
                if pb_utils.is_model_ready(name, str(number)):
                    return self._load(model / str(number))
        return None

    def _load(self, folder: Path) -> ScanModel | None:
        stored, host = PipelineVersion.read(folder), self._host
        # Its owner may have added code of their own to a model.py.
        codes = {(own / "model.py").read_bytes() for own in (folder, host.instance.folder)}
        if len(codes) > 1 or not can_run(stored.spec):
            return None
        known = self._loaded.get(folder)
        if not known or (known.pipeline.stored, known.pipeline.proof) != (stored, stored.proof):
            instance = host.instance.as_guest(folder)
            known = self._loaded[folder] = ScanModel(instance, LoadedPipeline(instance))
        plan = known.pipeline.plan
        fits = not plan.mask_shape and host.pipeline.plan.wide_labels >= plan.wide_labels
        return known if plan.task == "segmentation" and fits else None
