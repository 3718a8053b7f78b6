"""Names a segment of a SEG or an RTSTRUCT by its label, or else by its anatomical code."""

import re
from dataclasses import replace

from pydicom.sr.coding import Code

from monai_triton.formats.dicom.parsing import Dataset, sequence, text
from monai_triton.formats.drawn.segments import DrawnSegment

_NO_NAME = re.compile(r"(segment|label|roi)?[\W_]*\d*", re.I)


def named(segment: DrawnSegment, label: str, number: int, coded: list[Dataset]) -> DrawnSegment:
    """Return the segment with a name. Its type code, in `coded`, beats a label like `Segment 1`."""
    if not _NO_NAME.fullmatch(label):
        return replace(segment, name=label)
    from monai_triton.formats.dicom.writing.anatomy import UNKNOWN, anatomy_of  # it is slow

    if not coded or (kind := _code(coded[0])) == UNKNOWN.type:
        return replace(segment, name=label or None, number=number)
    modifiers = sequence(coded[0], "SegmentedPropertyTypeModifierCodeSequence")
    codes = [kind, *map(_code, modifiers)]

    def is_coded_as(name: str) -> bool:
        organ = anatomy_of(name)
        if organ and not organ.region and codes == [organ.type, *filter(None, [organ.side])]:
            return True
        return bool(label) and name.casefold() == label.casefold()

    meaning = " ".join(code.meaning for code in codes).strip()
    return replace(segment, name=meaning or label or None, number=number, is_coded_as=is_coded_as)


def _code(item: Dataset) -> Code:
    return Code(*(text(item, k) for k in ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")))
