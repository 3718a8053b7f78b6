"""A smooth, closed surface for each label, as a binary STL file in the patient's coordinates.

Marching cubes puts one vertex between each voxel of a label and each neighbour outside it.
Smoothing only slides a vertex along that line. So a surface stays closed, no two vertices meet,
and the centre of every voxel stays on its own side.
"""

import struct
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray

from monai_triton.core.card import CardLabel
from monai_triton.core.errors import OutputError
from monai_triton.core.geometry import RAS_TO_LPS, Affine
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.extras import needs_extra
from monai_triton.formats.outputs import ours, per_label

_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])
_CLEARANCE = 0.05  # between a vertex and a voxel's centre, in voxels
_MOST_BLUR = 3.0  # in voxels
_LEVEL_ROUNDS, _VOLUME_ROUNDS = 20, 20
_VOLUME_TOLERANCE = 0.001


def mesh_names(report: SegmentationReport) -> list[str]:
    """Return the file names of the labels that have voxels."""
    named = zip(_file_names(report), report["labels"], strict=True)
    return [name for name, entry in named if entry["voxels"]]


def _file_names(report: SegmentationReport) -> list[str]:
    return per_label.file_names(report, ours.MESH_SUFFIX)


def encode_meshes(
    mask: NDArray[Any], scan: Scan, report: SegmentationReport, skip: Container[str] = ()
) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and content for each label that has voxels, but for the names in `skip`."""
    if scan.affine is None or scan.picture or scan.flat:
        raise OutputError(f"{scan.name} is no 3-D scan with a voxel size, and stl needs one")
    named = zip(_file_names(report), report["labels"], strict=True)
    names = {name: entry for name, entry in named if name not in skip}
    for name, content in zip(names, stl_files(mask, [*names.values()], scan.affine), strict=True):
        if content:
            yield name, content


def stl_files(
    mask: NDArray[Any], labels: Sequence[CardLabel], affine: Affine
) -> Iterator[bytes | None]:
    """Yield each label's STL file, or None for an empty label. `affine` leads to RAS+ millimetres."""
    from scipy import ndimage  # it is slow to import

    channels = mask if mask.ndim == 4 else mask[None]
    # The transpose has the order in memory, and so is quicker.
    boxes = {c: ndimage.find_objects(channels[c].T) for c in {e["channel"] for e in labels}}
    for label in labels:
        value, found = label["value"], boxes[label["channel"]]
        if value > len(found) or not (box := found[value - 1]):
            yield None
            continue
        inside = channels[label["channel"]][box[::-1]] == value
        vertices, faces = _surface(inside, voxel_sizes(affine))
        yield _encode(vertices + [side.start for side in box[::-1]], faces, RAS_TO_LPS @ affine)


def _surface(inside: NDArray[np.bool_], spacing_mm: _Floats) -> tuple[_Floats, _Indices]:
    """Return vertices as voxel indices, and triangles that are anticlockwise from outside."""
    from scipy import ndimage, sparse

    with needs_extra("mesh", "Writing STL"):
        from skimage.measure import marching_cubes

    field = np.pad(inside, 1).astype(np.float32, order="C")  # the margin closes what is cut off
    # Lewiner's method would add vertices within the cubes, and let four triangles share an edge.
    middles, faces, *_ = marching_cubes(field, 0.5, method="lorensen", gradient_direction="ascent")
    below, above = np.floor(middles).astype(np.intp), np.ceil(middles).astype(np.intp)
    starts = np.where(field[tuple(below.T)][:, None] > 0, below, above)
    steps = below + above - 2 * starts  # from the voxel inside to the one outside
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    neighbours = sparse.csr_array((np.ones(faces.size), edges))

    blur = np.clip(0.5 * spacing_mm.max() / spacing_mm, 1, _MOST_BLUR)  # thick slices need more
    ndimage.gaussian_filter(field, blur, output=field, mode="constant")
    shares = _crossings(field[tuple(starts.T)], field[tuple((starts + steps).T)], neighbours)
    return _with_true_volumes(starts, steps, shares, faces, neighbours) - 1, faces


def _crossings(within: NDArray[Any], without: NDArray[Any], neighbours: Any) -> _Floats:
    """Return how far along each step the blurred mask falls to its mean on the surface nearby.

    A fixed level of one half would shrink whatever is curved, and erase whatever is thin.
    """
    level, counts = (within + without) / 2, neighbours.sum(axis=1)
    for _ in range(_LEVEL_ROUNDS):
        level = (level + neighbours @ level) / (1 + counts)
    return np.asarray((within - level) / np.maximum(within - without, 1e-6))


def _with_true_volumes(
    starts: _Indices, steps: _Indices, shares: _Floats, faces: _Indices, neighbours: Any
) -> _Floats:
    """Return the vertices, moved in or out until each separate surface has its voxels' volume."""
    from scipy.sparse.csgraph import connected_components

    _, surfaces = connected_components(neighbours, directed=False)
    # Each vertex stands for one face of a voxel. A cavity's volume comes out negative.
    wanted = np.bincount(surfaces, steps[:, 0] * (starts[:, 0] + steps[:, 0] / 2))
    for _ in range(_VOLUME_ROUNDS):
        shares = shares.clip(_CLEARANCE, 1 - _CLEARANCE)
        vertices = starts + steps * shares[:, None]
        first, second, third = (vertices[corner] for corner in faces.T)
        prisms = _normals(first, second, third)[:, 0] * (first + second + third)[:, 0] / 6
        lacking = wanted - np.bincount(surfaces[faces[:, 0]], prisms)
        if (abs(lacking) <= _VOLUME_TOLERANCE * abs(wanted)).all():
            break
        shares = shares + (lacking / np.bincount(surfaces))[surfaces]
    return np.asarray(vertices, np.float64)


def _normals(first: _Floats, second: _Floats, third: _Floats) -> _Floats:
    """Return the triangles' normals, each twice as long as its triangle is large."""
    return np.cross(second - first, third - first)


def _encode(vertices: _Floats, faces: _Indices, to_lps: Affine) -> bytes:
    points = apply_affine(to_lps, vertices)
    if 4 * np.spacing(np.float32(abs(points).max())) > _CLEARANCE * voxel_sizes(to_lps).min():
        raise OutputError("the voxels are too small for stl, so far from the scan's origin")
    if np.linalg.det(to_lps) < 0:  # a mirror turns each triangle inside out
        faces = faces[:, ::-1]
    triangles = np.zeros(len(faces), _TRIANGLE)
    triangles["corners"] = points.astype(np.float32)[faces]
    normals = _normals(*(points[corner] for corner in faces.T))
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    header = f"{ours.unsigned('mesh')} UNITS=mm SPACE=LPS".encode().ljust(80)  # for 3D Slicer
    return ours.signed(header + struct.pack("<I", len(faces)) + triangles.tobytes())
