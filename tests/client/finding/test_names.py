"""A path gives its patient away only where the header says that it does."""

import unicodedata

import pytest

from monai_triton.core.contract import Limits
from monai_triton.finding.discovery import discover
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.finding.names import hide
from monai_triton.finding.selection import Rules
from tests.support import save_nifti
from tests.support.cohort import AFFINE, block
from tests.support.dicom import write_series

DOE = ("Doe^John^A", "MRN-0048213")
MULLER = ("Müller^Jürgen", "0012345678")


@pytest.mark.parametrize(
    ("patient", "folder", "shown"),
    [
        *((DOE, own, "*") for own in ("DOE_JOHN", "Doe^John", "john doe", "JohnDoe", "DOEJOHN")),
        *((DOE, own, "*") for own in ("Doe, John A", "jdoe", "doe", "mrn0048213", "MRN_0048213")),
        (DOE, "ct_Doe_J_2024/DoeCT", "ct_*_2024/*CT"),
        *((DOE, own, "*") for own in ("19700101", "1970-01-01", "01.01.1970", "0048213", "48213")),
        *((MULLER, own, "*") for own in ("MUELLER_JUERGEN", "muller", "12345678")),
        (MULLER, unicodedata.normalize("NFD", "Müller"), "*"),
        (("Yamada^Taro=山田^太郎", "X"), "山田太郎様", "*様"),
        (("Li^Wu", "1234"), "LI_WU/1234/list", "*/*/list"),
        (("Li^Wu", "1234"), "run1234", None),
        (("HCC_006", "HCC_006"), "HCC-TACE/HCC_006", "HCC-TACE/*"),
        (DOE, "does/johnson/a/MRN-00482130", None),
        (("Li^A", "1"), "1/li/a/scan_1", None),
        (("Anonymous^Test", "007"), "anonymous/test/007", None),
    ],
)
def test_a_name_or_id_is_found_however_it_is_spelt(tmp_path, patient, folder, shown):
    name, id = patient
    stated = {"PatientName": name, "PatientID": id, "SpecificCharacterSet": "ISO_IR 192"}
    write_series(block().voxels[..., :2], AFFINE, tmp_path / folder, **stated)
    (found,) = discover(tmp_path / folder, Rules())
    stars = dict.fromkeys(found.aliases, "*")
    assert hide(folder, stars) == (shown or folder)
    assert shown != "*" or hide(found.stem, stars) == "*"


def test_a_header_shows_its_patient_in_a_reference_and_in_another_scans_path(tmp_path):
    write_series(
        block().voxels[..., :2], AFFINE, tmp_path / "a", PatientName=DOE[0], PatientID=DOE[1]
    )
    for name in ("john_doe.nii", "DOE_0048213.nii", "roe.nii"):
        save_nifti(block(), tmp_path / name)
    (cases := tmp_path / "cases.csv").write_text(
        "case,image,reference\n1,a,DOE_0048213.nii\n2,john_doe.nii,\n3,roe.nii,\n"
    )
    scans = Inputs([], [], Rules(), manifest=Manifest(cases)).find(Limits()).scans
    assert [set(scan.aliases) for scan in scans] == [{"DOE", "0048213"}, {"john_doe"}, set()]
