"""`monai.tar.gz`: the Python environment that a model takes along to NVIDIA's server."""
