"""Tensors in, tensors out. Nothing here knows of Triton."""
