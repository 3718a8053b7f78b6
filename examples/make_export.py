"""Write the data of the guide to a study into a new folder: `python examples/make_export.py FOLDER`.

The folder gets a hospital's DICOM export of four imaginary patients, each with two visits of two
series, and a table of clinical data with a row for each visit.
"""

import sys
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from monai_triton_server.demo.phantom import Phantom, centred_affine, make_phantom

# Each patient's name and arm, and the size of the spleen at the second visit, beside 1 at the first.
PATIENTS = {
    "00417": ("ADLER^RUTH", "treated", 0.88),
    "00562": ("BRUNNER^OMAR", "treated", 0.91),
    "00738": ("CONTI^LEA", "control", 1.0),
    "00903": ("DUBOIS^IVAN", "control", 1.03),
}
VISIT_MONTHS = ("202403", "202409")
SERIES = {2: ("Native", 12, 12.0), 3: ("Portal venous", 36, 4.0)}  # slices, and their mm
ROWS, COLUMNS, PIXEL_MM = 140, 176, 2.0
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])


def write_series(phantom: Phantom, folder: Path, attributes: dict[str, object]) -> None:
    """Write a file for each slice of a phantom whose grid is LPS."""
    folder.mkdir(parents=True)
    for index in range(phantom.voxels.shape[2]):
        image = pydicom.Dataset()
        image.file_meta = pydicom.FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        for keyword, value in attributes.items():
            setattr(image, keyword, value)
        image.SOPClassUID, image.Modality = CTImageStorage, "CT"
        image.ImageType, image.InstanceNumber = ["ORIGINAL", "PRIMARY", "AXIAL"], index + 1
        image.ImageOrientationPatient, image.PixelSpacing = [1, 0, 0, 0, 1, 0], [PIXEL_MM] * 2
        image.ImagePositionPatient = list((RAS_TO_LPS @ phantom.affine @ (0, 0, index, 1))[:3])
        image.RescaleSlope, image.RescaleIntercept = 1, 0
        image.set_pixel_data(phantom.voxels[:, :, index].T, "MONOCHROME2", 16)
        image.save_as(folder / f"IM{index:04d}", enforce_file_format=True)


def write_visit(folder: Path, body: int, spleen_scale: float, study: dict[str, object]) -> None:
    """Write the series of one examination."""
    for number, (description, slices, thickness_mm) in SERIES.items():
        shape = (COLUMNS, ROWS, slices)
        affine = centred_affine(shape, (-PIXEL_MM, -PIXEL_MM, thickness_mm), (0, 0, 20))
        series = {
            "StudyInstanceUID": generate_uid(entropy_srcs=[str(study)]),
            "FrameOfReferenceUID": generate_uid(entropy_srcs=[str(study), "frame"]),
            "SeriesInstanceUID": generate_uid(entropy_srcs=[str(study), description]),
            "SeriesNumber": number,
            "SeriesDescription": description,
            "SliceThickness": thickness_mm,
        }
        phantom = make_phantom(body, shape, affine, spleen_scale)
        write_series(phantom, folder / f"SE{number}", {**study, **series})


def main(folder: Path) -> None:
    """Refuses a folder that exists, so that no file is replaced."""
    if folder.exists():
        sys.exit(f"{folder} exists already; name a new folder")
    lines = ["accession_number,arm,month,platelets"]
    for body, (patient_id, (name, arm, later_scale)) in enumerate(PATIENTS.items(), 1):
        for visit, scale in enumerate((1.0, later_scale)):
            date, accession = f"{VISIT_MONTHS[visit]}{10 + body}", f"A{7000 + 100 * visit + body}"
            study: dict[str, object] = {
                "PatientName": name,
                "PatientID": patient_id,
                "StudyDate": date,
                "AccessionNumber": accession,
            }
            write_visit(folder / "export" / name.replace("^", "_") / date, body, scale, study)
            lines.append(f"{accession},{arm},{6 * visit},{round((100 + 9 * body) / scale**3)}")
    (folder / "clinical.csv").write_text("\n".join(lines) + "\n")
    print(f"Wrote an export with {len(lines) - 1} examinations, and clinical.csv, to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
