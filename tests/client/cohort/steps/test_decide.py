"""What a scan needs, by the rules of docs/concepts/your-work.md."""

import pytest

from monai_triton.cohort.record.records import MadeFrom, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.decide import Facts, Need, decide

REPORT = {"model": "m", "model_version": 1, "mode": "exact", "warnings": [], "labels": []}
REPORT["weights"] = {"source": "m.pt", "sha256": "a"}


def made_from(version=1, mode="exact"):
    settings = {"mode": mode, "keep_largest": False}
    return MadeFrom(input="", model=("m", version, "a"), settings=settings, wanted=["nifti"])


FAILED = Record.blank("p").replace(made_from=made_from(), error="it is cut")
DONE = FAILED.without_error().replace(report=REPORT, outputs=["p_mask.nii.gz"])
EDITED = DONE.replace(unedited={"checksum": None, "report": REPORT})
INTACT = Facts(touched=False, reusable=True, whole=True, complete=True)


@pytest.mark.parametrize(
    ("record", "wanted", "option", "facts", "need"),
    [
        (DONE, made_from(), None, INTACT, Need.KEEP),
        (DONE, made_from(), "overwrite", INTACT, Need.KEEP),
        (DONE, made_from(), None, Facts(False, reusable=True, whole=True), Need.REWRITE),
        (DONE, made_from(mode="fast"), None, INTACT, Need.SEGMENT),
        (DONE, made_from(mode="fast"), None, Facts(False, reusable=True), Need.REWRITE),
        (EDITED, made_from(mode="fast"), None, INTACT, Need.KEEP),
        (EDITED, made_from(), "overwrite", INTACT, Need.SEGMENT),
        (EDITED, made_from(), None, Facts(touched=True), Need.SEGMENT),
        (DONE, made_from(version=2), "overwrite", Facts(False), Need.FAIL),
        (DONE, made_from(version=2), "switch_model", Facts(False), Need.SEGMENT),
        (FAILED, made_from(), None, Facts(False), Need.KEEP_FAILURE),
        (FAILED, made_from(), "retry_failed", Facts(False), Need.SEGMENT),
        (FAILED, made_from(), None, Facts(touched=True), Need.SEGMENT),
        (FAILED.replace(transient=True), made_from(), None, Facts(False), Need.SEGMENT),
    ],
)
def test_a_run_does_only_what_is_missing_or_out_of_date(record, wanted, option, facts, need):
    settings = CohortSettings(**{option: True} if option else {})
    assert decide(record, wanted, settings, facts) is need
