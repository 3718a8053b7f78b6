"""How well two masks agree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def dice(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The overlap of two binary masks; NaN for two empty ones, which show nothing."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(np.logical_and(first, second)) / total if total else float("nan")
