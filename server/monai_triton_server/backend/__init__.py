"""The code that runs inside Triton: the only part that imports its Python backend API."""
