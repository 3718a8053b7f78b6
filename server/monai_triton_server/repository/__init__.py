"""From a MONAI bundle to the folders that Triton serves."""
