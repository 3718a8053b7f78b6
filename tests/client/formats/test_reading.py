"""One anatomy in every form, written by other software, is one anatomy in world space."""

import gzip
import shutil
import zipfile

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.uid import generate_uid

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton.finding.reading import read_scan
from monai_triton_server.demo.phantom import Phantom
from tests.support import codes, dice, run, save_nifti, tool
from tests.support.cohort import block
from tests.support.dicom import POSES, on_grid, posed, write_series
from tests.support.strategies import affines


def by_nibabel(
    name, kind=nibabel.Nifti1Image, dtype="<i2", forms="sq", unit=("mm", 1), extra_axis=False
):
    def write(phantom, folder):
        header = kind.header_class(endianness=dtype[0])
        voxels = phantom.voxels[..., None] if extra_axis else phantom.voxels
        image = kind(voxels.astype(np.float32), None, header)
        image.set_data_dtype(np.dtype(dtype))
        affine = np.diag([*[unit[1]] * 3, 1]) @ phantom.affine
        image.header["pixdim"][1:4] = nibabel.affines.voxel_sizes(affine)
        image.set_qform(
            affine if "q" in forms else np.diag([*image.header.get_zooms()[:3], 1]),
            int("q" in forms or "x" in forms),
        )
        image.set_sform(affine if "s" in forms else None, int("s" in forms))
        image.header.set_xyzt_units(unit[0])
        nibabel.save(image, folder / name)
        return folder / name

    return write


def by_itk(name, compressed=False):
    def write(phantom, folder):
        sitk.WriteImage(
            sitk.ReadImage(save_nifti(phantom, folder / "source.nii")), folder / name, compressed
        )
        return folder / name

    return write


def renamed(write, name):
    return lambda phantom, folder: write(phantom, folder).rename(folder / name)


def series(phantom, folder, **options):
    write_series(phantom.voxels, phantom.affine, folder / "ct", **options)
    return folder / "ct"


def by_dcmtk(*command):
    def write(phantom, folder):
        for file in list(series(phantom, folder).iterdir()):
            run(tool(command[0]), *command[1:], file, folder / "new")
            (folder / "new").replace(file)
        return folder / "ct"

    return write


def by_gdcm(phantom, folder):
    image = sitk.ReadImage(save_nifti(phantom, folder / "source.nii"), sitk.sitkInt16)
    writer, uid = sitk.ImageFileWriter(), generate_uid()
    writer.KeepOriginalImageUIDOn()
    (folder / "ct").mkdir()
    for k in range(image.GetDepth()):
        plane = image[:, :, k]
        position, cosines = (
            image.TransformIndexToPhysicalPoint((0, 0, k)),
            np.reshape(image.GetDirection(), (3, 3)).T[:2],
        )
        tags = {"0008|0060": "CT", "0020|000d": uid, "0020|000e": uid, "0020|0013": str(k)}
        tags |= {
            tag: "\\".join(f"{x:.6f}" for x in np.ravel(v))
            for tag, v in (("0020|0032", position), ("0020|0037", cosines))
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / "ct" / f"{k}.dcm"))
        writer.Execute(plane)
    return folder / "ct"


def by_dcm2niix(phantom, folder):
    run(tool("dcm2niix"), "-z", "y", "-f", "converted", "-o", folder, series(phantom, folder))
    return folder / "converted.nii.gz"


def enhanced(phantom, folder):
    slices = [pydicom.dcmread(file) for file in series(phantom, folder).iterdir()]
    highdicom.legacy.LegacyConvertedEnhancedCTImage(
        slices, generate_uid(), 3, generate_uid(), 1
    ).save_as(folder / "all")
    return folder / "all"


def rescaled(slope_of):
    def change(dataset, k):
        hu = dataset.pixel_array - 1024
        del dataset.RescaleSlope, dataset.RescaleIntercept
        if slope_of:
            dataset.RescaleSlope, dataset.RescaleIntercept = slope_of(k), -1100 - k
            hu = ((hu + 1100 + k) / slope_of(k)).astype(np.uint16)
        dataset.set_pixel_data(hu, "MONOCHROME2", 16)

    return lambda phantom, folder: series(phantom, folder, change=change)


def cluttered(phantom, folder):
    """As a PACS exports it: nested, beside a scout, a dose report and an operating system's litter."""
    study, place = generate_uid(), folder / "export/DICOM/ST0"
    files = write_series(phantom.voxels, phantom.affine, place / "SE2", StudyInstanceUID=study)
    (place / "more").mkdir()
    for file in files[::3]:
        file.rename(place / "more" / file.name)
    scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "StudyInstanceUID": study}
    write_series(
        phantom.voxels[:20], np.eye(4), place / "SE2", keep=[0, 1], prefix="scout", **scout
    )
    write_series(
        phantom.voxels,
        np.eye(4),
        place / "SE9",
        keep=[0],
        change=lambda d, _: delattr(d, "ImagePositionPatient"),
    )
    for name in (
        ".DS_Store",
        "__MACOSX/._IM0001.dcm",
        "DICOM/ST0/SE2/._IM0001.dcm",
        "README.txt",
        "DICOMDIR",
    ):
        (folder / "export" / name).parent.mkdir(exist_ok=True)
        (folder / "export" / name).write_bytes(b"\0\5\26\7litter")
    return folder / "export"


def zipped(phantom, folder):
    return shutil.make_archive(folder / "export", "zip", cluttered(phantom, folder))


def img_half(phantom, folder):
    by_nibabel("scan.hdr", nibabel.Nifti1Pair)(phantom, folder).rename(folder / "SCAN.HDR")
    return (folder / "scan.img").rename(folder / "SCAN.IMG")


FORMS = {
    "nifti-1": by_nibabel("scan.nii"),
    "nifti-2, gzipped": by_nibabel("scan.nii.gz", nibabel.Nifti2Image, "<f8"),
    "gzipped, misnamed": renamed(by_nibabel("scan.nii.gz"), "SCAN.NII"),
    "pair": by_nibabel("scan.hdr.gz", nibabel.Nifti1Pair),
    "pair by its image": img_half,
    "big-endian": by_nibabel("scan.nii", dtype=">f4"),
    "scl_slope": by_nibabel("scan.nii", dtype=">u2"),
    "qform only": by_nibabel("scan.nii", forms="q"),
    "sform only": by_nibabel("scan.nii", forms="s"),
    "forms at odds": by_nibabel("scan.nii", forms="sx"),
    "metres": by_nibabel("scan.nii", unit=("meter", 1e-3)),
    "microns": by_nibabel("scan.nii", unit=("micron", 1e3)),
    "fourth axis": by_nibabel("scan.nii", extra_axis=True),
    "nrrd": by_itk("scan.nrrd", compressed=True),
    "nrrd, misnamed": renamed(by_itk("scan.nrrd"), "scan.dat"),
    "detached nrrd": by_itk("scan.nhdr"),
    "metaimage": by_itk("scan.mha", compressed=True),
    "metaimage, upper case": renamed(by_itk("scan.mha"), "SCAN.MHA"),
    "detached metaimage": by_itk("scan.mhd"),
    "dicom": series,
    "one file of a series": lambda phantom, folder: series(phantom, folder) / "IM0003",
    "gdcm": by_gdcm,
    "dcm2niix": by_dcm2niix,
    "enhanced": enhanced,
    "no rescale": rescaled(None),
    "rescale per slice": rescaled(lambda k: (0.5, 0.25, 1)[k % 3]),
    "pacs export": cluttered,
    "zip": zipped,
    "jpeg lossless": by_dcmtk("dcmcjpeg"),
    "jpeg-ls": by_dcmtk("dcmcjpls"),
    "rle": by_dcmtk("dcmcrle"),
    "deflated": by_dcmtk("dcmconv", "+td"),
    "big-endian dicom": by_dcmtk("dcmconv", "+tb"),
    "no preamble": by_dcmtk("dcmconv", "+ti", "--write-dataset"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_mask_in_world_space(bright_client, tmp_path, form):
    scan = block()
    result = bright_client.segment(FORMS[form](scan, tmp_path))
    result.save(tmp_path / "mask.nii.gz")
    saved = nibabel.load(tmp_path / "mask.nii.gz")
    in_mm = np.diag(
        [*[{"meter": 1e3, "micron": 1e-3}.get(saved.header.get_xyzt_units()[0], 1)] * 3, 1]
    )
    mask = on_grid(saved.get_fdata().squeeze(), in_mm @ saved.affine, scan)
    assert np.array_equal(mask, scan.spleen)
    assert result.report["labels"][0]["mean_intensity"] == pytest.approx(110, abs=0.05)
    assert codes(result.report) == ({"sform_qform_differ"} if "odds" in form else set())


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    affine=affines(),
    shape=st.tuples(*[st.integers(3, 8)] * 3),
    form=st.sampled_from(["qform only", "nrrd", "metaimage", "dicom", "gdcm", "enhanced", "zip"]),
)
def test_any_geometry_is_read_with_each_voxel_in_its_place(tmp_path_factory, affine, shape, form):
    phantom = Phantom(np.arange(np.prod(shape), dtype=np.int16).reshape(shape), None, affine)
    scan = read_scan(FORMS[form](phantom, tmp_path_factory.mktemp("form")))
    assert np.allclose(
        on_grid(scan.voxels, scan.affine, phantom, order=1), phantom.voxels, atol=0.2
    )


@pytest.mark.parametrize("pose", POSES)
def test_the_spleen_is_found_in_every_pose(bright_client, tmp_path, pose):
    phantom = posed(pose)
    result = bright_client.segment(series(phantom, tmp_path))
    assert dice(on_grid(result.mask, result.affine, phantom), phantom.spleen) > 0.94
    assert ("resampled_grid" in codes(result.report)) == (pose == "tilted")


@pytest.mark.parametrize(("pose", "ending"), [("supine", ".nii.gz"), ("tilted", ".nrrd")])
def test_uneven_slices_lie_at_their_true_positions(bright_client, tmp_path, pose, ending):
    phantom = posed(pose, (66, 60, 80), (2.25, 2.5, 2.0))
    result = bright_client.segment(series(phantom, tmp_path, keep=[*range(40), *range(40, 80, 3)]))
    mask, beside = (sitk.ReadImage(file) for file in result.save(tmp_path / f"mask{ending}"))
    assert (mask.GetSize(), mask.GetOrigin(), mask.GetDirection()) == (
        beside.GetSize(),
        beside.GetOrigin(),
        beside.GetDirection(),
    )
    volume_ml = sitk.GetArrayFromImage(mask).sum() * np.prod(mask.GetSpacing()) / 1000
    assert volume_ml == pytest.approx(result.report["labels"][0]["volume_ml"], rel=1e-4)
    assert dice(on_grid(result.mask, result.affine, phantom), phantom.spleen) > 0.94


def test_rounded_positions_are_an_even_series(tmp_path):
    def rounded(dataset, _):
        dataset.ImagePositionPatient = [f"{mm:.1f}" for mm in dataset.ImagePositionPatient]

    scan = read_scan(
        series(posed("supine", (8, 9, 30), (0.7, 0.7, 0.625)), tmp_path, change=rounded)
    )
    assert scan.shape == (8, 9, 30) and not scan.warnings


def test_padding_that_would_pass_for_bone_becomes_air(flank, tmp_path):
    def pad(dataset, _):
        pixels = dataset.pixel_array.clip(0).astype(np.uint16)
        pixels[:2] = 63536
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.add_new("PixelPaddingValue", "US", 63536)

    voxels = read_scan(series(flank, tmp_path, change=pad)).voxels
    assert (voxels[:, :2] == -1000).all() and np.array_equal(
        voxels[:, 2:], flank.voxels[:, 2:].clip(-1024)
    )


def test_a_copy_of_a_slice_is_passed_over_and_named(flank, tmp_path):
    folder = series(flank, tmp_path)
    shutil.copy(folder / "IM0001", folder / "IM0001 (2)")
    scan = read_scan(folder)
    assert np.array_equal(scan.voxels, flank.voxels)
    assert "duplicates" in scan.warnings[0]["message"]


@pytest.mark.parametrize("size", [0, 100, 140, 500, -500])
@pytest.mark.parametrize("index", [0, 7])
def test_a_truncated_slice_is_named(tmp_path, size, index):
    file = write_series(block().voxels, block().affine, tmp_path)[index]
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(ScanError, match=rf"{file.name}.*(truncated|empty)"):
        read_scan(tmp_path)


def test_gaps_and_duplicates_are_named(flank, tmp_path):
    files = write_series(flank.voxels, flank.affine, tmp_path / "gap")
    files[5].unlink()
    with pytest.raises(
        ScanError, match=rf"missing.* -42\.00 mm \({files[4].name}\) and -34\.00 mm"
    ):
        read_scan(tmp_path / "gap")
    write_series(flank.voxels, flank.affine, tmp_path / "twice", keep=[0, 1, 2, 2, 3])
    with pytest.raises(ScanError, match=r"duplicate slice positions at -50\.00 mm"):
        read_scan(tmp_path / "twice")


@pytest.mark.parametrize(
    "form",
    [
        "nifti-1",
        "nifti-2, gzipped",
        "nrrd",
        "nrrd, misnamed",
        "metaimage",
        "metaimage, upper case",
        "zip",
        "enhanced",
    ],
)
def test_a_truncated_file_gets_one_line_with_its_name(flank, tmp_path, capfd, form):
    file = tmp_path / FORMS[form](flank, tmp_path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    capfd.readouterr()  # the writer's remarks
    with pytest.raises(ScanError, match=rf"^{tmp_path}.*{file.name}: [^\n]*truncated[^\n]*$"):
        read_scan(file)
    assert capfd.readouterr() == ("", "")


def test_what_is_no_scan_or_claims_too_much_is_refused(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("slice", bytes(2**21))
    nibabel.save(nibabel.AnalyzeImage(np.zeros((4, 4, 4), np.int16), None), tmp_path / "old.hdr")
    nibabel.save(nibabel.Nifti1Image(np.zeros((4, 4), np.int16), np.eye(4)), tmp_path / "flat.nii")
    cases = {
        "empty.nii": (b"", "empty"),
        "text.nii.gz": (b"hello", "not an image"),
        "huge.nii.gz": (gzip.compress(header.binaryblock + bytes(4)), "max_input_voxels"),
        "huge.nrrd": (
            b"NRRD0004\ntype: short\ndimension: 3\nsizes: 9999 9999 9999\nendian: little\nencoding: raw\n\n",
            "max_input_voxels",
        ),
        "bomb.zip": (None, "max_file_bytes"),
        "old.hdr": (None, "Analyze"),
        "flat.nii": (None, "2-D"),
        "absent.nii": (None, "No such file"),
    }
    for name, (content, cause) in cases.items():
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(ScanError, match=f"{name}: .*{cause}"):
            read_scan(tmp_path / name, limits=Limits(max_file_bytes=2**20))
