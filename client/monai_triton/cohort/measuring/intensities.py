"""Statistics of the values under a label. Values that are NaN or infinite count in none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.measuring.options import HuRange
from monai_triton.cohort.measuring.runs import Indices
from monai_triton.core.findings.hounsfield import wrong_scale_of
from monai_triton.core.scan import Scan

_Floats = NDArray[np.float64]
_MOST_BINS, _BLOCK_VOXELS = 2**16, 2**18


class Histogram:
    """The distinct values in rising order, and how often each occurs. Nothing is rounded."""

    def __init__(self, values: NDArray[Any]) -> None:
        if floats := values.dtype.kind == "f":
            values = values[np.isfinite(values)]
        self.count = len(values)
        low, high = (float(values.min()), float(values.max())) if self.count else (0.0, 0.0)
        few = high - low < min(self.count, _MOST_BINS) and abs(low) < 2**31
        # Counting is much quicker than sorting, and a CT has whole numbers even as floats.
        if few and not (floats and (values != np.rint(values)).any()):
            counts = np.zeros(int(high - low) + 1, np.intp)
            for first in range(0, self.count, _BLOCK_VOXELS):
                block = values[first : first + _BLOCK_VOXELS].astype(np.intp)
                block -= int(low)
                counts += np.bincount(block, minlength=len(counts))
            self._values, self._counts = low + np.flatnonzero(counts), counts[counts > 0]
        else:
            distinct, self._counts = np.unique(values, return_counts=True)
            self._values = distinct.astype(np.float64)

    def statistics(self, percentiles: Sequence[float]) -> list[float]:
        """Return the mean, median, SD, minimum, maximum and percentiles of at least one value."""
        mean = (self._values * self._counts).sum() / self.count
        sd = np.sqrt(((self._values - mean) ** 2 * self._counts).sum() / self.count)
        ranks = np.array([50, 0, 100, *percentiles]) * (self.count - 1) / 100
        around = np.searchsorted(self._counts.cumsum(), [np.floor(ranks), np.ceil(ranks)], "right")
        below, above = self._values[around]
        median, *others = (below + (above - below) * (ranks % 1)).tolist()
        return [float(mean), median, float(sd), *others]

    def within(self, ends: HuRange) -> tuple[int, float | None]:
        """Return the number of values in the range, and their mean."""
        inside = (self._values >= ends.low) & (self._values <= ends.high)
        count = int((counts := self._counts[inside]).sum())
        return count, float((self._values[inside] * counts).sum()) / count if count else None


def counts_and_sums(
    values: NDArray[Any], starts: Indices, ends: HuRange | None = None
) -> tuple[Indices, _Floats]:
    """Count and add up the values, or those in a range, in each stretch that one of `starts` begins."""
    inside = np.isfinite(values)
    if ends:  # in double precision, as `Histogram` compares
        inside &= np.greater_equal(values, ends.low, signature="dd->?")
        inside &= np.less_equal(values, ends.high, signature="dd->?")
    kept = np.where(inside, values, values.dtype.type(0))
    return np.add.reduceat(inside, starts, dtype=np.intp), np.add.reduceat(
        kept, starts, dtype=float
    )


def why_not_hounsfield(scan: Scan) -> str | None:
    """Return why the scan's first channel is not in Hounsfield units, as `segment` judges that."""
    if scan.modality not in (None, "CT"):
        return f"its modality is {scan.modality}"
    return wrong_scale_of(scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels)
