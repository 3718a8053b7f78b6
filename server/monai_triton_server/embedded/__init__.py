"""NVIDIA's `tritonserver`, started from its wheel with no container."""
