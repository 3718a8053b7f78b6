"""How well two masks agree."""

import numpy as np
from numpy.typing import NDArray


def dice(first: NDArray[np.generic], second: NDArray[np.generic]) -> float:
    """The overlap of two binary masks; NaN for two empty ones, which show nothing."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(np.logical_and(first, second)) / total if total else float("nan")
