"""What a manifest's columns are called: by us, by a draft, and commonly by users."""

import re
from collections.abc import Mapping, Sequence
from itertools import product

from monai_triton.finding.found import ManifestLayout
from monai_triton.finding.manifest.sheet import column_key

CASE, IMAGE, REFERENCE, SERIES = "case", "image", "reference", "series"
USE = "use (monai-triton)"  # so named that no user's column is taken for it
NOTE = "draft_note"
# A draft's columns that only help a person to choose. They are not copied to the results.
DRAFT_IDENTITY = (
    "dicom_patient_id",
    "dicom_patient_name",
    "dicom_study_date",
    "dicom_accession_number",
)
DRAFT_FACTS = (
    *DRAFT_IDENTITY,
    *("dicom_study_description", "dicom_series_number", "dicom_modality", "dicom_description"),
    *("dicom_plane", "dicom_slices", "dicom_thickness_mm", NOTE),
)


def _joined(starts: str, ends: str) -> set[str]:
    return {start + end for start, end in product(starts.split("|"), ends.split("|"))}


# The keys of users' own names for a column. A name of an earlier set wins over any of a later one.
_NUMBER, _SCANS = "id|no|nr|number|code", "scan|dicom|nifti|ct|mr|mri"
PERSONS, KINDS = {"patient", "subject", "participant"}, {"images", "img", *_SCANS.split("|")}
OWN_CASE = (
    _joined("case", f"{_NUMBER}|name"),
    _joined("patient|pat|subject|participant", _NUMBER) | {"id", "pid", "mrn", "pseudonym"},
    PERSONS,
    _joined("study|scan|exam|record|accession", _NUMBER) | {"accession"},
)
_PLACES = "path|file|filename|filepath|folder|folderpath|dir|directory"
OWN_IMAGE = (_joined(f"|image|img|series|{_SCANS}", _PLACES), KINDS)
OWN_UID = ({"seriesuid", "seriesinstanceuid"}, *OWN_IMAGE)

_ROLE = re.compile(r"case|series|use|(image|reference)(_?\d+|_.+)?")


def parse_layout(
    columns: Sequence[str] | Mapping[str, str | Sequence[str]], sheet: str | None
) -> ManifestLayout:
    """Return the layout for the values of `--column`, or for Python's mapping."""
    if isinstance(columns, Mapping):
        listed = {role: [n] if isinstance(n, str) else n for role, n in columns.items()}
        columns = [f"{role}={name}" for role, names in listed.items() for name in names or [""]]
    pairs = []
    for text in [columns] if isinstance(columns, str) else columns:
        role, equals, name = (part.strip() for part in text.partition("="))
        if not (equals and _ROLE.fullmatch(role.lower())):
            raise ValueError(
                "--column takes OURS=YOURS, such as case=PatientID, where OURS is case, image, "
                f"image_2, reference, reference_RATER, series or use; got {text!r}"
            )
        pairs.append((role if "_" in role else role.lower(), name))
    return ManifestLayout(tuple(dict.fromkeys(pairs)), sheet or "")


def places_of(name: str, header: Sequence[str]) -> list[int] | None:
    """Return the columns that a user means by `Path` or `PatientID+Visit`, if the header has them."""
    alike = [at for at, title in enumerate(header) if title == name]
    alike = alike or [at for at, t in enumerate(header) if column_key(t) == column_key(name) != ""]
    if not name or len(alike) == 1:
        return alike * bool(name)
    parts = [places_of(part.strip(), header) for part in name.split("+")] if "+" in name else [None]
    return [part[0] for part in parts if part] if all(parts) else None
