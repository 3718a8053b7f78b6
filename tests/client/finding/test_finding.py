"""What is found, what is named as not read, and that no one file ends a run."""

import json
import os
import shutil
import struct
import sys
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom.uid import RTStructureSetStorage, generate_uid

from benchmarks.soak.refusals import ct_slice, hostile_files
from monai_triton import ScanError
from monai_triton.finding.reading import read_scan
from monai_triton.formats import nifti
from tests.support import run, save_nifti
from tests.support.cohort import AFFINE, block, command, rows, volume_ml, volumes
from tests.support.dicom import write_series
from tests.support.sweeps import sweep


def taken(*arguments, status=0):
    said = command("segment", *arguments, "--dry-run", status=status)
    return sorted(line for line in said.stdout.splitlines() if line.startswith("take"))


def sources(*arguments):
    lines = command("segment", *arguments, "--dry-run", "--json").stdout.splitlines()
    return sorted(os.path.basename(json.loads(line)["source"]) for line in lines)


def test_a_rule_counts_however_the_files_are_named(tmp_path):
    shared, study = {"StudyInstanceUID": generate_uid()}, tmp_path / "study"
    for name in ("arterial", "venous"):
        write_series(block().voxels, AFFINE, study, prefix=name, SeriesDescription=name, **shared)
    write_series(block().voxels, AFFINE, study, keep=[0], ImageType=["LOCALIZER"], **shared)
    (study / "README.txt").write_text("about")
    (tmp_path / "list.txt").write_text("\n".join(map(str, study.iterdir())))
    rule = "--series=description=venous"
    (expected,) = taken(study, rule)
    assert "'venous', 20 slices" in expected
    for way in (
        [*study.iterdir()],
        [study / "*"],
        [tmp_path / "**/*IM*"],
        ["--list", tmp_path / "list.txt"],
    ):
        assert taken(*way, rule) == [expected]
    assert len(taken(study / "arterialIM0001", study / "venousIM0001")) == 2


@pytest.mark.parametrize("second", [range(10, 20), range(7, 20), range(1, 20, 2)])
def test_a_series_in_two_folders_is_one_scan(bright, tmp_path, second):
    files, export = write_series(block().voxels, AFFINE, tmp_path / "exp/a"), tmp_path / "exp"
    (export / "b").mkdir()
    for k in second:
        (shutil.copy if k in (7, 8, 9) and second.step == 1 else shutil.move)(
            files[k], export / "b"
        )
    bright(export / "a", "-o", tmp_path / "out", "--accept=spacing_conflict")
    assert taken(export) == taken(export / "*") == taken(*export.iterdir()) == taken(export / "*/*")
    assert "set aside" in bright(*export.iterdir(), "-o", tmp_path / "out").stderr
    assert volumes(tmp_path / "out") == [volume_ml(block())]


@sweep(
    one_folder=[False, True],
    shared=["Study", "Study Series"],
    patients=[("A", "B", "C"), ("", "", ""), ("Anonymous",) * 3],
)
def test_patients_who_share_uids_are_never_merged(bright, tmp_path, patients, shared, one_folder):
    uids = {f"{level}InstanceUID": generate_uid() for level in shared.split()}
    for seed, patient in enumerate(patients):
        folder = tmp_path / "in" / ("all" if one_folder else f"p{seed}")
        options = {"PatientID": patient, "PatientName": patient, "prefix": str(seed), **uids}
        write_series(block(seed, 8 + seed).voxels, AFFINE, folder, **options)
    alike = one_folder and "Series" in shared and patients[0] == patients[1]
    bright(tmp_path / "in", "-o", tmp_path / "out", "--series", "all" if alike else "most-slices")
    assert volumes(tmp_path / "out") == [volume_ml(block(n, 8 + n)) for n in range(3)]


@sweep(
    tag=["PatientID", "PatientName", "PatientBirthDate"], folders=["{half}", "{seed}_{half}", "all"]
)
def test_patients_with_one_series_uid_stay_apart_in_any_folders(bright, tmp_path, tag, folders):
    uids = {
        f"{n}UID": generate_uid() for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")
    }
    for seed, half in np.ndindex(2, 2):
        affine, own = AFFINE.copy(), {tag: f"1970010{seed + 1}", "prefix": f"{seed}{half}"}
        affine[2, 3] += 40 * seed  # so that they would stack
        folder = tmp_path / "in" / folders.format(seed=seed, half=half)
        write_series(
            block(seed, 8).voxels, affine, folder, keep=range(4 * half, 4 * half + 4), **uids | own
        )
    bright(tmp_path / "in", "-o", tmp_path / "out")
    assert volumes(tmp_path / "out") == [volume_ml(block(seed, 8)) for seed in range(2)]


@pytest.mark.parametrize("patient", ["SECRET123", "123456"])
def test_one_placeholder_name_does_not_make_three_patients_one(tmp_path, patient):
    shared = {"StudyInstanceUID": generate_uid(), "PatientName": "DOE^JOHN", "PatientID": patient}
    for seed in range(3):
        shared["SeriesNumber"] = 2 + seed * patient.isdigit()
        write_series(block(seed, 8 + seed).voxels, AFFINE, tmp_path / f"p{seed}", **shared)
    assert sources(tmp_path, "--series=most-slices") == ["p0", "p1", "p2"]


@pytest.mark.parametrize("apart_mm", [13.3, 41.3])
def test_patients_who_share_everything_but_their_field_of_view_stay_apart(tmp_path, apart_mm):
    uids = {f"{n}UID": "1.2.3" for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    for seed in range(3):
        affine = AFFINE.copy()
        affine[:3, 3] += (7 * seed, 0, apart_mm * seed)
        write_series(block(seed, 8).voxels, affine, tmp_path / f"p{seed}", **uids)
    assert sources(tmp_path, "--series=most-slices") == ["p0", "p1", "p2"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_whose_files_hide_each_other_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "flat.zip", "w") as archive:
        for seed in range(2):
            for file in write_series(block(seed).voxels, AFFINE, tmp_path / str(seed)):
                archive.write(file, file.name)
    with pytest.raises(ScanError, match="different files named IM"):
        read_scan(tmp_path / "flat.zip")


def test_a_lost_end_slice_is_not_blamed_on_a_series_with_no_gap(tmp_path):
    def at_one_place(dataset, _):
        dataset.ImagePositionPatient = [0, 0, 50]

    study = {"StudyInstanceUID": generate_uid()}
    file = write_series(block().voxels, AFFINE, tmp_path, prefix="1", **study)[-1]
    write_series(block().voxels, AFFINE, tmp_path, keep=range(4), change=at_one_place, **study)
    (tmp_path / "LOCKFILE").write_bytes(bytes(4))
    assert read_scan(tmp_path, series="most-slices").shape[2] == 20
    file.write_bytes(bytes(2000))
    with pytest.raises(ScanError, match="zero-filled"):
        read_scan(tmp_path, series="most-slices")


def test_a_scan_that_was_saved_with_a_masks_header_is_a_scan(bright, tmp_path):
    bright(save_nifti(block(), tmp_path / "ct.nii"), "-o", tmp_path / "in/mask.nii.gz")
    mask = nibabel.load(tmp_path / "in/mask.nii.gz")
    for name, voxels in (("cropped", block().voxels), ("edited", 2 * block().spleen)):
        image = nibabel.Nifti1Image(voxels.astype("i2"), mask.affine, mask.header, dtype="i2")
        nibabel.save(image, tmp_path / f"in/{name}.nii.gz")
    assert sources(tmp_path / "in") == ["cropped.nii.gz"]


@pytest.mark.parametrize("change", [{"PatientName": "MÜLLER^JANE^^^"}, {"PatientSex": ""}])
def test_a_patient_who_is_written_in_two_ways_is_one(tmp_path, change):
    write_series(
        block().voxels, AFFINE, tmp_path, change=lambda d, k: d.update(change if k < 9 else {})
    )
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)


def test_a_damaged_slice_fails_the_series_that_has_the_gap(tmp_path):
    write_series(block().voxels, AFFINE, tmp_path, prefix="1", PatientID="A", SeriesDescription="A")
    file = write_series(block().voxels, AFFINE, tmp_path, prefix="2", PatientID="B")[9]
    file.write_bytes(bytes(file.stat().st_size))
    said = command("segment", tmp_path, "--dry-run", status=1)
    assert said.stdout.count("take") == said.stdout.count("'A'") == 1
    assert f"error: {file}: the file is empty, truncated or zero-filled" in said.stderr


def test_all_that_is_not_read_is_counted_and_named(bright, tmp_path):
    export = tmp_path / "export"
    save_nifti(block(), export / "a.nii.gz")
    save_nifti(block(), export / ".hidden.nii")
    nibabel.save(nibabel.MGHImage(block().voxels, AFFINE), export / "b.mgz")
    sitk.WriteImage(sitk.ReadImage(save_nifti(block(1), tmp_path / "e.nii")), export / "e.mhd")
    shutil.make_archive(export / "c", "gztar", tmp_path, "e.nii")
    with zipfile.ZipFile(export / "d.zip", "w") as archive:
        archive.writestr("inner.mnc", "x")
    os.mkfifo(export / "pipe")
    for way in ([export], [*export.glob("[!.]*")]):
        said = bright(*way, "-o", tmp_path / "out").stderr
        assert "2 done, 0 failed" in said and "e.raw" not in said
        assert all(name in said for name in ("b.mgz", "c.tar.gz", "inner.mnc", "pipe"))
    said = bright(export, "-o", tmp_path / "out").stderr
    assert "5 not read" in said and ".hidden.nii" in said
    assert (
        "not an image"
        in bright(export / "a.nii.gz", export / "b.mgz", "-o", tmp_path / "o", status=1).stderr
    )


def test_exclude_leaves_out_files_and_folders_at_any_depth(tmp_path):
    top = tmp_path / "labelled"
    for name in ("p1/ct.nii", "p1/p1_seg.nii", "p2/labels/x.nii"):
        save_nifti(block(), top / name)
    for way in ([top], [top / "**/*.nii"], [*top.rglob("*.nii")]):
        assert sources(*way, "--exclude", "*_seg.nii", "--exclude", "*label[s]") == ["ct.nii"]
    assert sources(top, "--exclude", "p1/*") == ["x.nii"]
    said = command("segment", top, "--dry-run", "--exclude=p2/", "--exclude=typo").stderr
    assert f"not read (excluded): {top}/p2" in said and "typo matches nothing" in said


def test_our_outputs_and_only_they_are_passed_over(bright, tmp_path):
    top = tmp_path / "in"
    first, second = (save_nifti(block(n), top / f"p{n}/ct{n}.nii.gz") for n in (1, 2))
    write_series(block(3).voxels, AFFINE, top / "p3", keep=[*range(10), *range(10, 20, 2)])
    bright(first, "-o", top / "p1/spleen.seg.nrrd", "--preview")
    bright(second, "-o", top / "p2", "--format=nifti", "--format=nrrd")
    bright(top / "p3", "-o", top / "uneven.nii")
    mask = nibabel.load(top / "p2/ct2_mask.nii.gz")
    nibabel.save(nibabel.Nifti1Image(mask.get_fdata() * 0, mask.affine), top / "p2/ct2_mask.nii.gz")
    bright(second, "-o", top / "p2", "--model=spleen_seg", "--switch-model")
    assert (top / "uneven_resampled.nii.gz").exists() and (top / "p2/set_aside").exists()
    for way in (
        [top],
        [top / "**/*"],
        [*top.iterdir()],
        [*top.rglob("*.n*"), top / "p3"],
    ):
        assert sources(*way) == ["ct1.nii.gz", "ct2.nii.gz", "p3"]
    assert (
        "written by monai-triton"
        in bright(top / "uneven.nii", "-o", tmp_path / "o", status=1).stderr
    )
    assert sources(top / "uneven_resampled.nii.gz") == ["uneven_resampled.nii.gz"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"ID,Image\r\n1,a.nii\r\n2,sub/c.nii\r\n", "has columns"),
        (b"a.nii;;\r\n", "has columns"),
        (b"ID\tImage\r\n1\ta.nii\r\n", "has columns"),
        (b"a.nii\r\nb \xe9.nii\r\n", "is not UTF-8"),
        (b"C:\\scans\\a.nii\r\n", "has a Windows path"),
        (b"\xff\xfea", "is not UTF-8"),
        ("a.nii".encode("utf-16-le"), "is not UTF-8"),
        (b"PK\x03\x04", "is a workbook"),
        (b"a.nii\r\nsub\\c.nii\r\n", None),
    ],
)
def test_a_list_from_a_spreadsheet_is_read_or_gets_one_message(tmp_path, content, cause):
    for name in ("a.nii", "b é.nii", "sub/c.nii"):
        save_nifti(block(), tmp_path / name)
    (tmp_path / "list.csv").write_bytes(content)
    if cause is None:
        assert sources("--list", tmp_path / "list.csv") == ["a.nii", "c.nii"]
    else:
        said = command("segment", "--list", tmp_path / "list.csv", "--dry-run", status=2).stderr
        assert cause in said and "No such file" not in said


def test_odd_names_and_links_cost_one_row_at_most(server, tmp_path):
    top = tmp_path / "in"
    image = sitk.ReadImage(save_nifti(block(), top / "扫描.nii"))
    for name in ("a.nrrd", "b.mhd"):
        sitk.WriteImage(image, top / name)
    (top / "a.nrrd").rename(top / os.fsdecode(b"caf\xe9.nrrd"))
    latin = top / os.fsdecode(b"\xe9t\xe9")
    latin.mkdir()
    for name in ("b.mhd", "b.raw"):
        (top / name).rename(latin / name)
    for name, target in (("self", "self"), ("up", "."), ("again", "."), ("gone.nii", "nowhere")):
        (top / name).symlink_to(target)
    (tmp_path / "list.txt").write_text(
        f"in\n~$scan.nii.gz\n{'x' * 300}.nii\nin/**/*.nii\nin/self/x\n"
    )
    out = tmp_path / os.fsdecode(b"r\xe9sultats")
    said = run(
        *("monai-triton", "segment", "--list", tmp_path / "list.txt", "-o", out, "--format=nrrd"),
        *("--url", server.grpc_url, "--model=bright"),
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        status=1,
    )
    assert "3 done, 5 failed" in said.stderr and "\\u626b\\u63cf" in said.stdout
    assert volumes(out) == [volume_ml(block())] * 3


def test_an_unreadable_folder_is_one_row(tmp_path):
    save_nifti(block(), tmp_path / "a.nii")
    save_nifti(block(), tmp_path / "locked/b.nii").parent.chmod(0)
    # Root reads any folder, but not from a user namespace in which it is nobody.
    wrapper = ["unshare", "--user"] if os.geteuid() == 0 else ["env"]
    code = "from monai_triton.cli import main; main()"
    said = run(*wrapper, sys.executable, "-c", code, "segment", tmp_path, "--dry-run", status=1)
    (tmp_path / "locked").chmod(0o700)
    if said.stderr.startswith("unshare"):
        pytest.skip("this machine allows no user namespace")
    assert "a.nii" in said.stdout and "locked: Permission denied" in said.stderr


@sweep(
    error=[MemoryError(), KeyError("surprise"), RecursionError()], stage=["_read_voxels", "encode"]
)
def test_any_error_costs_one_scan_and_the_next_run_mends_it(
    bright, tmp_path, monkeypatch, stage, error
):
    for seed in range(3):
        save_nifti(block(seed), tmp_path / f"in/p{seed}.nii")
    real, calls = getattr(nifti, stage), []

    def fail_once(*arguments, **options):
        calls.append(None)
        if len(calls) == 2:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(nifti, stage, fail_once)
    call = (tmp_path / "in", "-o", tmp_path / "out", "--jobs=1")
    assert "2 done, 1 failed" in bright(*call, status=1).stderr
    assert "p1.nii" in rows(tmp_path / "out")[1]["error"]
    bright(*call, *["--retry-failed"] * (not isinstance(error, MemoryError)))
    assert volumes(tmp_path / "out") == [volume_ml(block(seed)) for seed in range(3)]


def test_files_that_would_take_minutes_to_parse_are_refused(tmp_path):
    for file, cause in hostile_files(tmp_path, small=True).values():
        with pytest.raises(ScanError, match=cause):
            read_scan(file)


def test_a_huge_rtstruct_beside_a_series_is_not_parsed(tmp_path):
    write_series(block().voxels, AFFINE, tmp_path)
    header = ct_slice(
        7,
        1,
        SOPClassUID=RTStructureSetStorage,
        Modality="RTSTRUCT",
        **dict.fromkeys(("Rows", "Columns", "PixelData")),
    )
    (tmp_path / "rt.dcm").write_bytes(
        header + struct.pack("<HH2sHI", 0x3006, 0x39, b"SQ", 0, 2**27) + bytes(2**27)
    )
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)


def test_zeros_after_a_whole_slice_are_ignored(tmp_path):
    file = write_series(block().voxels, AFFINE, tmp_path)[3]
    file.write_bytes(file.read_bytes() + bytes(2**20))
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)
