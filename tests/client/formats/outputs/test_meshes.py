"""Meshes, read back by trimesh and placed on their masks by SimpleITK."""

import io
import itertools
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import trimesh
from scipy.spatial.transform import Rotation

from monai_triton import MonaiTritonError, OutputError
from monai_triton.core.scan import Scan
from monai_triton.formats.outputs.meshes import stl_files
from tests.support.cohort import AFFINE, block
from tests.support.labels import relabelled

ONE = [{"value": 1, "name": "one", "channel": 0}]


def oblique(*spacing_mm):
    turn = Rotation.from_euler("xyz", (20, -35, 50), degrees=True).as_matrix()
    return nibabel.affines.from_matvec(turn * spacing_mm, (310, -170, -1450))


def mesh_of(mask, affine):
    (content,) = stl_files(mask.astype(np.uint8), ONE, affine)
    return trimesh.load(io.BytesIO(content), file_type="stl")  # which merges equal vertices


def is_closed(mesh):
    return mesh.is_watertight and mesh.is_winding_consistent and mesh.area_faces.min() > 0


def winding_numbers(mesh, points):
    """1 inside a closed surface that faces outwards, and 0 outside it, from solid angles."""
    a, b, c = np.moveaxis(mesh.triangles[None] - np.array(points)[:, None, None], 2, 0)
    a, b, c = (corner / np.linalg.norm(corner, axis=-1, keepdims=True) for corner in (a, b, c))
    angles = np.arctan2((a * np.cross(b, c)).sum(-1), 1 + (a * b + b * c + c * a).sum(-1))
    return angles.sum(-1) / (2 * np.pi)


@pytest.fixture
def result(bright_client):
    return bright_client.segment(block().voxels, affine=AFFINE)


@pytest.mark.parametrize("hand", [1, -1])
def test_a_mesh_holds_just_the_voxels_of_its_label_where_simpleitk_puts_them(
    result, tmp_path, hand
):
    mask = np.zeros((9, 8, 7), np.uint8)
    mask[:5, 1:6, 2:], mask[5:, 2, 3], mask[2, 3, 4] = 1, 1, 0  # cut off, with a spur and a cavity
    mask[6:, 4:, :3] = np.random.default_rng(0).integers(0, 2, (3, 4, 3)) * 3
    scan = Scan(mask, oblique(0.7 * hand, 0.9, 4))
    made = relabelled(result, mask, ["liver", "absent", "rib/7"], scan)
    files = made.save(tmp_path / "meshes", "stl")
    assert [file.name for file in files] == ["liver.stl", "rib_7.stl"]
    image = sitk.ReadImage(made.save(tmp_path / "mask.nii.gz")[0])
    points = [image.TransformIndexToPhysicalPoint(index) for index in np.ndindex(mask.shape)]
    for value, file in zip((1, 3), files, strict=True):
        assert b"SPACE=LPS" in file.read_bytes()[:80] and is_closed(mesh := trimesh.load(file))
        assert np.allclose(winding_numbers(mesh, points), mask.ravel() == value, atol=1e-3)
        stated = np.frombuffer(file.read_bytes()[84:], "(3,)<f4, V38")["f0"]
        assert np.allclose(stated, trimesh.triangles.normals(mesh.triangles)[0], atol=0.02)


@pytest.mark.parametrize(
    "mask",
    [
        np.ones((1, 1, 1)),
        np.ones((1, 30, 1)),
        np.ones((20, 30, 1)),
        np.ones((1, 20, 30)),
        np.eye(6)[:, :, None] * np.eye(6),
        np.pad(np.zeros((3, 3, 3)), 1, constant_values=1),
    ],
    ids=["voxel", "line", "slice", "sheet", "corners", "shell"],
)
def test_a_thin_shape_is_closed_and_keeps_its_volume(mask):
    assert is_closed(mesh := mesh_of(mask, oblique(0.5, 0.5, 4)))
    assert mesh.volume == pytest.approx(mask.sum(), rel=0.03)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_every_way_in_which_two_cubes_can_meet_is_closed(axes):
    patterns = np.reshape(list(itertools.product((0, 1), repeat=12)), (64, 64, 2, 3, 2))
    apart = np.pad(patterns, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)])
    mask = apart.transpose(0, 2, 1, 3, 4).reshape(192, 256, 2)
    assert is_closed(mesh_of(mask.transpose(axes), oblique(0.3, 0.3, 0.3)))


@pytest.mark.parametrize("spacing_mm", [(1, 1, 1), (0.7, 0.7, 3)])
def test_a_ball_is_smooth_and_has_not_shrunk(spacing_mm):
    axes = np.meshgrid(*(np.arange(-24.2, 24, step) for step in spacing_mm), indexing="ij")
    mesh = mesh_of(np.linalg.norm(axes, axis=0) < 20, oblique(*spacing_mm))
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * 20**3, rel=0.005)
    assert mesh.area == pytest.approx(4 * np.pi * 20**2, rel=0.015)  # unsmoothed, 8% more or over


def test_overlapping_regions_are_each_whole():
    mask = np.zeros((2, 8, 8, 8), np.uint16, order="F")
    mask[0, 1:7, 1:7, 1:7], mask[1, 2:5, 2:6, 2:7] = 1, 300
    labels = [*ONE, {"value": 300, "name": "core", "channel": 1}]
    files = stl_files(mask, labels, np.diag([1.0, 1, 2, 1]))
    volumes = [trimesh.load(io.BytesIO(file), file_type="stl").volume for file in files]
    assert volumes == pytest.approx([432, 120], rel=0.001)


def test_saving_again_removes_only_our_mesh_of_a_label_that_is_empty_now(result, tmp_path):
    mask = (np.arange(result.mask.size) // 500 % 4).astype(np.uint8).reshape(result.mask.shape)
    relabelled(result, mask, "abc").save(tmp_path, "stl")
    trimesh.load(tmp_path / "c.stl").export(tmp_path / "c.stl")
    relabelled(result, mask * (mask == 1), "abc").save(tmp_path, "stl")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.stl", "c.stl"]


def test_what_cannot_be_a_mesh_is_refused(result, tmp_path, monkeypatch):
    with pytest.raises(OutputError, match="give a folder"):
        result.save(tmp_path / "spleen.stl")
    flat = np.ones((5, 5, 1), np.uint8)
    with pytest.raises(OutputError, match="no 3-D scan"):
        relabelled(result, flat, ["a"], Scan(flat, AFFINE, picture=True)).save(tmp_path, "stl")
    with pytest.raises(OutputError, match="too small for stl"):
        mesh_of(flat, oblique(0.001, 0.001, 0.001))
    monkeypatch.setitem(sys.modules, "skimage.measure", None)
    with pytest.raises(MonaiTritonError, match="'mesh' extra"):
        result.save(tmp_path, "stl")
    assert not list(tmp_path.iterdir())
