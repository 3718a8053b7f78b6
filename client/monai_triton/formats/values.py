"""Which labels a part of a mask holds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def values_in(voxels: NDArray[Any]) -> set[int]:
    """Its values other than 0, in a fraction of the time that sorting them all would take."""
    flat = voxels.ravel(order="K")
    return set(np.flatnonzero(np.bincount(flat[flat != 0])).tolist())
