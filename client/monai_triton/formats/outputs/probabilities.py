"""The file of a result's probabilities: a float32 NIfTI with the mask's grid and header."""

import json
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from monai_triton.core.errors import OutputError
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.outputs import ours


def encode_probabilities(
    path: Path, probabilities: NDArray[Any], scan: Scan, report: SegmentationReport
) -> bytes:
    """Encode an array of label, X, Y, Z. One label makes a 3-D file; a comment names the labels."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise OutputError(f"{path}: probabilities are written as NIfTI; name it .nii.gz or .nii")
    content = ours.signed(
        nifti.encode(
            probabilities[0] if len(probabilities) == 1 else probabilities,
            scan,
            packed=False,
            comment=json.dumps({"labels": [entry["name"] for entry in report["labels"]]}),
            description=ours.unsigned("probabilities"),
        )
    )
    return nifti.pack(content) if path.name.lower().endswith(".gz") else content
