"""A DICOM file as a dataset, in bounded time, and its attributes as scanners really write them."""

import io
import logging
import math
import re
import warnings
import zlib
from typing import IO, Any

from monai_triton._extras import needs_extra
from monai_triton.errors import ScanError
from monai_triton.formats.files import File

with needs_extra("dicom", "Reading DICOM"):
    import pydicom
    from pydicom.filereader import read_partial
    from pydicom.multival import MultiValue

# Its remarks on sloppy headers quote their values, which may name a patient.
warnings.filterwarnings("ignore", module=r"pydicom|highdicom")
logging.getLogger("pydicom").propagate = False

MAX_HEADER_BYTES = 2**26
MAX_ATTRIBUTES = 20_000  # outside sequences; real files have a few hundred
_MAX_READS = 4_000_000  # about three for each attribute, in sequences too
_MAX_INFLATED_BYTES = 2**30
_MAX_EMPTY_READS = 1000
_ZERO_FILL = bytes(2**18)
_PIXEL_GROUP = 0x7FE0


def _too_large(what: str, limit: int) -> ScanError:
    return ScanError(f"its {what} are over the limit of {limit:,}", "too_large")


def _zero_filled() -> ScanError:
    return ScanError("the file is truncated: its header runs into zeros", "unreadable")


class _Bounded:
    """pydicom takes every 8 zero bytes for an attribute, and would parse gigabytes of them."""

    def __init__(self, stream: IO[bytes], *, pixels: bool) -> None:
        self._stream, self._pixels = stream, pixels
        self._reads = self._empty = self._bytes = self._attributes = 0
        self._at_pixels = False
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self._deflated_rest()
        if self._at_pixels:
            return self._stream.read(size)
        data = self._stream.read(min(size, MAX_HEADER_BYTES + 1))
        self._reads += 1
        self._bytes += len(data)
        self._empty = 0 if data.strip(b"\0") else self._empty + 1
        if self._empty > _MAX_EMPTY_READS:
            raise _zero_filled()
        if self._bytes > MAX_HEADER_BYTES:
            raise _too_large("header's bytes", MAX_HEADER_BYTES)
        if self._reads > _MAX_READS:
            raise _too_large("header's parts", _MAX_READS)
        return data

    def _deflated_rest(self) -> bytes:
        """pydicom asks for all the rest only to inflate it in one piece."""
        data = rest = self._stream.read(_MAX_INFLATED_BYTES)
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while rest and not inflater.eof:
            size += len(inflater.decompress(rest, 2**24))
            rest = inflater.unconsumed_tail
            if size > _MAX_INFLATED_BYTES:
                raise _too_large("inflated bytes", _MAX_INFLATED_BYTES)
        return data

    def ends_at(self, tag: Any, *_: object) -> bool:
        self._attributes += 1
        if self._attributes > MAX_ATTRIBUTES:
            raise _too_large("attributes", MAX_ATTRIBUTES)
        if tag.group == _PIXEL_GROUP:
            self._at_pixels = True
            return not self._pixels
        return self._at_pixels or tag == 0


def read_dataset(file: File, *, pixels: bool = False) -> Any:
    with file.unpacked() as stream:
        # Unbuffered, each step back in a zip's member would start it again from the top.
        bounded = _Bounded(io.BufferedReader(stream), pixels=pixels)  # type: ignore[type-var]
        dataset = read_partial(bounded, bounded.ends_at, force=True)  # type: ignore[arg-type]
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        unparsed = getattr(dataset.get_item(keyword), "value", None)
        if isinstance(unparsed, bytes) and _ZERO_FILL in unparsed:
            raise _zero_filled()
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        uid = pydicom.uid
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    return dataset


def text(dataset: Any, keyword: str) -> str:
    """An attribute's values, parted by backslashes. Empty if it is absent or cannot be decoded."""
    element = dataset.get_item(pydicom.datadict.tag_for_keyword(keyword))
    if element is None:
        return ""
    value = element.value
    if isinstance(value, bytes) and pydicom.datadict.dictionary_VR(element.tag) in ("DS", "IS"):
        return value.decode("latin-1").strip(" \0")  # pydicom would raise at a decimal comma
    try:
        value = dataset[element.tag].value
    except Exception:  # pydicom raises every type there is on a malformed value
        return ""
    values = value if isinstance(value, MultiValue | list) else [value]
    return "\\".join("" if item is None else str(item) for item in values).strip(" \0")


def numbers(dataset: Any, keyword: str, count: int) -> tuple[float, ...] | None:
    """None if the attribute is absent or empty. A decimal comma counts as a point."""
    if not (stated := text(dataset, keyword)):
        return None
    try:
        values = tuple(float(part.replace(",", ".")) for part in stated.rstrip("\\").split("\\"))
    except ValueError:
        values = ()
    thousands = keyword == "RescaleIntercept" and re.fullmatch(r"-?[1-9]\d?,\d{3}", stated)
    if thousands or len(values) != count or not all(map(math.isfinite, values)):
        raise ScanError(f"its {keyword} is malformed: {stated[:80]!r}")
    return values


def hint(dataset: Any, keyword: str) -> float | None:
    """A number that the voxels do not depend on, so that a malformed one counts as absent."""
    try:
        values = numbers(dataset, keyword, 1)
    except ScanError:
        return None
    return values[0] if values else None
