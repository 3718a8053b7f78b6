"""The meshes of `measure --format stl -o FOLDER`, from the writer that `segment` uses."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import numpy as np
from nibabel.affines import from_matvec

from monai_triton.cohort.measuring.cases import CaseMask, MaskLabel
from monai_triton.core.errors import OutputError
from monai_triton.core.report import CardLabel
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.meshes import stl_files
from monai_triton.formats.outputs.per_label import names_of_files


def meshes_of(
    mask: CaseMask, chosen: Sequence[MaskLabel], pool: Executor
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of a file for each of the chosen labels that has voxels."""
    grid = mask.grid
    if not grid or grid.picture or 1 in grid.shape:
        raise OutputError("stl needs a 3-D scan with a voxel size")
    cards = [CardLabel(value=n, name=label.name, channel=0) for n, label in enumerate(mask.labels)]
    names = dict(zip(mask.labels, names_of_files(cards, ours.MESH_SUFFIX), strict=True))

    def encode(label: MaskLabel) -> tuple[str, bytes]:
        assert label.runs
        to_box = from_matvec(np.eye(3), [side.start for side in label.runs.summary.box])
        card = CardLabel(value=1, name=label.name, channel=0)
        (content,) = stl_files(label.runs.painted(), [card], grid.affine @ to_box)
        assert content
        return ours.label_path(mask.record.name, names[label]), content

    return pool.map(encode, [label for label in chosen if label.runs])
