"""The folder of a scan's meshes keeps the promises of the results folder."""

import socket

import numpy as np
import pytest
import trimesh

from monai_triton import segment_cohort
from monai_triton.cohort.edits import take_edits
from monai_triton.cohort.record.folder import Folder
from tests.support import snapshot
from tests.support.cohort import TRUE, VOXEL_ML, command, contents, edit_mask, rows


def volumes_ml(folder):
    meshes = {file.stem: trimesh.load(file).volume / 1000 for file in folder.glob("*.stl")}
    return pytest.approx(meshes, rel=0.002)


@pytest.fixture
def again(scans, out):
    """Runs the command with no server, after the meshes were added to the folder in that way."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        call = ("segment", scans, "-o", out, "--url", f"grpc://127.0.0.1:{deaf.getsockname()[1]}")
        command(*call, "--format=stl")
        yield lambda *arguments, **options: command(*call, *arguments, **options)


def test_a_cohort_from_python_gets_them_with_the_mask(bright_client, scans, tmp_path):
    (row,) = segment_cohort(bright_client, scans / "p2", out=tmp_path, formats="stl")
    assert row["outputs"] == "p2_mask.nii.gz;p2_meshes/"
    assert volumes_ml(tmp_path / "p2_meshes") == {"spleen": TRUE[2]}


def test_only_what_is_missing_is_made_again_and_a_changed_mesh_is_set_aside(again, bright, out):
    before = snapshot(out)
    assert again().stdout.count("done earlier") == 3
    (out / "p0_meshes/spleen.stl").unlink()
    assert again("--format=stl").stdout.count("done earlier") == 2 and snapshot(out) == before
    trimesh.creation.box().export(file := out / "p1_meshes/spleen.stl")
    theirs = file.read_bytes()
    again()
    assert theirs in contents(out / "set_aside") and rows(out)[1]["warnings"] == ""
    assert volumes_ml(file.parent) == {"spleen": TRUE[1]}
    assert "written by monai-triton" in bright(file, "--dry-run", status=1).stderr


def test_they_follow_each_correction_even_past_an_empty_mask(again, out):
    mask, meshes = out / "p0_mask.nii.gz", out / "p0_meshes"
    edit_mask(mask, np.s_[4], 0)
    edited = edit_mask(mask, value=7)
    again()
    left_ml = (edited == 1).sum() * VOXEL_ML
    assert volumes_ml(meshes) == {"spleen": left_ml, "label_7": 32 * VOXEL_ML}
    edit_mask(mask, np.s_[:], 0)
    again()
    assert not meshes.exists() and again().stdout.count("done earlier") == 3
    edit_mask(mask)
    with Folder(out) as folder:  # as `evaluate` does
        assert take_edits(folder)
    assert volumes_ml(meshes) == {"spleen": 32 * VOXEL_ML} and not (out / "set_aside").exists()


def test_one_file_cannot_hold_them(bright, scans, tmp_path):
    for call in (("-o", tmp_path / "a.stl"), ("-o", tmp_path / "a.nii.gz", "--format=stl")):
        assert "folder" in bright(scans / "p0.nii.gz", *call, status=2).stderr
