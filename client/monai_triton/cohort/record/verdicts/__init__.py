"""verdicts/NAME.json: every verdict and note that a case was given in review, and by whom."""

from monai_triton.cohort.record.verdicts.files import (
    add_entry,
    known_as,
    review_statuses,
    verdict_files,
)
from monai_triton.cohort.record.verdicts.history import ReviewStatus, Verdict, VerdictFile
from monai_triton.cohort.record.verdicts.kappa import ReaderPair, agreement

__all__ = [
    "ReaderPair",
    "ReviewStatus",
    "Verdict",
    "VerdictFile",
    "add_entry",
    "agreement",
    "known_as",
    "review_statuses",
    "verdict_files",
]
