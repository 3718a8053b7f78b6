"""`monai-triton gateway`: served models, in the protocols of viewers' plugins. It has its own extra."""
