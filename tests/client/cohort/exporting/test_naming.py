"""Cases under numbers: nothing in the set tells who they are, and the key stays true."""

import gzip
import itertools
import stat

import nibabel
import numpy as np
import pydicom
import pytest

from monai_triton import OutputError
from monai_triton.cohort.exporting.naming import NumberKey
from monai_triton.cohort.record.records import Record
from tests.client.cohort.exporting.reading import cases_of, judge, on_grid
from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, block, command, contents
from tests.support.dicom import write_series
from tests.support.study import read_table, write_manifest


def numbers_in(key):
    return {row["case"]: row["exported_as"] for row in read_table(key)}


def test_no_file_holds_a_text_of_the_patient(bright, export, dataset, tmp_path):
    image = nibabel.Nifti1Image(block(0).voxels, AFFINE)
    for field in ("descrip", "aux_file", "db_name", "intent_name", "data_type"):
        image.header[field] = "Kowalski"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Kowalski"))
    with gzip.open(tmp_path / "Kowalski.nii.gz", "wb") as packed:  # which stores the name too
        packed.write(image.to_bytes())
    write_series(block(1).voxels, AFFINE, series := tmp_path / "SECRET123")
    lines = [("case", "image", "ward"), ("Kowalski", "Kowalski.nii.gz", "Oncology")]
    manifest = write_manifest(tmp_path / "cases.csv", *lines, ("Jane", series, ""))
    bright("--manifest", manifest, "-o", tmp_path / "out", "--identify", "--format=nrrd")
    mask = tmp_path / "out/Jane.seg.nrrd"
    mask.write_bytes(mask.read_bytes().replace(b"Segment0_Name:=spleen", b"Segment0_Name:=Jane"))
    export("--number-cases", key := tmp_path / "key.csv", "--labels=1,2")
    header = pydicom.dcmread(next(series.iterdir()))
    secrets = ["Kowalski", "Oncology", "Jane", "SECRET123", "20240102", tmp_path.name]
    secrets += [header.StudyInstanceUID, header.SeriesInstanceUID, header.FrameOfReferenceUID]
    for name, content in snapshot(dataset).items():
        held = (content or b"") + (gzip.decompress(content) if name.endswith(".gz") else b"")
        assert [text for text in secrets if text in name or text.encode() in held] == []
    numbers = numbers_in(key)
    assert sorted(numbers.values()) == cases_of(dataset)
    for seed, case in enumerate(["Kowalski", "Jane"]):
        file = dataset / f"imagesTr/{numbers[case]}_0000.nii.gz"
        assert np.array_equal(on_grid(file, block().voxels.shape, AFFINE), block(seed).voxels)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_a_case_keeps_its_number_and_the_folder_its_key(out, export, dataset, tmp_path):
    numbered = ("--number-cases", key := tmp_path / "key.csv")
    judge(out, p1="accepted")
    export(*numbered, "--accepted")
    first = key.read_bytes()
    export(*numbered)
    numbers, whole = numbers_in(key), key.read_bytes()
    assert whole.startswith(first) and cases_of(dataset) == sorted(numbers.values())
    export(*numbered, "--accepted")
    assert key.read_bytes() == whole and cases_of(dataset) == [numbers["p1"]]
    before = snapshot(tmp_path)
    for cause, call in {
        "give --number-cases its key": (),
        "another key": ("--number-cases", tmp_path / "new.csv"),
        "keep the key outside": ("--number-cases", dataset / "key.csv"),
        "cannot be read as a key": ("--number-cases", out / "results.csv"),
    }.items():
        assert cause in export(*call, status=1).stderr
    assert snapshot(tmp_path) == before


def test_numbers_say_nothing_of_the_order_and_any_name_finds_its_own(tmp_path):
    names = [*(f"{n:03}" for n in range(50)), "=1+1", "-5", 'a,"b";=c', "Müller", " x", "a\nb"]
    file, cases = tmp_path / "key.csv", [Record.blank(name) for name in names]  # of one scan
    (key := NumberKey(file)).add(cases, tmp_path, set(names[:30]))
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().rstrip())  # as an editor may save it
    late = NumberKey(file)
    key.add(cases, tmp_path, set(names))
    late.add(cases, tmp_path, set(names))  # as an export at the same time does
    found = NumberKey(file).numbers_of(cases[::-1])
    assert found == key.numbers_of(cases) == late.numbers_of(cases)
    numbers = [found[name] for name in names]
    assert len(set(numbers)) == len(names) and b",'=1+1" in file.read_bytes()
    assert 10 < sum(a < b for a, b in itertools.pairwise(numbers)) < 45
    file.write_bytes(file.read_bytes() + f"{numbers[0]},other,,scan-other\n".encode())
    with pytest.raises(OutputError, match="a number of its own"):
        NumberKey(file)
    file.write_bytes(file.read_bytes().replace(b",1\r\n", b",2\r\n"))
    with pytest.raises(OutputError, match="format version 2"):
        NumberKey(file)


def test_a_number_stays_with_its_scan_when_names_change_or_another_study_has_them(
    bright, study, dataset, tmp_path
):
    numbered = ("--number-cases", key := tmp_path / "key.csv")
    command("export", study, "-o", dataset, *numbered)
    first, before = numbers_in(key), contents(dataset)
    lines = [(name, f"scans/s{n}.nii.gz") for n, name in enumerate(["002", "001", "new"])]
    bright(
        "--manifest", write_manifest(tmp_path / "cases.csv", ("case", "image"), *lines), "-o", study
    )
    command("export", study, "-o", dataset, *numbered)
    assert contents(dataset) == before and numbers_in(key)["new"] == first["003"]
    bright(save_nifti(block(7), tmp_path / "001.nii"), "-o", other := tmp_path / "other")
    assert "other results" in command("export", other, "-o", dataset, *numbered, status=1).stderr
    command("export", other, "-o", tmp_path / "second", *numbered)
    assert set(cases_of(tmp_path / "second")).isdisjoint(first.values())
    assert read_table(key)[-1]["results"] == str(other)
