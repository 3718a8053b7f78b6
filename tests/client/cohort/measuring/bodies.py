"""Scans with labels of known size, on any grid."""

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

from tests.support.study import read_table

SPACING_MM = (0.8, 1.1, 2.5)
STRAIGHT = nibabel.affines.from_matvec(np.diag(SPACING_MM), (-20, 15, 100))
OBLIQUE = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", (14, -9, 31), degrees=True).as_matrix() * SPACING_MM, (-20, 15, 100)
)
NAMES = {1: "muscle", 2: "vertebrae_L3", 3: "lesion", 4: "absent"}
LESION_VOXELS = [60, 16, 1]


def body(seed=0):
    """A noisy CT with air around it, and its labels. The vertebra's middle is at slice 9."""
    draw, shape = np.random.default_rng(seed), (44, 36, 20)
    ct = np.full(shape, -1000, np.int16)
    ct[2:-2, 2:-2] = draw.normal(20, 70, (40, 32, 20)) + 3 * np.arange(20)
    x, y, z = np.indices(shape)
    labels = np.zeros(shape, np.uint8)
    labels[((x - 14 - z / 4) / 9) ** 2 + ((y - 13) / 7) ** 2 + ((z - 9) / 7.5) ** 2 < 1] = 1
    labels[30:37, 6:12, 7:12] = 2
    labels[6:11, 25:29, 3:6] = 3
    labels[30:32, 26:28, 3:5] = labels[32:34, 28:30, 5:7] = 3  # they share only a corner
    labels[20, 30, 15] = 3
    return ct, labels


def save(voxels, file, affine=STRAIGHT, names=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, affine)
    if names:
        table = "".join(f'<Label Key="{value}">{name}</Label>' for value, name in names.items())
        xml = f"<CaretExtension><VolumeInformation>{table}</VolumeInformation></CaretExtension>"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, xml.encode()))
    nibabel.save(image, file)
    return file


def by_label(file):
    return {row["label"]: row for row in read_table(file)}
