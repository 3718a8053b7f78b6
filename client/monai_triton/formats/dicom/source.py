"""The patient and study of a series, with only such values as are valid in a new object."""

import contextlib
import datetime
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pydicom.charset import python_encoding
from pydicom.uid import generate_uid
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from monai_triton.formats.dicom.parsing import Dataset, iso_date, text

_CONTROL = r"[\\\x00-\x1f\x7f-\x9f\ud800-\udfff]"


def long_string(value: str) -> str:
    """Return the text as a valid value of DICOM's type LO: 64 bytes, with no control characters."""
    return re.sub(_CONTROL, " ", value).encode()[:64].decode(errors="ignore").strip()


def _name(value: str) -> str:
    """Cut a name only to the standard's 64 characters a group, since it must match its study's."""
    groups = re.sub(_CONTROL, " ", value).split("=")[:3]
    return "=".join("^".join(group.split("^")[:5])[:64].strip() for group in groups)


def _identifier(most_bytes: int) -> Callable[[str], str]:
    """Return a filter that drops an invalid identifier, since a part would name something else."""
    return lambda v: "" if re.search(_CONTROL, v) or len(v.encode()) > most_bytes else v


def _date(value: str) -> str:
    try:
        datetime.datetime.strptime(value, "%Y%m%d")
    except ValueError:
        return ""
    return _matching(r"[12]\d{7}")(value)


def _matching(pattern: str) -> Callable[[str], str]:
    return lambda value: value if re.fullmatch(pattern, value, re.ASCII) else ""


# Required of a derived object, though they may be empty. Anonymisers remove or spoil them.
_REQUIRED = {
    "PatientName": _name,
    "PatientID": _identifier(64),
    "PatientBirthDate": _date,
    "PatientSex": _matching("[MFO]"),
    "StudyDate": _date,
    "StudyTime": _matching(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?"),
    "StudyID": _identifier(16),
    "AccessionNumber": _identifier(16),
    "ReferringPhysicianName": _name,
    "PositionReferenceIndicator": long_string,
}
_OPTIONAL = {
    "IssuerOfPatientID": long_string,
    "StudyDescription": long_string,
    "PatientAge": _matching(r"\d{3}[DWMY]"),
    "PatientSize": _matching(r"(?=.*[1-9])\d{1,3}(\.\d{1,12})?"),
    "PatientWeight": _matching(r"(?=.*[1-9])\d{1,3}(\.\d{1,12})?"),
    "PatientIdentityRemoved": _matching("YES|NO"),
    "DeidentificationMethod": long_string,
}


def usable_uid(stated: str, *stand_in_from: object) -> str:
    """Return the UID as stated, by which an archive finds it, or a stand-in if it is invalid."""
    if len(stated) <= 64 and re.fullmatch(r"\d+(\.\d+)+", stated, re.ASCII):
        return stated
    return generate_uid(entropy_srcs=[ascii(stated or stand_in_from)])


@dataclass(frozen=True)
class SourceSeries:
    """What a SEG or an RTSTRUCT takes over from its series."""

    attributes: Mapping[str, str]  # by keyword; with the UIDs of the study and its coordinates
    series_uid: str
    modality: str
    lossy: bool
    patient: Mapping[str, str]  # what results hold only with --identify
    character_set: str

    @classmethod
    def of(cls, header: Dataset) -> "SourceSeries":
        """Take the values from the header of any of the series' slices."""
        attributes = {key: clean(text(header, key)) for key, clean in _REQUIRED.items()}
        attributes |= {k: v for k, clean in _OPTIONAL.items() if (v := clean(text(header, k)))}
        if attributes.get("PatientIdentityRemoved") == "YES":
            attributes.setdefault("DeidentificationMethod", "Not stated in the source images")
        seed = [text(header, k) for k in ("SOPInstanceUID", "PatientID", "ImagePositionPatient")]
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", "SeriesInstanceUID"):
            attributes[keyword] = usable_uid(text(header, keyword), keyword, *seed)
        series_uid = attributes.pop("SeriesInstanceUID")
        if attributes["FrameOfReferenceUID"] == attributes["StudyInstanceUID"]:  # as anonymisers do
            attributes["FrameOfReferenceUID"] = usable_uid("", series_uid, *seed)
        return cls(
            attributes,
            series_uid,
            text(header, "Modality"),
            lossy=text(header, "LossyImageCompression") == "01",
            patient={
                "id": text(header, "PatientID"),
                "name": text(header, "PatientName"),
                "study_date": iso_date(header, "StudyDate"),
                "accession_number": text(header, "AccessionNumber"),
            },
            character_set=text(header, "SpecificCharacterSet"),
        )

    def shorten_names(self, dataset: Dataset) -> None:
        """Use the source's character set if a name is too long in UTF-8 for a validator."""
        too_long = any(len(value.encode()) > 64 for value in self.attributes.values())
        if too_long and self.character_set.startswith("ISO_IR 1"):
            texts = (str(e.value) for e in dataset.iterall() if e.VR in CUSTOMIZABLE_CHARSET_VR)
            with contextlib.suppress(UnicodeError, LookupError):
                "".join(texts).encode(python_encoding[self.character_set])
                dataset.SpecificCharacterSet = self.character_set
