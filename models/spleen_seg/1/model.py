"""Triton's entry point. What the model does is stated in its config and its pipeline.json."""

from monai_triton_server.backend.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
