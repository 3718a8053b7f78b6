"""The frames of a SEG's further segments. highdicom would hold a whole volume for each."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from monai_triton.formats.dicom.writing.derivation import Derivation, item

# With more segments, only the first keeps its empty frames: 117 full ones take 4 MB a slice.
_MOST_FULL_SEGMENTS = 16


def add_further_segments(seg: Dataset, derivation: Derivation, slices: Sequence[int]) -> None:
    """Add the other segments to a SEG that has the first one's frames, which lie on `slices`."""
    segments, first_frames = derivation.segments, list(seg.PerFrameFunctionalGroupsSequence)
    full = len(segments) <= _MOST_FULL_SEGMENTS
    frames, planes = [], []
    for number, segment in enumerate(segments, 1):
        identification = [item(ReferencedSegmentNumber=number)]
        kept = slices if full or number == 1 else derivation.slices_of(segment)
        for first, index in zip(first_frames, slices, strict=True):
            if index in kept:
                _, *place = first.FrameContentSequence[0].DimensionIndexValues
                frame = item(
                    DerivationImageSequence=first.DerivationImageSequence,
                    FrameContentSequence=[item(DimensionIndexValues=[number, *place])],
                    PlanePositionSequence=first.PlanePositionSequence,
                    SegmentIdentificationSequence=identification,
                )
                frames.append(frame)
                planes.append((segment, index))
    seg.SharedFunctionalGroupsSequence[0].pop("SegmentIdentificationSequence", None)
    seg.pop("DimensionOrganizationType", None)  # "3D" is for one frame at each position
    seg.PerFrameFunctionalGroupsSequence, seg.NumberOfFrames = frames, len(frames)
    seg.SegmentsOverlap = "YES" if derivation.overlaps else "NO"
    seg.PixelData = b"".join(_packed(derivation.pixels(*plane) for plane in planes))


def _packed(planes: Iterable[NDArray[np.bool_]]) -> Iterator[bytes]:
    """Pack the frames' bits with no padding between frames, to an even number of bytes."""
    left = np.zeros(0, bool)
    for plane in planes:
        bits = np.concatenate([left, plane.ravel()])
        whole, left = np.split(bits, [len(bits) - len(bits) % 16])
        yield np.packbits(whole, bitorder="little").tobytes()
    yield np.packbits(np.pad(left, (0, -len(left) % 16)), bitorder="little").tobytes()
