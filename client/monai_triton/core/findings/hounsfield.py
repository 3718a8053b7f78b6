"""Whether a scan's values are in Hounsfield units."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLES = 64  # along each side of a scan
_ABSURD_HU = 70_000
NARROWEST_HU = 30  # values that span less were normalised; a window of the brain spans 80
_NO_AIR_HU = -300
_LUNG_HU = -750  # a floor below this cuts off only air and lung
_BYTE = 255
_PILE = 0.01  # the share of a scan's voxels at one end of its range that shows it to be clipped
# Soft tissue is a peak in any CT's histogram: its band holds far more than the band below it.
_BANDS_HU = {
    "below_air": (-math.inf, -1200),
    "air": (-1200, -900),
    "lung": (-900, -400),
    "air_or_fat": (-math.inf, -20),
    "below_tissue": (-450, -150),
    "tissue": (-150, 150),
    "below_raised": (574, 874),
    "raised": (874, 1174),  # where soft tissue lies in a CT that lost its intercept
}


class ClipRange(NamedTuple):
    """The range to which a model clips a scan, so that all values beyond an end look alike."""

    low: float
    high: float


class ValueSummary(NamedTuple):
    """The range of a scan's first channel, and the share of its voxels in each band."""

    low: float
    high: float
    at_low: float
    at_high: float
    near_high: float  # just below the highest value
    below_air: float
    air: float
    lung: float
    air_or_fat: float
    below_tissue: float
    tissue: float
    below_raised: float
    raised: float

    @staticmethod
    def counted(sample: Any, low: Any, high: Any) -> list[Any]:
        """Return the voxels that each share counts, for a sample in NumPy or in torch."""
        parts = [sample == low, sample == high, (sample > high - 10) & (sample < high)]
        return parts + [(sample >= a) & (sample < b) for a, b in _BANDS_HU.values()]


def fault(values: ValueSummary, window: ClipRange | None) -> str | None:
    """Return why a model that clips to this window would misread the values, if it would."""
    return wrong_scale(values, window) or _clipped(values, window)


def wrong_scale(values: ValueSummary, window: ClipRange | None = None) -> str | None:
    """Return why the values are on another scale than Hounsfield units, if they are."""
    if max(-values.low, values.high) > _ABSURD_HU:
        return "they are far too large"
    if values.raised > max(4 * values.below_raised, 0.1 * values.tissue, 0.02):
        return "the body is near 1000, as when the intercept is lost"
    # Where the lowered air was then clipped, only the bones' tail shows. Lungs that were cut out
    # of a scan look the same, so that counts only for a model that is blind to lungs.
    only_bones = values.below_tissue > max(1.3 * values.tissue, 0.001) and values.tissue < 0.02
    no_tissue = values.tissue <= 2 * values.below_tissue
    if no_tissue and (values.below_air > 0.01 or (only_bones and window and window.low > _LUNG_HU)):
        return "no soft tissue is near 0, as when the intercept is applied twice"
    if values.air < 0.001 and values.lung - values.at_low > 0.15:  # a clipped floor is no air
        return "the air is not near -1000"
    if values.low > _NO_AIR_HU and values.high - values.low < NARROWEST_HU:
        return "they were normalised, or the scan is blank"
    # Without negative values, only a clipped or skull-stripped brain can be told from an MR.
    soft = values.high < _BYTE or (values.high > _BYTE and values.tissue > 0.95)
    brain = window and values.low <= window.low and soft
    if values.air_or_fat < 0.02 and not brain:
        return "there is neither air nor fat, as in an MR or after a conversion to unsigned values"
    return None


def wrong_scale_of(voxels: NDArray[Any]) -> str | None:
    """Return `wrong_scale` of one channel's voxels, with their range."""
    sample = voxels[tuple(slice(None, None, max(side // _SAMPLES, 1)) for side in voxels.shape)]
    if not len(sample := sample[np.isfinite(sample)].astype(np.float64)):
        return "its values are not numbers"
    low, high = sample.min(), sample.max()
    shares = (part.mean() for part in ValueSummary.counted(sample, low, high))
    cause = wrong_scale(ValueSummary(low, high, *shares))
    return cause and f"its values run from {low:.6g} to {high:.6g}, and {cause}"


def _clipped(values: ValueSummary, window: ClipRange | None) -> str | None:
    """Return how the scan was clipped, unless the model would clip there itself."""
    floor = values.low if values.at_low > _PILE else -math.inf
    if window is None:
        return "the air was clipped, and the model would see that" if floor > _NO_AIR_HU else None
    ceiling = values.high if values.at_high > _PILE and values.near_high else math.inf
    if floor > max(window.low, _LUNG_HU) or ceiling < window.high:
        return f"they were clipped inside the model's window of {window.low:g} to {window.high:g}"
    return None
