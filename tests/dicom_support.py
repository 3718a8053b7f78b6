"""CT series for tests, written with pydicom."""

import numpy as np
import pydicom
from nibabel import Nifti1Image
from nibabel.processing import resample_from_to
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from monai_triton_server.demo.phantom import make_phantom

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
    """The phantom's left flank, scanned in one of the POSES."""
    affine = np.eye(4)
    affine[:3, :3] = LPS[:3, :3] @ np.transpose(POSES[pose]) * spacing_mm
    affine[:3, 3] = (-85, -28, 20) - affine[:3, :3] @ (np.array(shape) - 1) / 2
    return make_phantom(seed, shape, affine)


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
