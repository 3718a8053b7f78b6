"""The names that a label map's header gives to its values."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from nibabel.spatialimages import HeaderDataError

from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File

Place = tuple[int, int]  # a channel, and a value in it
_Entries = Iterator[tuple[Any, Any, Any]]  # channel, value and name, as they are stated
_MITK = "org.mitk.multilabel.segmentation.labelgroups"


def slicer_names(fields: Mapping[str, str], present: Sequence[set[int]]) -> dict[Place, str]:
    """Return the names in a .seg.nrrd's header. `present` has the values found in each layer."""
    names: dict[Place, str] = {}
    numbers = (re.fullmatch(r"Segment(\d+)_Name", key) for key in fields)
    for number in sorted(int(found[1]) for found in numbers if found):
        try:  # up to Slicer 4.10 no layer is stated, and segment N is layer N
            layer = int(fields.get(f"Segment{number}_Layer", number if len(present) > 1 else 0))
            values = present[layer] if layer in range(len(present)) else set()
            only = min(values) if len(values) == 1 else 1
            place = layer, int(fields.get(f"Segment{number}_LabelValue", only))
        except ValueError:
            raise _malformed() from None
        name = fields[f"Segment{number}_Name"]
        if place in names and place[1] in values:
            raise ScanError(
                f"its header gives {names[place]!r} and {name!r} the same layer and value",
                "not_a_mask",
            )
        names[place] = name
    return {place: name for place, name in names.items() if name and place[1]}


def other_names(file: File, stored: Scan) -> dict[Place, str]:
    """Return the names in MITK's NRRD header, or in the last NIfTI extension that has names."""
    try:
        tables = [_mitk(stored.fields), *map(_extension, _extensions(file, stored))]
        for entries in reversed(tables):  # a program that adds its own keeps the earlier ones
            names = {(int(c), int(value)): (name or "").strip() for c, value, name in entries}
            if named := {place: name for place, name in names.items() if name and place[1] > 0}:
                return named
    except (ElementTree.ParseError, AttributeError, LookupError, TypeError, ValueError):
        raise _malformed() from None
    return {}


def _malformed() -> ScanError:
    return ScanError("the table of labels in its header is malformed", "not_a_mask")


def _mitk(fields: Mapping[str, str]) -> _Entries:
    for layer, group in enumerate(json.loads(fields.get(_MITK, "[]"))):
        yield from ((layer, label["value"], label["name"]) for label in group["labels"] or ())


def _extensions(file: File, stored: Scan) -> list[bytes]:
    if stored.header is not None:
        with contextlib.suppress(HeaderDataError, ValueError), file.unpacked() as stream:
            header = stored.header.from_fileobj(stream, check=False)
            return [extension.content for extension in header.extensions]
    return []


def _extension(content: bytes) -> _Entries:
    if table := re.search(rb"(?s)<CaretExtension\b.*", content):  # so no entity can be declared
        for volume in ElementTree.fromstring(table[0]).iter("VolumeInformation"):
            for label in volume.iter("Label"):
                yield volume.get("Index", 0), label.get("Key", label.get("Index")), label.text
    else:
        yield from _json(content)


def _json(content: bytes) -> _Entries:
    """Read `labels` as a report lists them, or as an object from values to names or back."""
    try:
        stated = json.loads(content)
        labels = stated.get("labels", stated)
    except (ValueError, AttributeError, RecursionError):
        return
    if isinstance(labels, list):
        entries = (e for e in labels if isinstance(e, dict) and {"value", "name"} <= e.keys())
        yield from ((e.get("channel", 0), e["value"], e["name"]) for e in entries)
    elif isinstance(labels, dict):
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
            yield from ((0, value, name) for value, name in labels.items())
        elif labels is not stated and all(isinstance(value, int) for value in labels.values()):
            yield from ((0, value, name) for name, value in labels.items())
