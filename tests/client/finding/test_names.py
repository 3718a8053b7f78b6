"""A path gives its patient away only where the header says that it does."""

import unicodedata

import pytest

from monai_triton.finding.discovery import discover
from monai_triton.finding.names import hide
from monai_triton.finding.selection import Rules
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
        (DOE, "19700101", "*"),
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
