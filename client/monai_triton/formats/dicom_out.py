"""What DICOM-SEG and RTSTRUCT share: their sources, segments, identifiers and equipment."""

import copy
import hashlib
import importlib.metadata
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.uid import UID, generate_uid

from monai_triton.colours import label_colour
from monai_triton.contract import Report
from monai_triton.formats.dicom_stack import Stack

PRODUCT = "monai-triton"
VERSION = importlib.metadata.version(PRODUCT)

# Required of a derived object, though they may be empty. Anonymisers often remove them.
PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


@dataclass(frozen=True)
class Segment:
    name: str
    colour: tuple[int, int, int]
    channel: int
    value: int


class Derivation:
    """A mask on a series' original slices, ready to be written as a new series."""

    def __init__(self, mask: NDArray[Any], stack: Stack, report: Report) -> None:
        self.stack, self.report = stack, report
        self._labels = [
            stack.to_slices(channel) for channel in (mask if mask.ndim == 4 else mask[None])
        ]
        self._digest = hashlib.sha256(b"".join(m.tobytes() for m in self._labels)).hexdigest()
        entries = list(enumerate(report["labels"]))
        # An empty mask still describes a segment; an absent label among others is left out.
        self.segments = [
            Segment(
                _long_string(entry["name"]), label_colour(number), entry["channel"], entry["value"]
            )
            for number, entry in [e for e in entries if e[1]["voxels"]] or entries[:1]
        ]
        self.sources = self._completed_sources()

    def pixels(self, segment: Segment) -> NDArray[np.bool_]:
        """Slice, row, column."""
        return np.asarray(self._labels[segment.channel] == segment.value)

    @property
    def description(self) -> str:
        demo = any(warning["code"] == "demo_weights" for warning in self.report["warnings"])
        return _long_string(
            f"{'DEMO, not for real scans' if demo else 'Research only'}: {self.report['model']}"
        )

    def uid(self, purpose: str) -> UID:
        """The same result gets the same UIDs, so storing it twice makes no second series."""
        first = self.stack.slices[0]
        entropy = [
            purpose,
            self._digest,
            self.report["model"],
            str(self.report["weights"]),
            str(first.position),
        ]
        return generate_uid(entropy_srcs=[*entropy, str(first.header.get("SOPInstanceUID"))])

    def _completed_sources(self) -> list[Any]:
        """Each slice's header, with what an anonymiser removed filled in. Frames share theirs."""
        completed: dict[int, Any] = {}
        for found in self.stack.slices:
            if id(found.header) in completed:
                continue
            header = completed[id(found.header)] = copy.deepcopy(found.header)
            for keyword in PATIENT_AND_STUDY:
                if keyword not in header:
                    setattr(header, keyword, None)
            stated = header.get("DeidentificationMethod") or header.get(
                "DeidentificationMethodCodeSequence"
            )
            if header.get("PatientIdentityRemoved") == "YES" and not stated:
                header.DeidentificationMethod = "Not stated in the source images"
            if header.PatientSex not in ("M", "F", "O"):
                header.PatientSex = None
            for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
                setattr(header, keyword, header.get(keyword) or self.uid(keyword))
            stored = header.file_meta
            header.SOPClassUID = header.get("SOPClassUID") or stored.MediaStorageSOPClassUID
            if not header.get("SOPInstanceUID"):
                header.SOPInstanceUID = stored.get("MediaStorageSOPInstanceUID") or self.uid(
                    f"{len(completed)}"
                )
            if found.frame is None and not header.get("SliceThickness"):
                header.SliceThickness = round(self.stack.step_mm, 4)
        return [completed[id(found.header)] for found in self.stack.slices]


def _long_string(text: str) -> str:
    return re.sub(r"[\\\x00-\x1f]", " ", text).encode()[:64].decode(errors="ignore")
