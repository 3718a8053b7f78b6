"""A finished cohort, run again: the kernel counts the bytes that it reads."""

import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.serve import Serve
from benchmarks.soak import require
from benchmarks.soak.refusals import ct_slice
from monai_triton_server.demo.phantom import centred_affine, make_phantom

# Imports come first, since reading them is not reading scans.
_COUNTING = """
import atexit, sys, jinja2, psutil
import monai_triton.cli, monai_triton.cli.segmenting, monai_triton.formats.dicom.reading.header
import monai_triton.rpc.protocols._grpc
read = lambda: psutil.Process().io_counters().read_chars
before = read()
atexit.register(lambda: print(read() - before, file=sys.stderr))
monai_triton.cli.main()
"""
_PIXELS = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "BitsStored": 16}


def rerun(server: Serve, work: Path) -> str:
    """How much of the scans a second run reads."""
    scans, shape = work / "rerun/scans", (512, 512, 24)
    (scans / "series").mkdir(parents=True)
    phantom = make_phantom(0, shape, centred_affine(shape, (0.4, 0.4, 1)))
    nibabel.save(nibabel.Nifti1Image(phantom.voxels, phantom.affine), scans / "ct.nii")
    for k in range(shape[2]):
        pixels = {"Rows": 512, "Columns": 512, "PixelSpacing": [0.4, 0.4], "PixelRepresentation": 1}
        content = phantom.voxels[:, :, k].T.astype(np.int16).tobytes()
        (scans / f"series/{k}").write_bytes(ct_slice(1, k, PixelData=content, **pixels, **_PIXELS))
    call = ["segment", scans, "-o", work / "rerun/out", "--url", server.grpc_url, "--mode=fast"]

    def bytes_read() -> int:
        done = subprocess.run(
            [sys.executable, "-c", _COUNTING, *map(str, call)], capture_output=True, text=True
        )
        require(done.returncode == 0, f"the cohort is segmented: {done.stderr}")
        return int(done.stderr.split()[-1])

    first, second = bytes_read(), bytes_read()
    size = sum(file.stat().st_size for file in scans.rglob("*") if file.is_file())
    require(first > size > 4 * second, f"a rerun reads headers alone, not {second:,} bytes")
    return (
        f"Of a NIfTI and a DICOM series with {size / 1e6:.1f} MB, the first run read "
        f"{first / 1e6:.1f} MB and the second {second / 1e6:.1f} MB: headers, masks and records."
    )
