"""Runs a plan on a scan: tensors in, tensors out. Nothing here knows of Triton."""
