"""Which labels a part of a mask holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def values_in(voxels: NDArray[Any]) -> set[int]:
    """Return the values other than 0, far more quickly than `np.unique` would."""
    flat = voxels.ravel(order="K")
    return set(np.flatnonzero(np.bincount(flat[flat != 0])).tolist())
