"""Identifiers that outlive a run. The expected values are those that release 0.2.0's code gives."""

import io
from pathlib import Path

import numpy as np
import pydicom

from monai_triton.finding.discovery import discover
from monai_triton.finding.reading import read_scan
from monai_triton.finding.selection import Rules
from monai_triton.formats.outputs.dicom import encode_dicom
from tests.support.cohort import AFFINE
from tests.support.dicom import write_series


def write(folder: Path, patient: str):
    def number(dataset, k):
        dataset.SOPInstanceUID = f"1.2.3.{k + 1}"

    uids = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.2.3", "PatientID": patient}
    write_series(
        np.zeros((4, 4, 3), np.int16), AFFINE, folder, change=number, prefix=patient, **uids
    )


def test_a_result_of_some_labels_keeps_its_uid_so_that_a_pacs_gets_no_second_series(tmp_path):
    write(tmp_path, "A")
    report = {
        "model": "m",
        "model_version": "1",
        "mode": "exact",
        "weights": {"source": "m.pt", "sha256": "00"},
        "labels": [{"name": "spleen", "channel": 0, "value": 1, "voxels": 48}],
        "warnings": [],
        "subset": {},
    }
    content = encode_dicom("rtstruct", np.ones((4, 4, 3), np.uint8), read_scan(tmp_path), report)
    uid = pydicom.dcmread(io.BytesIO(content)).SOPInstanceUID
    assert uid == "1.2.826.0.1.3680043.8.498.96474462655633020798341695420419131983"


def test_two_patients_series_of_one_uid_keep_the_digests_by_which_records_know_them(tmp_path):
    write(tmp_path, "A"), write(tmp_path, "B")
    digests = sorted(scan.series.distinction for scan in discover(tmp_path, Rules()))
    assert digests == ["13086a6fb275b1bc6a9c1", "96ebffee89de5e92c8e01"]
