"""AOTInductor, for the `torch_aoti` platform of Triton's PyTorch backend."""
