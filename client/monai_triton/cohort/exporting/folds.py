"""Folds for cross-validation, in which all the cases of one patient lie together."""

import re
from collections import defaultdict
from collections.abc import Mapping

from monai_triton.cohort.record.records import Record
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.patients import Patient
from monai_triton.formats.dicom.stack import DicomScan

_FOLDS = 5
_PATIENT_COLUMN = re.compile(r"(patient|subject|participant)[\W_]*(id)?|mrn", re.I)
_BIDS_SUBJECT = re.compile(r"(?<![^\W_])sub-[^\W_]+")


def patient_of(record: Record, scan: Scan) -> str | None:
    """Return a text that only the cases of this patient share, if anything tells. It is never stored."""
    for column, cell in record.case.columns.items() if record.case else ():
        if _PATIENT_COLUMN.fullmatch(column.strip()) and cell.strip():
            return cell.strip()
    if isinstance(scan, DicomScan):
        patient = Patient.of(scan.source.patient["id"], scan.source.patient["name"])
        if not patient.nameless:
            has_id = not Patient.of(patient.id, "").nameless
            return patient.id if has_id else patient.traits[0]
    subject = _BIDS_SUBJECT.search(record.case_name)
    return subject[0] if subject else None


def assign_folds(patients: Mapping[str, str]) -> dict[str, int]:
    """Return each case's fold, given its patient. The cases of a single patient get none."""
    groups = defaultdict(list)
    for case in sorted(patients):
        groups[patients[case]].append(case)
    if len(groups) < 2:
        return {}
    sizes, folds = [0] * _FOLDS, dict[str, int]()
    for group in sorted(groups.values(), key=len, reverse=True):
        fold = sizes.index(min(sizes))
        sizes[fold] += len(group)
        folds |= dict.fromkeys(group, fold)
    return folds
