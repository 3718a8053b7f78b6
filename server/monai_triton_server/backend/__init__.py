"""The code that runs inside Triton: the only part that imports its Python backend API.

Triton adds that API's classes only after it has imported a model, so annotations that name them
must not be evaluated.
"""

import sys

if "triton_python_backend_utils" in sys.modules:
    # Only `add` needs these. Where they are installed, MONAI would spend seconds importing them.
    sys.modules.update(dict.fromkeys({"ignite", "itk"} - sys.modules.keys()))  # type: ignore[arg-type]
