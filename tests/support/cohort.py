"""Small scans whose right mask is known to the voxel, and the command run in this process."""

import csv
from dataclasses import dataclass

import nibabel
import numpy as np
from pydicom.uid import generate_uid
from typer.testing import CliRunner

from monai_triton import MonaiTritonError
from monai_triton.cli import app
from monai_triton_server.demo.phantom import Phantom
from tests.support.dicom import write_series

AFFINE = nibabel.affines.from_matvec(np.diag([-4.0, -3, 5]), (40, 30, -20))
VOXEL_ML = 0.06


def block(seed=0, slices=20, affine=AFFINE):
    """Air, a body, and a bright box that the model `bright` finds. Each seed has its own volume."""
    voxels = np.full((24, 22, slices), -1000, np.int16)
    voxels[2:-2, 2:-2] = -60 - np.arange(slices)
    voxels[4 : 9 + seed % 11, 5 : 12 + seed // 11, 3 : slices - 4] = 110 + seed
    return Phantom(voxels, voxels > 50, affine)


def volume_ml(phantom):
    return round(phantom.spleen.sum() * VOXEL_ML, 4)


TRUE = [volume_ml(block(seed)) for seed in range(3)]  # of the fixture `scans`


@dataclass
class Said:
    stdout: str
    stderr: str


def command(*arguments, status=0):
    """`monai-triton`, without the second that a process takes to start."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    said = Said(result.stdout, result.stderr)
    if isinstance(result.exception, MonaiTritonError):
        said.stderr += f"error: {result.exception}\n"
    elif result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert status is None or result.exit_code == status, said.stdout + said.stderr
    return said


def rows(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def save_rows(folder, table, encoding="utf-8", **dialect):
    with (folder / "results.csv").open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, table[0], **dialect)
        writer.writeheader()
        writer.writerows(table)


def volumes(folder):
    return sorted(float(row["volume_ml"]) for row in rows(folder) if row["volume_ml"])


def edit_mask(file, at=np.s_[16:20, 14:18, 8:10], value=1):
    """As a viewer saves it. Gives the new voxels."""
    image = nibabel.load(file)
    voxels = np.asarray(image.dataobj).astype(np.int16)
    voxels[at] = value
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), file)
    return voxels


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def masks(out):
    return {
        f.name: f.read_bytes() for f in out.iterdir() if f.name.endswith((".gz", ".nrrd", ".dcm"))
    }


def study(folder, phantom, description="Portal venous"):
    """Three series: thin slices, thick slices, and a scout."""
    shared = {"StudyInstanceUID": generate_uid()}
    write_series(
        phantom.voxels, phantom.affine, folder / "thin", SeriesDescription=description, **shared
    )
    thick = phantom.affine * (1, 1, 3, 1)
    write_series(
        phantom.voxels[:, :, ::3],
        thick,
        folder / "thick",
        SeriesDescription="Native",
        SeriesNumber=3,
        **shared,
    )
    write_series(
        phantom.voxels,
        thick,
        folder / "scout",
        keep=[0],
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
        **shared,
    )
