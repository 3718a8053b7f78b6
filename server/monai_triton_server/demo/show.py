"""The offline demo: a phantom through a real server, scored against its known truth."""

from pathlib import Path

from monai_triton import Client
from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.scan import Scan
from monai_triton.core.summary import summary
from monai_triton.formats import nifti
from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.engine.mask.agreement import dice

_MIN_DICE = 0.9


def segment_phantom(url: str, out: Path) -> None:
    """Write the scan, its mask and a preview to `out`. Raise if the mask is poor."""
    phantom = make_phantom()
    file, mask = out / "phantom.nii.gz", out / "phantom_mask.nii.gz"
    scan, preview = Scan(phantom.voxels, phantom.affine), out / "phantom_preview.png"
    atomic.write_bytes(file, nifti.encode(phantom.voxels, scan, packed=True))
    with Client(url) as client:
        result = client.segment(file)
    result.save(mask)
    result.save_preview(preview)
    score, report = dice(result.mask, phantom.spleen), result.report
    print(
        f"{summary(report)}, in {report['seconds']['total']:.2f} s on {report['device']} through {report['transport']}"
    )
    print(f"Dice against the phantom's truth: {score:.3f} (the demo network is not for real scans)")
    print(f"scan:    {file}\nmask:    {mask}\npreview: {preview}")
    if not score >= _MIN_DICE:
        raise MonaiTritonError(
            f"the Dice should be {_MIN_DICE} or more; run `monai-triton-server doctor`"
        )
