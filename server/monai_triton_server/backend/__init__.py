"""The code that runs inside Triton: the only part that imports its Python backend API."""

import os

# Before torch's first allocation: huge pages make the first touch of a large tensor cheap.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
