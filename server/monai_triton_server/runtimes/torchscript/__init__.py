"""TorchScript, for Triton's libtorch backend."""
