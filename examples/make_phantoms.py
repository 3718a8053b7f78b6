"""Write the tutorial's data into a new folder: `python examples/make_phantoms.py FOLDER`.

The folder gets four synthetic CTs, the true spleen of each, and a manifest that lists them.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

from monai_triton_server.demo.phantom import centred_affine, make_phantom

SHAPE, SPACING_MM = (176, 140, 36), (2.0, 2.0, 4.0)
# Each case's site, and how far up the body its scan is centred, in mm. The scan of 003 ends too low.
CASES = {"001": ("Bern", 20), "002": ("Bern", 20), "003": ("Basel", -40), "004": ("Basel", 20)}


def main(folder: Path) -> None:
    """Refuses a folder that exists, so that no file is replaced."""
    if folder.exists():
        sys.exit(f"{folder} exists already; name a new folder")
    (folder / "scans").mkdir(parents=True)
    (folder / "references").mkdir()
    lines = ["case,image,reference,site"]
    for case, (site, height_mm) in CASES.items():
        affine = centred_affine(SHAPE, SPACING_MM, (0, 0, height_mm))
        phantom = make_phantom(int(case), SHAPE, affine)
        scan, reference = f"scans/{case}.nii.gz", f"references/{case}.nii.gz"
        nibabel.save(nibabel.Nifti1Image(phantom.voxels, affine), folder / scan)
        spleen = phantom.spleen.astype(np.uint8)
        nibabel.save(nibabel.Nifti1Image(spleen, affine), folder / reference)
        lines.append(f"{case},{scan},{reference},{site}")
    (folder / "cases.csv").write_text("\n".join(lines) + "\n")
    print(f"Wrote {len(CASES)} scans, their references and cases.csv to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
