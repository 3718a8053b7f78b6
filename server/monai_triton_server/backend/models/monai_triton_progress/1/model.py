"""Triton's entry point for the model that tells clients how far their scans are."""

from monai_triton_server.backend.tasks.board import TritonPythonModel

__all__ = ["TritonPythonModel"]
