"""The real Triton through its GPU code, on a machine with no GPU. It shows nothing of a real one."""
