"""A folder with a binary NIfTI file for each label, as TotalSegmentator writes it.

Most of each file is zeros. So it is packed block by block, a block of zeros is packed only once,
and no file is ever held unpacked.
"""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from monai_triton.core.report import CardLabel, SegmentationReport, origin_of
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.drawn.matching import place_of
from monai_triton.formats.files import folded, plain_name
from monai_triton.formats.labels import values_in
from monai_triton.formats.outputs import ours

_BLOCK_VOXELS = 2**18
_NAME_BYTES = 150
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # with no name and no time
_LAST_BLOCK = b"\x03\0"  # an empty one, which ends a deflate stream
_RAW = -zlib.MAX_WBITS


def file_names(report: SegmentationReport, suffix: str = ours.LABEL_SUFFIX) -> list[str]:
    """Return a file name for each of the report's labels, in order. `--labels` changes none.

    If labels would share a name, the one that is spelt just so keeps it, and the rest get ~2, ~3.
    """
    left_out = report["subset"]["left_out"] if "subset" in report else []
    return names_of_files([*left_out, *report["labels"]], suffix)[len(left_out) :]


def names_of_files(labels: Sequence[CardLabel], suffix: str) -> list[str]:
    """Return `file_names` for labels that have no report."""
    given = {place_of(label): label["name"] for label in labels}
    names, uses = {}, Counter[str]()
    for place in sorted(given, key=lambda place: (_plain(given[place]) != given[place], place)):
        plain = _plain(given[place])
        uses[key := folded(plain)] += 1
        names[place] = plain + f"~{uses[key]}" * (uses[key] > 1) + suffix
    return [names[place_of(label)] for label in labels]


def _plain(name: str) -> str:
    """Return a name that a visible file can have on every system, and that is never a path."""
    plain = plain_name(name)
    plain = plain.encode()[:_NAME_BYTES].decode(errors="ignore") or "label"
    return f"_{plain}" if _WINDOWS_DEVICE.match(plain) else plain


def encode_labels(
    mask: NDArray[Any], scan: Scan, report: SegmentationReport, skip: Container[str] = ()
) -> Iterator[tuple[str, bytes]]:
    """Yield each label's file name and content, empty labels too, but for the names in `skip`."""
    channels = mask if mask.ndim == 4 else mask[None]
    blank = np.broadcast_to(np.uint8(0), channels.shape[1:])
    origin, signature = origin_of(report), ours.unsigned("mask")
    header = nifti.encode_header(blank, scan, comment=origin, description=signature)
    named = zip(file_names(report), map(place_of, report["labels"]), strict=True)
    wanted = [(name, place) for name, place in named if name not in skip]
    for channel in sorted({place[0] for _, place in wanted}):
        voxels = channels[channel].ravel(order="F")
        blocks = np.split(voxels, range(_BLOCK_VOXELS, voxels.size, _BLOCK_VOXELS))
        held = [values_in(block) for block in blocks]
        for name, (own, value) in wanted:
            if own == channel:
                parts = (
                    _packed((block == value).tobytes()) if value in values else _zeros(len(block))
                    for block, values in zip(blocks, held, strict=True)
                )
                yield name, _gzip(header, parts)


class _Part(NamedTuple):
    """Some bytes, packed so that any other part may follow them in one deflate stream."""

    packed: bytes
    size: int
    crc: int


def _packed(content: bytes) -> _Part:
    packer = isal_zlib.compressobj(1, wbits=_RAW)
    packed = packer.compress(content) + packer.flush(isal_zlib.Z_FULL_FLUSH)
    return _Part(packed, len(content), isal_zlib.crc32(content))


@lru_cache(maxsize=8)
def _zeros(size: int) -> _Part:
    packer, content = zlib.compressobj(9, wbits=_RAW), bytes(size)  # slower, and much smaller
    packed = packer.compress(content) + packer.flush(zlib.Z_FULL_FLUSH)
    return _Part(packed, size, zlib.crc32(content))


def _gzip(header: bytes, parts: Iterator[_Part]) -> bytes:
    """Return a signed file as one gzip member, since some viewers read only the first."""
    pieces, size, crc = [], 0, 0
    for part in parts:
        pieces.append(part.packed)
        size, crc = size + part.size, isal_zlib.crc32_combine(crc, part.crc, part.size)
    first = _packed(ours.signed(header, crc, size))
    crc = isal_zlib.crc32_combine(first.crc, crc, size)
    trailer = struct.pack("<II", crc, (first.size + size) % 2**32)
    return b"".join([_GZIP_HEADER, first.packed, *pieces, _LAST_BLOCK, trailer])
