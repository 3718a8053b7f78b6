"""Series for tests, written with pydicom; and what we write, read by other programs."""

import re

import numpy as np
import pydicom
from nibabel import Nifti1Image
from nibabel.processing import resample_from_to
from pydicom.uid import CTImageStorage, EnhancedMRImageStorage, ExplicitVRLittleEndian, generate_uid

from monai_triton_server.demo.phantom import Phantom, make_phantom
from tests.support import run, tool

LPS = np.diag([-1.0, -1, 1, 1])
# Along a row, down a column, and from one file to the next, in LPS.
POSES = {
    "supine": [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
    "prone": [(-1, 0, 0), (0, -1, 0), (0, 0, 1)],
    "feet first": [(-1, 0, 0), (0, 1, 0), (0, 0, 1)],
    "coronal": [(1, 0, 0), (0, 0, -1), (0, 1, 0)],
    "sagittal": [(0, 1, 0), (0, 0, -1), (1, 0, 0)],
    "tilted": [(1, 0, 0), (0, 0.9659258, -0.2588190), (0, 0, 1)],
}


def posed(pose, shape=(66, 60, 46), spacing_mm=(2.25, 2.5, 3.5), seed=0):
    """The phantom's left flank in one of the POSES. Only its spleen is bright enough for `bright`."""
    affine = np.eye(4)
    affine[:3, :3] = LPS[:3, :3] @ np.transpose(POSES[pose]) * spacing_mm
    affine[:3, 3] = (-85, -28, 20) - affine[:3, :3] @ (np.array(shape) - 1) / 2
    phantom = make_phantom(seed, shape, affine)
    voxels = np.where(phantom.spleen, 160, phantom.voxels.clip(max=-60)).astype(np.int16)
    return Phantom(voxels, phantom.spleen, affine)


def write_series(voxels, affine, folder, *, keep=None, change=None, prefix="", **attributes):
    """A file per slice, in a shuffled order of names. `change(dataset, k)` may edit each."""
    folder.mkdir(parents=True, exist_ok=True)
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    shared = {
        **{
            f"{name}UID": generate_uid()
            for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")
        },
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientName": "Müller^Jane",
        "PatientID": "SECRET123",
        "PatientBirthDate": "19700101",
        "PatientSex": "F",
        "StudyDate": "20240102",
        "StudyTime": "120000",
        "StudyID": "1",
        "AccessionNumber": "A1",
        "ReferringPhysicianName": "",
        "Manufacturer": "Test",
        "SeriesNumber": 2,
        "SeriesDescription": "Abdomen",
        "SliceThickness": f"{spacing[2]:.4f}",
        "PixelSpacing": [f"{spacing[1]:.6f}", f"{spacing[0]:.6f}"],
        "ImageOrientationPatient": [f"{c:.7f}" for c in (lps[:3, :2] / spacing[:2]).T.ravel()],
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    keep = list(range(voxels.shape[2]) if keep is None else keep)
    names = np.random.default_rng(0).permutation(len(keep))
    files = []
    for number, k in enumerate(keep):
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data((voxels[:, :, k].T + 1024).astype(np.int16), "MONOCHROME2", 16)
        dataset.InstanceNumber = number + 1
        dataset.ImagePositionPatient = [f"{mm:.5f}" for mm in (lps @ (0, 0, k, 1))[:3]]
        for keyword, value in (shared | attributes).items():
            setattr(dataset, keyword, value)
        if change:
            change(dataset, k)
        files.append(folder / f"{prefix}IM{names[number]:04d}")
        dataset.save_as(files[-1], enforce_file_format=True)
    return files


def on_grid(volume, affine, like, order=0):
    """`volume` at the voxels of `like`, by world position alone."""
    image = Nifti1Image(np.asarray(volume, np.float32), affine)
    return np.asarray(
        resample_from_to(
            image, (like.voxels.shape, like.affine), order=order, mode="nearest"
        ).dataobj
    )


def write_enhanced(file, frames, series_uid, number=1):
    """An enhanced MR with all in per-frame groups. `frames` are a phantom, a slice and a type."""

    def items(**attributes):
        item = pydicom.Dataset()
        item.update(attributes)
        return [item]

    dataset = items(
        SOPClassUID=EnhancedMRImageStorage,
        Modality="MR",
        PatientID="T1",
        InstanceNumber=number,
        SharedFunctionalGroupsSequence=items(),
        SeriesInstanceUID=series_uid,
        StudyInstanceUID=generate_uid(entropy_srcs=[series_uid, "study"]),
        FrameOfReferenceUID=generate_uid(entropy_srcs=[series_uid, "frame"]),
    )[0]
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    pixels = np.stack([phantom.voxels[:, :, k].T + 1024 for phantom, k, _ in frames])
    dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    dataset.PerFrameFunctionalGroupsSequence = [
        items(
            MRImageFrameTypeSequence=items(FrameType=["ORIGINAL", "PRIMARY", "DIXON", kind]),
            PlanePositionSequence=items(
                ImagePositionPatient=list((LPS @ phantom.affine @ (0, 0, k, 1))[:3])
            ),
            PlaneOrientationSequence=items(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
            PixelMeasuresSequence=items(PixelSpacing=[3, 4], SliceThickness=5),
            PixelValueTransformationSequence=items(RescaleSlope=1, RescaleIntercept=-1024),
        )[0]
        for phantom, k, kind in frames
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return dataset.SOPInstanceUID


def itk_volume(file):
    import SimpleITK as sitk  # not every test needs it

    image = sitk.ReadImage(file)
    lps = np.eye(4)
    lps[:3] = np.column_stack(
        [np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
    )
    return sitk.GetArrayFromImage(image).T, LPS @ lps


def seg_volume(file, like):
    """A SEG's frames, placed on the voxels of `like` by their patient coordinates alone."""
    seg = pydicom.dcmread(file)
    (shared,) = seg.SharedFunctionalGroupsSequence
    across, down = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    row_mm, column_mm = shared.PixelMeasuresSequence[0].PixelSpacing
    volume = np.zeros(like.voxels.shape, np.uint8)
    for groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        rows, columns = np.nonzero(frame)
        corner = np.array(groups.PlanePositionSequence[0].ImagePositionPatient, float)
        points = (
            corner
            + np.outer(rows * float(row_mm), down)
            + np.outer(columns * float(column_mm), across)
        )
        at = np.linalg.solve(LPS @ like.affine, np.column_stack([points, np.ones(len(points))]).T)[
            :3
        ]
        assert np.allclose(at, np.rint(at), atol=0.01)
        volume[tuple(np.rint(at).astype(int))] = 1
    return volume


def _read_seg(file):
    import highdicom

    return highdicom.seg.segread(file)


def assert_valid(file, mask=None, affine=None):
    """By dciodvfy; and a SEG gives highdicom this mask, if one is given."""
    said = run(tool("dciodvfy"), file, status=None).stderr
    assert any(kind in said for kind in ("Segmentation", "RTStructureSet", "ComprehensiveSR"))
    assert not [line for line in said.splitlines() if line.startswith("Error")], said
    numbers = [
        e.value for e in pydicom.dcmread(file).iterall() if e.VR == "DS" and e.value is not None
    ]
    assert all(
        len(str(n)) <= 16
        for value in numbers
        for n in (value if isinstance(value, pydicom.multival.MultiValue) else [value])
    )
    if mask is not None:
        volume = _read_seg(file).get_volume(combine_segments=True)
        assert volume.array.size == mask.size
        found = on_grid(volume.array, LPS @ volume.affine, Phantom(mask, None, affine))
        assert np.array_equal(found, mask)


def save_valid(result, folder):
    """The SEG and the RTSTRUCT of a result, both checked."""
    seg, structures = (result.save(folder / f"{f}.dcm", f)[0] for f in ("dicom-seg", "rtstruct"))
    assert_valid(structures)
    stack = result._scan.stack
    assert_valid(seg, result.mask if stack.regular else None, result.affine)
    if not stack.regular:  # such slices are no volume to highdicom, so it is asked for each
        uids = [found.uid for found in stack.slices]
        frames = _read_seg(seg).get_pixels_by_source_instance(uids, combine_segments=True)
        assert np.array_equal(frames, stack.to_slices(result.mask))
    return seg, structures


def sr_volumes(file, seg):
    """By the name of the SEG's segment that each refers to: its volume in ml, as DCMTK reads it."""
    assert_valid(file)
    dump, seg = run(tool("dsrdump"), "+Pl", "+Pu", "+Pt", file), pydicom.dcmread(seg)
    assert "TID 1500" in dump.stdout and not re.search(r"(?m)^[EF]:", dump.stderr)
    numbers = re.findall(rf'"Referenced Segment"\)=\(.*"{seg.SOPInstanceUID}",(\d+)', dump.stdout)
    volumes = re.findall(r'"Volume"\)="(.*?)" \(mL,UCUM', dump.stdout)
    names = {segment.SegmentNumber: segment.SegmentLabel for segment in seg.SegmentSequence}
    return {names[int(n)]: float(ml) for n, ml in zip(numbers, volumes, strict=True)}


def raw(keyword, value):
    """Sets an attribute's bytes, as pydicom itself would not."""

    def change(dataset, _):
        tag = pydicom.tag.Tag(keyword)
        padded = value + b" " * (len(value) % 2)
        vr = pydicom.datadict.dictionary_VR(tag)
        dataset[tag] = pydicom.dataelem.RawDataElement(tag, vr, len(padded), padded, 0, False, True)
        dataset.set_original_encoding(False, True, dataset._character_set)

    return change
