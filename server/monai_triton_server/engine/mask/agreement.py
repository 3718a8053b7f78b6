"""How well two masks agree."""

import numpy as np
from numpy.typing import NDArray


def dice(first: NDArray[np.generic], second: NDArray[np.generic]) -> float:
    """Return the Dice of two binary masks, or NaN if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(np.logical_and(first, second)) / total if total else float("nan")
