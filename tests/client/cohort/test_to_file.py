"""`-o FILE` replaces no scan, and keeps a copy of what may be the user's."""

import hashlib
import importlib.metadata
import json
import os
import shutil
from pathlib import Path

import monai
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch

from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, block, edit_mask
from tests.support.dicom import write_series


class TestOneFile:
    def test_a_scan_is_never_replaced(self, bright, scans):
        noise = np.random.default_rng(0).integers(0, 200, block().voxels.shape, np.uint8)
        nibabel.save(nibabel.Nifti1Image(noise, AFFINE), scans / "mr.nii")
        shutil.copy(scans / "p2/IM0001", scans / "slice.dcm")
        before = snapshot(scans)
        for name in ("p0.nii.gz", "mr.nii", "slice.dcm"):
            assert "may be a scan" in bright("-o", scans / name, scans / "p2", status=1).stderr
        said = bright("-o", scans / "p1.nii.gz", scans / "p1.nii.gz", "--overwrite", status=1)
        assert "is an input" in said.stderr and snapshot(scans) == before

    @pytest.mark.parametrize("name", ["m.nii.gz", "m.seg.nrrd", "m.dcm"])
    def test_our_own_file_is_replaced(self, bright, scans, tmp_path, name):
        write_series(block(4, 12).voxels, AFFINE, scans / "p4")
        for scan in ("p2", "p2", "p4"):
            bright(scans / scan, "-o", tmp_path / "out" / name)
        kept = [] if name != "m.dcm" else ["m.dcm.~1~"]
        assert sorted(os.listdir(tmp_path / "out")) == [name, *kept]

    def test_a_label_map_on_its_grid_is_replaced_and_a_copy_kept(self, bright, scans, tmp_path):
        bright(scans / "p0.nii.gz", "-o", file := tmp_path / "m.nii.gz")
        edit_mask(file)
        edited = file.read_bytes()
        assert "is kept as" in bright(scans / "p0.nii.gz", "-o", file).stderr
        assert np.array_equal(nibabel.load(file).get_fdata(), block().spleen)
        assert Path(f"{file}.~1~").read_bytes() == edited
        edit_mask(file)
        bright(save_nifti(block(slices=9), tmp_path / "other.nii"), "-o", file, status=1)

    @pytest.mark.parametrize(
        ("name", "old", "new"),
        [("m.seg.nrrd", b"spleen", b"Spleen"), ("m.nii", b"\0" * 40, b"\0" * 33 + b"my note")],
    )
    def test_a_change_to_the_header_alone_is_kept(self, bright, scans, tmp_path, name, old, new):
        bright(scans / "p0.nii.gz", "-o", file := tmp_path / name)
        file.write_bytes(edited := file.read_bytes().replace(old, new, 1))
        bright(scans / "p0.nii.gz", "-o", file)
        assert Path(f"{file}.~1~").read_bytes() == edited != file.read_bytes()

    def test_a_change_to_a_dicom_header_alone_is_kept(self, bright, scans, tmp_path):
        bright(scans / "p2", "-o", file := tmp_path / "m.dcm")
        seg = pydicom.dcmread(file)
        seg.SeriesDescription = "checked"
        seg.save_as(file)
        bright(scans / "p2", "-o", file)
        assert pydicom.dcmread(f"{file}.~1~").SeriesDescription == "checked"

    def test_the_mask_says_what_made_it(self, bright, scans, server, tmp_path):
        for name in ("m.nii.gz", "m.seg.nrrd", "seg.dcm"):
            bright(scans / "p2", "-o", tmp_path / name)
        bright(scans / "p2", "-o", tmp_path / "rt.dcm", "--format=rtstruct")
        weights = server.log.with_name("bright") / "models/model.pt"
        sha256 = hashlib.sha256(weights.read_bytes()).hexdigest()
        ours = importlib.metadata.version("monai-triton")
        versions = {"monai-triton": ours, "client": ours, "triton": "2.51.0"}
        versions |= {"monai": monai.__version__, "torch": torch.__version__}
        comment = nibabel.load(tmp_path / "m.nii.gz").header.extensions[-1]
        origin = json.loads(comment.content)
        assert (origin["model"], origin["model_version"], origin["edited"]) == ("bright", 1, False)
        assert (origin["weights"]["sha256"], origin["versions"]) == (sha256, versions)
        field = sitk.ReadImage(tmp_path / "m.seg.nrrd").GetMetaData("monai_triton")
        assert json.loads(field) == origin and "p2" not in field
        for name in ("seg.dcm", "rt.dcm"):
            model = pydicom.dcmread(tmp_path / name).ContributingEquipmentSequence[-1]
            assert model.ManufacturerModelName == "bright"
            assert f"version 1, weights SHA-256 {sha256}" in model.ContributionDescription
            assert dict(map(str.split, model.SoftwareVersions)) == versions
