"""Only what we wrote, and nobody has changed since, is replaced or deleted."""

import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from benchmarks.serve import BIN
from monai_triton import Client
from monai_triton.formats.files import File
from tests.support import save_nifti, snapshot
from tests.support.cohort import (
    AFFINE,
    TRUE,
    VOXEL_ML,
    block,
    contents,
    edit_mask,
    rows,
    save_rows,
    volume_ml,
    volumes,
)
from tests.support.dicom import assert_valid, itk_volume, write_series


def masks(out):
    return {
        f.name: f.read_bytes() for f in out.iterdir() if f.name.endswith((".gz", ".nrrd", ".dcm"))
    }


def test_a_rerun_reads_no_scan_and_changes_no_file(bright, scans, out, monkeypatch):
    record = json.loads((out / "reports/p0.json").read_text())
    assert record["digests"] == {
        "p0_mask.nii.gz": hashlib.sha256(masks(out)["p0_mask.nii.gz"]).hexdigest()
    }
    before, hashed, real = snapshot(out), [], File.sha256
    monkeypatch.setattr(
        "monai_triton.finding.found.Found.read", lambda *_: pytest.fail("it was read")
    )
    monkeypatch.setattr(File, "sha256", lambda file: hashed.append(file.path) or real(file))
    assert bright(scans, "-o", out).stdout.count("done earlier") == 3
    assert snapshot(out) == before and not any(path.is_relative_to(scans) for path in hashed)


def test_an_edit_is_kept_flagged_measured_and_carried_to_new_formats(
    bright, client, scans, out, no_inference
):
    voxels = edit_mask(out / "p2_mask.nii.gz")
    edited, picture = masks(out)["p2_mask.nii.gz"], (out / ".monai-triton/p2.jpg").read_bytes()
    # The server measures the same mask, if the scan is bright just there.
    expected = client.segment(np.where(voxels, 112, 0), affine=AFFINE, model="bright").report[
        "labels"
    ][0]
    no_inference()
    formats = [f"--format={name}" for name in ("nrrd", "dicom-seg", "rtstruct")]
    bright(scans / "p2", "-o", out, *formats, "--preview")
    assert "(edited)" in bright(scans / "p2", "-o", out, "--mode=fast").stdout
    assert masks(out)["p2_mask.nii.gz"] == edited and not (out / "set_aside").exists()
    assert [row["warnings"] for row in rows(out)] == ["", "", "edited"]
    (label,) = json.loads((out / "reports/p2.json").read_text())["report"]["labels"]
    assert label == expected | {"mean_intensity": round(block(2).voxels[voxels > 0].mean(), 3)}
    assert np.array_equal(itk_volume(out / "p2.seg.nrrd")[0], voxels)
    assert_valid(out / "p2_seg.dcm", voxels, AFFINE)
    assert (
        pydicom.dcmread(out / "p2_seg.dcm").SegmentSequence[0].SegmentAlgorithmType
        == "SEMIAUTOMATIC"
    )
    assert (out / ".monai-triton/p2.jpg").read_bytes() != picture
    assert "was edited" in (out / "index.html").read_text()


def as_slicer_saves_it(file):
    """Cropped, in another voxel order, and with its segment numbered anew."""
    image = sitk.ReadImage(file)
    image[4:6, 5:7, 3:5] = 0
    image = sitk.DICOMOrient((image * 7)[2:20, 3:20, 1:19], "SAR")
    for key, value in {"Name": "Spleen", "LabelValue": "7", "Layer": "0"}.items():
        image.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(image, file)
    return -8


def in_the_seg(file):
    seg = pydicom.dcmread(file)
    frames = seg.pixel_array.copy()
    frames[10, 16:18, 17:20] = 1
    seg.PixelData = pydicom.pixels.pack_bits(frames)
    seg.save_as(file)
    return 6


def in_the_rtstruct(file):
    structures = pydicom.dcmread(file)
    del structures.ROIContourSequence[0].ContourSequence[0]
    structures.save_as(file)
    return -int(block(2).spleen[..., 3].sum())


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("p2.seg.nrrd", as_slicer_saves_it),
        ("p2_seg.dcm", in_the_seg),
        ("p2_rtstruct.dcm", in_the_rtstruct),
    ],
)
def test_an_edit_in_any_format_reaches_the_others(bright, scans, tmp_path, name, edit):
    out, formats = (
        tmp_path / "out",
        [f"--format={f}" for f in ("nifti", "nrrd", "dicom-seg", "rtstruct")],
    )
    bright(scans / "p2", "-o", out, *formats)
    original, count = masks(out)[name], block(2).spleen.sum() + edit(out / name)
    edited = masks(out)[name]
    bright(scans / "p2", "-o", out)
    mask = nibabel.load(out / "p2_mask.nii.gz").get_fdata()
    assert masks(out)[name] == edited and volumes(out) == [pytest.approx(count * VOXEL_ML)]
    assert mask.sum() == count and (mask != block(2).spleen).sum() == abs(
        count - block(2).spleen.sum()
    )
    (out / name).write_bytes(original)
    bright(scans / "p2", "-o", out)
    assert volumes(out) == TRUE[2:] and rows(out)[0]["warnings"] == ""


def test_edits_that_cannot_be_used_are_kept_until_overwrite(bright, scans, out):
    bright(scans, "-o", out, "--format=nrrd")
    edit_mask(out / "p2_mask.nii.gz", value=2)
    as_slicer_saves_it(out / "p2.seg.nrrd")
    nibabel.save(
        nibabel.Nifti1Image(block().spleen.astype("u1"), np.eye(4)), out / "p0_mask.nii.gz"
    )
    edit_mask(out / "p1_mask.nii.gz", value=2)
    before = masks(out)
    said = bright(scans, "-o", out, status=1).stderr
    assert "edited in different ways" in said and "does not lie on the scan's grid" in said
    assert {name for name in before if masks(out)[name] != before[name]} == {"p1.seg.nrrd"}
    assert [(row["label"], row["warnings"]) for row in rows(out)] == [
        ("spleen", "edited;outdated"),
        ("spleen", "edited"),
        ("label 2", "edited"),
        ("spleen", "edited;outdated"),
    ]
    bright(scans, "-o", out, "--overwrite")
    assert volumes(out) == TRUE and not any(row["warnings"] for row in rows(out))


def test_a_mask_that_is_saved_again_during_the_run_is_not_lost(bright, scans, out, monkeypatch):
    real, saved = Client.segment, []

    def meanwhile(*arguments, **options):
        edit_mask(out / "p0_mask.nii.gz")
        saved.append(masks(out)["p0_mask.nii.gz"])
        return real(*arguments, **options)

    monkeypatch.setattr(Client, "segment", meanwhile)
    assert "set aside" in bright(scans / "p0.nii.gz", "-o", out, "--keep-largest").stderr
    assert saved[0] in contents(out)


@pytest.mark.parametrize("way", ["", "*", "list"])
def test_a_missing_share_removes_nothing_and_leaves_no_row(bright, scans, out, tmp_path, way):
    (tmp_path / "list").write_text("scans/p0.nii.gz\nscans/p1.nii.gz\nscans/p2/IM0001")
    given, before = ["--list", tmp_path / way] if way == "list" else [scans / way], snapshot(out)
    scans.rename(tmp_path / "unmounted")
    bright(*given, "-o", out, status=1)
    scans.mkdir()
    bright(*given, "-o", out, status=1)
    assert snapshot(out) == before


def test_a_failure_removes_no_earlier_result(bright, scans, out):
    before = masks(out)
    for extra in ((), ("--keep-largest",), ("--model=spleen_seg",)):
        said = bright(scans / "p?.nii.gz", "-o", out, "--format=dicom-seg", *extra, status=1)
        assert "is not DICOM" in said.stderr and masks(out) == before and volumes(out) == TRUE
    (scans / "p0.nii.gz").write_bytes(b"cut")
    bright(scans, "-o", out, status=1)
    assert masks(out) == before
    assert [(row["warnings"], "truncated" in row["error"]) for row in rows(out)] == [
        ("outdated", True),
        ("", False),
        ("", False),
    ]


@pytest.mark.parametrize("name", ["p1_mask.nii.gz", "p1_preview.png", "results.csv", "index.html"])
def test_a_first_run_replaces_nothing_of_the_users(bright, scans, tmp_path, name):
    out = tmp_path / "out"
    theirs = save_nifti(block(7), out / "x.nii.gz").rename(out / name).read_bytes()
    for _ in range(2):
        assert "--overwrite" in bright(scans, "-o", out, "--preview", status=1).stderr
        assert (out / name).read_bytes() == theirs
    bright(scans, "-o", out, "--preview", "--overwrite")
    assert volumes(out) == TRUE and (out / name).read_bytes() != theirs


def test_another_models_results_are_set_aside_whole(bright, scans, out):
    edit_mask(out / "p0_mask.nii.gz")
    before, table = masks(out), rows(out)
    said = bright(scans, "-o", out, "--model=spleen_seg").stderr
    assert "of another model: bright" in said and f"{out}/set_aside/1" in said
    assert masks(out / "set_aside/1") == before and rows(out / "set_aside/1") == table
    assert {row["model"] for row in rows(out)} == {"spleen_seg"}
    assert bright(scans, "-o", out / "set_aside/1").stdout.count("done earlier") == 2


def test_damaged_copied_and_stray_records_change_no_row(bright, scans, out, no_inference):
    reports, table = out / "reports", rows(out)
    shutil.copy(reports / "p1.json", reports / "p1 copy.json")
    (reports / "p0.json").write_bytes((reports / "p0.json").read_bytes()[:100])
    (reports / "p2.json").unlink()
    strays = {
        "a": "[1]",
        "b": '{"format_version": 1}',
        "c": '{"format_version": 7}',
        "d": "[" * 10**5,
    }
    for name, content in strays.items():
        (reports / f"{name}.json").write_text(content)
    no_inference()
    assert "p1 copy.json is not" in bright(scans / "p1.nii.gz", "-o", out).stderr
    assert rows(out) == table and all(
        (reports / f"{n}.json").read_text() == c for n, c in strays.items()
    )
    record = json.loads((reports / "p0.json").read_text())
    (reports / "p0.json").write_text(json.dumps(record | {"format_version": 2}))
    assert "upgrade monai-triton" in bright(scans, "-o", out, status=1).stderr


@pytest.mark.parametrize("how", ["moved", "copied", "zipped", "renamed"])
def test_a_scan_is_known_by_its_content(bright, scans, out, tmp_path, no_inference, how):
    before, new = masks(out), tmp_path / "elsewhere"
    if how == "zipped":
        new = shutil.make_archive(new, "zip", scans)
    elif how == "copied":
        shutil.copytree(scans, new, copy_function=shutil.copyfile)
    else:
        scans.rename(new)
    for path in sorted(new.rglob("*"), reverse=True) if how == "renamed" else ():
        path.rename(path.with_name(f"x{path.name}"))
    no_inference()
    bright(new, "-o", out)
    assert masks(out) == before and volumes(out) == TRUE
    assert all(row["source"].startswith(str(new)) for row in rows(out))


@pytest.mark.parametrize("name", ["p0.nii", "p0.nii.gz", "p0.mha"])
def test_the_same_voxels_in_another_file_keep_their_row_and_their_edit(
    bright, scans, out, no_inference, name
):
    edit_mask(out / "p0_mask.nii.gz")
    before, old = masks(out), (scans / "p0.nii.gz").rename(out.parent / "old.nii.gz")
    if name == "p0.mha":
        sitk.WriteImage(sitk.ReadImage(old), scans / name)
    else:
        content = gzip.decompress(old.read_bytes())
        (scans / name).write_bytes(gzip.compress(content, 0) if name == "p0.nii.gz" else content)
    no_inference()
    bright(scans, "-o", out)
    assert masks(out) == before and [row["warnings"] for row in rows(out)] == ["edited", "", ""]
    assert rows(out)[0]["source"] == str(scans / name)


@pytest.mark.parametrize(("seed", "expected"), [(2, TRUE), (4, [*TRUE, volume_ml(block(4))])])
def test_a_series_with_new_uids_is_another_scan_only_if_its_pixels_are(
    bright, scans, out, seed, expected
):
    edit_mask(out / "p2_mask.nii.gz", value=0)
    before = masks(out)
    shutil.rmtree(scans / "p2")
    write_series(block(seed).voxels, AFFINE, scans / "p2")
    bright(scans, "-o", out)
    assert volumes(out) == expected and set(before.values()) <= contents(out)


def test_a_failed_scan_that_is_renamed_has_one_row(bright, scans, tmp_path):
    (scans / "p0.nii.gz").write_bytes(b"cut")
    bright(scans, "-o", tmp_path / "out", status=1)
    (scans / "p0.nii.gz").rename(scans / "q.nii.gz")
    bright(scans, "-o", tmp_path / "out", status=1)
    failed = [row["source"] for row in rows(tmp_path / "out") if row["error"]]
    assert failed == [str(scans / "q.nii.gz")]


@pytest.mark.parametrize("name", ["set_aside", "reports"])
def test_a_file_in_a_folders_place_is_named(bright, scans, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"{name} is not a folder" in bright(scans, "-o", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("moves", "expected"),
    [
        ({"p0": "x", "p1": "p0", "x": "p1"}, {"p0": 1, "p1": 0}),
        ({"p1": "p0"}, {"p0": 1}),
        ({"p1": "done", "../new": "p1"}, {"done": 1, "p0": 0, "p1": 7}),
    ],
    ids=["swapped", "renumbered", "an inbox"],
)
def test_where_scans_take_each_others_names_edits_and_columns_follow(
    bright, scans, out, moves, expected
):
    save_nifti(block(7), scans.parent / "new.nii.gz")
    edit_mask(out / "p1_mask.nii.gz")
    save_rows(out, [row | {"dx": str(n)} for n, row in enumerate(rows(out))])
    before = masks(out)
    for old, new in moves.items():
        (scans / f"{old}.nii.gz").replace(scans / f"{new}.nii.gz")
    for _ in range(2):
        bright(scans, "-o", out)
        table = {row["outputs"].removesuffix("_mask.nii.gz"): row for row in rows(out)}
        assert table.keys() == {*expected, "p2"} and set(before.values()) <= contents(out)
        for stem, seed in expected.items():
            assert table[stem]["source"] == str(scans / f"{stem}.nii.gz")
            assert (table[stem]["dx"], table[stem]["warnings"]) == (
                "" if seed == 7 else str(seed),
                "edited" * (seed == 1),
            )
            assert seed == 7 or masks(out)[f"{stem}_mask.nii.gz"] == before[f"p{seed}_mask.nii.gz"]


@pytest.mark.parametrize("value", ["999", '"12,5"'])
def test_a_changed_report_is_set_aside_and_changes_no_row(bright, scans, out, value):
    changed = (out / "reports/p1.json").read_text().replace(str(TRUE[1]), value)
    (out / "reports/p1.json").write_text(changed)
    bright(scans, "-o", out)
    assert volumes(out) == TRUE and (out / "set_aside/1/reports/p1.json").read_text() == changed


def test_files_that_cannot_be_read_cost_no_result(bright, scans, out, monkeypatch):
    before, real = masks(out), Path.open
    locked = {out / "p1_mask.nii.gz", out / "results.csv", *sorted((scans / "p2").iterdir())[:1]}

    def opened(path, *arguments, **options):
        if path in locked:
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opened)
        assert bright(scans, "-o", out, status=1).stderr.count("Permission denied") >= 3
    assert masks(out) == before and volumes(out) == TRUE
    assert bright(scans, "-o", out).stdout.count("done earlier") == len(rows(out)) == 3


def test_a_scan_counts_once_though_its_old_path_is_still_given(bright, scans, out, tmp_path):
    moved = scans.rename(tmp_path / "moved")
    bright(scans / "p0.nii.gz", moved, "-o", out, status=1)
    assert volumes(out) == TRUE and [row["outputs"][:3] for row in rows(out)] == [
        "p0_",
        "p1_",
        "p2_",
    ]


def test_another_scan_of_the_same_name_replaces_no_result(bright, scans, out, tmp_path):
    shutil.rmtree(scans)
    bright(save_nifti(block(3), tmp_path / "next/p0.nii.gz").parent, "-o", out)
    assert volumes(out) == [*TRUE, volume_ml(block(3))]


@pytest.mark.parametrize("size", [0, 140, -40])
@pytest.mark.parametrize("format", ["nifti", "nrrd", "dicom-seg", "rtstruct"])
def test_an_empty_or_damaged_mask_is_made_again(bright, scans, tmp_path, format, size):
    call = (scans / "p2", "-o", tmp_path / "out", "--format", format)
    bright(*call)
    ((name, whole),) = masks(tmp_path / "out").items()
    (tmp_path / "out" / name).write_bytes(whole[:size])
    assert "done earlier" not in bright(*call).stdout
    assert abs(len(masks(tmp_path / "out")[name]) - len(whole)) < 8
    assert rows(tmp_path / "out")[0]["warnings"] == ""


@pytest.mark.parametrize("form", ["mhd", "nhdr", "hdr", "dicom"])
def test_a_change_to_any_file_of_a_scan_is_seen_though_size_and_time_stay(bright, tmp_path, form):
    def write(phantom, folder):
        folder.mkdir()
        if form == "dicom":
            uid = {
                f"{n}UID": "1.2.3" for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")
            }
            own = lambda dataset, k: setattr(dataset, "SOPInstanceUID", f"1.2.{k}")  # noqa: E731
            return write_series(phantom.voxels, AFFINE, folder, change=own, **uid)[5]
        sitk.WriteImage(
            sitk.ReadImage(save_nifti(phantom, tmp_path / "t.nii")), folder / f"ct.{form}"
        )
        if form == "hdr":
            return folder / "ct.img"
        header = folder / f"ct.{form}"
        header.write_text(header.read_text().replace("ct.raw", "voxels.bin"))
        return (folder / "ct.raw").rename(folder / "voxels.bin")

    changed = block()
    changed.voxels[15, 15, 5] = 110
    file, new = write(block(), tmp_path / "in"), write(changed, tmp_path / "new")
    bright(tmp_path / "in", "-o", tmp_path / "out")
    status = file.stat()
    file.write_bytes(new.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    bright(tmp_path / "in", "-o", tmp_path / "out")
    assert volumes(tmp_path / "out") == [pytest.approx(TRUE[0] + VOXEL_ML)]


@pytest.mark.parametrize("end", ["Ctrl-C", "a closed pipe"])
def test_after_an_interruption_the_table_says_what_the_masks_hold(bright, server, tmp_path, end):
    def write(first):
        for number in range(40):
            save_nifti(block(first + number), tmp_path / f"in/p{number:02d}.nii")

    write(0)
    bright(tmp_path / "in/p[01]*", "-o", out := tmp_path / "out")
    write(1)
    call = [
        BIN / "monai-triton",
        "segment",
        tmp_path / "in",
        "-o",
        out,
        "--model=bright",
        "--url",
        server.grpc_url,
    ]
    with subprocess.Popen(
        call,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        for _ in range(3):
            process.stdout.readline()
        process.send_signal(signal.SIGINT) if end == "Ctrl-C" else process.stdout.close()
        assert "Traceback" not in process.stderr.read() and process.wait() != 0
    held = {f.name: nibabel.load(f).get_fdata().sum() for f in out.glob("*_mask.nii.gz")}
    assert {row["outputs"]: int(row["voxels"]) for row in rows(out)} == held
    assert held["p00_mask.nii.gz"] == block(1).spleen.sum() and len(held) < 40


class TestOneFile:
    def test_a_scan_is_never_replaced(self, bright, scans):
        noise = np.random.default_rng(0).integers(0, 200, block().voxels.shape, np.uint8)
        nibabel.save(nibabel.Nifti1Image(noise, AFFINE), scans / "mr.nii")
        shutil.copy(scans / "p2/IM0001", scans / "slice.dcm")
        before = snapshot(scans)
        for name in ("p0.nii.gz", "mr.nii", "slice.dcm"):
            assert "may be a scan" in bright("-o", scans / name, scans / "p2", status=1).stderr
        said = bright("-o", scans / "p1.nii.gz", scans / "p1.nii.gz", "--overwrite", status=1)
        assert "is an input" in said.stderr and snapshot(scans) == before

    @pytest.mark.parametrize("name", ["m.nii.gz", "m.seg.nrrd", "m.dcm"])
    def test_our_own_file_is_replaced(self, bright, scans, tmp_path, name):
        write_series(block(4, 12).voxels, AFFINE, scans / "p4")
        for scan in ("p2", "p2", "p4"):
            bright(scans / scan, "-o", tmp_path / "out" / name)
        kept = [] if name != "m.dcm" else ["m.dcm.~1~"]
        assert sorted(os.listdir(tmp_path / "out")) == [name, *kept]

    def test_a_label_map_on_its_grid_is_replaced_and_a_copy_kept(self, bright, scans, tmp_path):
        bright(scans / "p0.nii.gz", "-o", file := tmp_path / "m.nii.gz")
        edit_mask(file)
        edited = file.read_bytes()
        assert "is kept as" in bright(scans / "p0.nii.gz", "-o", file).stderr
        assert np.array_equal(nibabel.load(file).get_fdata(), block().spleen)
        assert Path(f"{file}.~1~").read_bytes() == edited
        edit_mask(file)
        bright(save_nifti(block(slices=9), tmp_path / "other.nii"), "-o", file, status=1)

    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [("m.seg.nrrd", b"spleen", b"Spleen"), ("m.nii", b"\0" * 40, b"\0" * 33 + b"my note")],
    )
    def test_a_change_to_the_header_alone_is_kept(self, bright, scans, tmp_path, name, old, new):
        bright(scans / "p0.nii.gz", "-o", file := tmp_path / name)
        file.write_bytes(edited := file.read_bytes().replace(old, new, 1))
        bright(scans / "p0.nii.gz", "-o", file)
        assert Path(f"{file}.~1~").read_bytes() == edited != file.read_bytes()
