"""The SNOMED CT codes that a label's name stands for. A name in any doubt gets none."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from monai_triton.formats.dicom.writing.derivation import code_item, item
from monai_triton.formats.dicom.writing.vocabulary import (
    ANATOMICAL,
    IN_ANY_ORGAN,
    STRUCTURES,
    SYNONYMS,
    WHOLE_NAMES,
)

_Words = tuple[str, ...]

_SIDES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
_SPELLINGS = {
    "cartilages": "cartilage",
    "clavicula": "clavicle",
    "cysts": "cyst",
    "discs": "disc",
    "lesions": "lesion",
    "nodules": "nodule",
    "tumour": "tumor",
    "vertebrae": "vertebra",
}


@dataclass(frozen=True)
class Anatomy:
    """The codes of a segment. A lesion's `region` is its organ, and `side` is then the organ's."""

    category: Code
    type: Code
    side: Code | None = None
    region: Code | None = None

    def as_attributes(self, type_keyword: str) -> Dataset:
        """Return the code sequences. A SEG and an RTSTRUCT differ in the keyword of the type's."""
        attributes = item(SegmentedPropertyCategoryCodeSequence=[code_item(self.category)])
        side = None if self.region else self.side
        kind = code_item(self.type, SegmentedPropertyTypeModifierCodeSequence=side)
        setattr(attributes, type_keyword, [kind])
        if self.region:
            organ = code_item(self.region, AnatomicRegionModifierSequence=self.side)
            attributes.AnatomicRegionSequence = [organ]
        return attributes


UNKNOWN = Anatomy(codes.SCT.Tissue, codes.SCT.Tissue)  # for a name with no code, if one is needed


def anatomy_of(name: str) -> Anatomy | None:
    """Return a name's codes, if they explain every word: `liver tumour` is not the liver."""
    words = _words(name)
    if set(words) - _SIDES.keys() == {"ventricle"}:  # of the heart, or of the brain
        return None
    if listed := WHOLE_NAMES.get(" ".join(words)):
        category, type, region = listed
        return Anatomy(category, type, region=region)
    if whole := _structure(words):  # its side may be part of the code, as in `left atrium`
        return Anatomy(ANATOMICAL, whole)
    sides = {_SIDES[word] for word in words if word in _SIDES}
    side = sides.pop() if len(sides) == 1 else None
    words = tuple(word for word in words if word not in _SIDES)
    if structure := _structure(words):
        return Anatomy(ANATOMICAL, structure, side)
    kinds = [word for word in words if word in IN_ANY_ORGAN]
    organ = _structure(tuple(word for word in words if word not in kinds))
    if organ and len(kinds) == 1 and not re.search("[+&/,]", name):  # `kidney + tumor` is both
        return Anatomy(*IN_ANY_ORGAN[kinds[0]], side, organ)
    return None


def _words(name: str) -> _Words:
    return tuple(_SPELLINGS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower()))


def _in_any_order(words: _Words) -> str:
    """Return a key that is the same for `lung upper lobe` and `Upper lobe of lung`."""
    return " ".join(sorted(word for word in words if word != "of"))


def _structure(words: _Words) -> Code | None:
    known = _known()
    return known.get("".join(words)) or known.get(_in_any_order(words))


@cache
def _known() -> dict[str, Code]:
    """Return the codes by pydicom's keywords, by their meanings' words, and by our own names."""
    concepts = codes.cid7192.concepts
    meant = defaultdict(set)
    for code in concepts.values():
        meant[_in_any_order(_words(code.meaning))].add(code)
    extra = {name: concepts[keyword] for name, keyword in SYNONYMS.items()}
    extra |= STRUCTURES
    return (
        {words: found.pop() for words, found in meant.items() if len(found) == 1}
        | {keyword.lower(): code for keyword, code in concepts.items()}
        | {_in_any_order(_words(name)): code for name, code in extra.items()}
    )
