"""A DICOM file as a dataset, in bounded time, and its attributes as scanners really write them."""

import datetime
import io
import logging
import math
import re
import warnings
import zlib
from collections.abc import Callable
from typing import IO, Any

from monai_triton.core.errors import ScanError
from monai_triton.extras import needs_extra
from monai_triton.formats.files import File

with needs_extra("dicom", "Reading DICOM"):
    import pydicom
    from pydicom import Dataset, filereader
    from pydicom.dataelem import RawDataElement
    from pydicom.multival import MultiValue
    from pydicom.tag import BaseTag
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

# pydicom's remarks on sloppy headers quote their values, which may name a patient.
warnings.filterwarnings("ignore", module=r"pydicom|highdicom")
logging.getLogger("pydicom").propagate = False

_MAX_HEADER_BYTES = 2**26
_MAX_ATTRIBUTES = 20_000  # outside sequences; real files have a few hundred
_MAX_READS = 3_000_000  # two or three for each attribute, in sequences too
_MAX_SINGLE_FRAME_READS = 300_000
_ITEM_READS = 10  # a sequence's item counts as this many reads, as it is slow to parse
_MAX_GROUP_READS = 1000  # within one functional group, which has a handful of attributes
_MAX_INFLATED_BYTES = 2**30
_MAX_REPEATS = 1000
_NUMBER_OF_FRAMES, _ROWS = 0x00280008, 0x00280010
_SEGMENTATION_GROUP, _PIXEL_GROUP = 0x0062, 0x7FE0
_ITEM_TAGS = (b"\xfe\xff\x00\xe0", b"\xff\xfe\xe0\x00")
_NOTHING_DEFLATED = b"\x03\x00"


def _too_large(what: str, limit: int) -> ScanError:
    return ScanError(f"its {what} are over the limit of {limit:,}", "too_large")


class _Bounded:
    """A stream with limits. pydicom takes 8 zeros for an attribute, and would parse gigabytes."""

    def __init__(self, stream: IO[bytes], *, pixels: bool = False, reads: int = _MAX_READS) -> None:
        self._stream, self._pixels, self._most_reads = stream, pixels, reads
        self._reads = self._repeats = self._bytes = self._attributes = 0
        self._at_pixels = self._is_image = False
        self._last = b""
        self.seek, self.tell = stream.seek, stream.tell
        self.inflated: bytes | None = None
        self.refusal: ScanError | None = None  # kept, since pydicom may replace it with its own

    def read(self, size: int = -1) -> bytes:
        if size < 0:  # a deflated file: pydicom would inflate and parse all the rest, unbounded
            self._inflate()
            return _NOTHING_DEFLATED
        if self._at_pixels:
            return self._stream.read(size)
        data = self._stream.read(min(size, _MAX_HEADER_BYTES + 1))
        self._reads += _ITEM_READS if data.startswith(_ITEM_TAGS) else 1
        self._bytes += len(data)
        zeros = not data.strip(b"\0")
        repeated = zeros or (data == self._last and not data.startswith(_ITEM_TAGS))
        self._repeats, self._last = self._repeats + 1 if repeated else 0, data or self._last
        if self._repeats > _MAX_REPEATS:
            cause = "truncated: it runs into zeros" if zeros else "damaged: an attribute repeats"
            self.refusal = ScanError(f"the file is {cause}", "unreadable")
        elif self._bytes > _MAX_HEADER_BYTES:
            self.refusal = _too_large("header's bytes", _MAX_HEADER_BYTES)
        elif self._reads > self._most_reads:
            self.refusal = _too_large("header's parts", self._most_reads)
        if self.refusal:
            raise self.refusal
        return data

    def _inflate(self) -> None:
        most = _MAX_INFLATED_BYTES if self._pixels else _MAX_HEADER_BYTES
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        self.inflated = inflater.decompress(self._stream.read(most + 2**20), most + 1)
        if len(self.inflated) > _MAX_INFLATED_BYTES:
            raise _too_large("inflated bytes", _MAX_INFLATED_BYTES)

    def ends_at(self, tag: BaseTag, *_: object) -> bool:
        """Return whether pydicom is to stop before this attribute."""
        self._attributes += 1
        if self._attributes > _MAX_ATTRIBUTES:
            raise _too_large("attributes", _MAX_ATTRIBUTES)
        if tag.group == _PIXEL_GROUP:
            self._at_pixels = True
            return not self._pixels
        if tag == _NUMBER_OF_FRAMES:
            self._most_reads = _MAX_READS
        self._is_image |= tag == _ROWS
        # The contours of an RTSTRUCT and the frames of a SEG are many, and say nothing of a scan.
        no_scan = (tag > _ROWS and not self._is_image) or tag.group == _SEGMENTATION_GROUP
        return self._at_pixels or tag == 0 or (no_scan and not self._pixels)

    def parse(self, reader: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return reader(self, *arguments, **options)
        except Exception as error:
            raise self.refusal or error from None


def read_dataset(file: File, *, pixels: bool = False) -> Dataset:
    """Parse a file. Without `pixels`, stop once it is known what the file is and where it lies."""
    reads = _MAX_READS if pixels else _MAX_SINGLE_FRAME_READS
    with file.unpacked() as stream:
        # Unbuffered, each step back in a zip's member would start it again from the top.
        bounded = _Bounded(io.BufferedReader(stream), pixels=pixels, reads=reads)  # type: ignore[type-var]
        dataset: Dataset = bounded.parse(filereader.read_partial, bounded.ends_at, force=True)
    if bounded.inflated is not None:
        meta = dataset.file_meta
        rest = _Bounded(io.BytesIO(bounded.inflated), pixels=pixels, reads=reads)
        dataset = rest.parse(filereader.read_dataset, False, True, stop_when=rest.ends_at)
        dataset.file_meta = meta
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, _ = dataset.original_encoding
        syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def sequence(dataset: Dataset, keyword: str, *, small: bool = False) -> list[Dataset]:
    """Return a sequence's items. pydicom would parse them on first use, without our limits."""
    element = dataset.get_item(pydicom.datadict.keyword_dict[keyword])
    if element is None or not element.value:
        return []
    if not isinstance(element, RawDataElement):
        return list(dataset[element.tag].value)
    bounded = _Bounded(io.BytesIO(element.value), reads=_MAX_GROUP_READS if small else _MAX_READS)
    implicit = element.is_implicit_VR or element.VR == "UN"
    layout = (implicit, element.is_little_endian, len(element.value))
    items = bounded.parse(filereader.read_sequence, *layout, dataset.original_character_set)
    dataset[element.tag] = pydicom.DataElement(element.tag, "SQ", items)
    return list(items)


def text(dataset: Dataset, keyword: str) -> str:
    """Return an attribute's values, parted by backslashes, or "" if it is absent or malformed."""
    element = dataset.get_item(pydicom.datadict.keyword_dict[keyword])
    if element is None or element.VR == "SQ":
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


def iso_date(dataset: Dataset, keyword: str) -> str:
    """Return a date as YYYY-MM-DD, or "" if there is none. Old files part it with dots."""
    found = re.fullmatch(r"(\d{4})[-.]?(\d\d)[-.]?(\d\d)", text(dataset, keyword))
    try:
        return datetime.date(*map(int, found.groups())).isoformat() if found else ""
    except ValueError:
        return ""


def numbers(dataset: Dataset, keyword: str, count: int) -> tuple[float, ...] | None:
    """Return an attribute's numbers, or None if it is empty. A decimal comma counts as a point."""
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


def hint(dataset: Dataset, keyword: str) -> float | None:
    """Return a number that the voxels do not depend on, or None if it is absent or malformed."""
    try:
        values = numbers(dataset, keyword, 1)
    except ScanError:
        return None
    return values[0] if values else None
