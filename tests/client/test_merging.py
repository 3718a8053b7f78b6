"""One label map of several models' results, as other programs read it from each format."""

import json

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from monai_triton import ScanError, Segmentation, Segmentations
from tests.support import codes, run, tool
from tests.support.cohort import AFFINE, block
from tests.support.dicom import assert_valid, itk_volume, sr_volumes, write_series

VOXEL_ML = 0.06
VOXELS = np.arange(12 * 10 * 8, dtype=np.int16).reshape(12, 10, 8)
NOT_FOUND = {"code": "organ_not_found", "message": "no liver was found"}


@pytest.fixture
def made(bright_client, tmp_path):
    """Gives a model's result. A label is its name, its value, its box and perhaps its channel."""
    write_series(VOXELS, AFFINE, tmp_path / "ct")
    real = bright_client.segment(tmp_path / "ct")
    (first,) = real.report["labels"]
    assert np.array_equal(real._scan.voxels, VOXELS)

    def result(model, *labels, **report):
        labels = [(*label, 0)[:4] for label in labels]
        mask, entries = np.zeros((1 + labels[-1][3], *VOXELS.shape), np.uint8), []
        for name, value, box, channel in labels:
            mask[channel][box] = value
            count = VOXELS[box].size
            ml = None if NOT_FOUND in report.get("warnings", ()) else count * VOXEL_ML
            entry = {"name": name, "value": value, "channel": channel, "voxels": count}
            entries.append(first | entry | {"volume_ml": ml, "touches_edge": False})
        weights = {"source": "a file", "sha256": model[0] * 64}
        own = {"model": model, "model_version": len(model), "weights": weights, "warnings": []}
        report = real.report | own | {"labels": entries} | report
        return Segmentation(mask[0] if len(mask) == 1 else mask, report, None, real._scan)

    return result


def merged(*results):
    return Segmentations({result.report["model"]: result for result in results}).merged()


def test_every_format_has_the_later_model_on_top_and_says_who_made_what(made, tmp_path):
    first = made("all", ("spleen", 1, np.s_[1:3, 1:3, 1:3]), ("liver", 4, np.s_[4:10, 2:8, 2:6]))
    cut = {
        "code": "touches_crop",
        "message": "Liver is cut by the model's crop; its volume is too low",
    }
    second = made("fine", ("Liver", 2, np.s_[6:11, 2:8, 2:6]), warnings=[cut])
    second.report["labels"][0]["touches_edge"] = True
    expected = first.mask.copy()
    expected[6:11, 2:8, 2:6] = 6
    result = merged(first, second)
    volumes = {"spleen": 8 * VOXEL_ML, "liver (all)": 48 * VOXEL_ML, "Liver (fine)": 120 * VOXEL_ML}
    assert {e["name"]: e["volume_ml"] for e in result.report["labels"]} == pytest.approx(volumes)
    left = result.report["labels"][1]
    assert left["mean_intensity"] == VOXELS[4:6, 2:8, 2:6].mean() and left["extent_mm"][0] == 8
    assert [w["message"][:22] for w in result.report["warnings"]] == [
        "fine: Liver is cut by ",
        "liver (all) is covered",
    ]
    assert first.report["labels"][1]["voxels"] == 144 and first.mask.max() == 4

    nifti, nrrd = (result.save(tmp_path / name)[0] for name in ("m.nii.gz", "m.seg.nrrd"))
    assert all(np.array_equal(itk_volume(file)[0], expected) for file in (nifti, nrrd))
    origin = json.loads(sitk.ReadImage(nrrd).GetMetaData("monai_triton"))
    assert json.dumps(origin).encode() in nibabel.load(nifti).header.extensions[-1].get_content()
    assert "weights" not in origin and [
        (part["model"], part["model_version"], part["weights"]["sha256"], part["offset"])
        for part in origin["merged"]
    ] == [("all", 3, "a" * 64, 0), ("fine", 4, "f" * 64, 4)]
    for file, value in zip(result.save(tmp_path / "labels", "per-label"), (1, 4, 6), strict=True):
        assert np.array_equal(itk_volume(file)[0], expected == value)
    result.save_preview(tmp_path / "m.png")

    numbered = np.searchsorted([0, 1, 4, 6], expected).astype(np.uint8)
    seg, structures = (result.save(tmp_path / f"{f}.dcm", f)[0] for f in ("dicom-seg", "rtstruct"))
    assert_valid(seg, numbered, AFFINE)
    assert_valid(structures)
    dataset = pydicom.dcmread(seg)
    assert [
        (
            segment.SegmentedPropertyTypeCodeSequence[0].CodeMeaning,
            segment.SegmentationAlgorithmIdentificationSequence[0].AlgorithmName,
            segment.SegmentationAlgorithmIdentificationSequence[0].AlgorithmVersion[0],
        )
        for segment in dataset.SegmentSequence
    ] == [("Spleen", "all", "a"), ("Liver", "all", "a"), ("Liver", "fine", "f")]
    equipment = dataset.ContributingEquipmentSequence[-2:]
    assert [e.ContributionDescription[:15] for e in equipment] == [
        f"model version {n}" for n in "34"
    ]
    (sr,) = result.save(tmp_path / "sr.dcm", "dicom-sr")
    assert sr_volumes(sr, seg) == pytest.approx(volumes)
    text = run(tool("dsrdump"), "+Pl", sr).stdout
    assert "Liver (fine) is cut by the model's crop" in text and "liver (all) is covered" in text
    assert "scan's edge" not in text


def test_values_and_names_do_not_depend_on_the_labels_asked_for(made, tmp_path):
    subset = {"mask_channels": 1, "left_out": [{"name": "vein", "value": 250, "channel": 0}]}
    first = made("all", ("spleen", 1, np.s_[1:3]), subset=subset)
    result = merged(
        first, made("fine", ("vein", 9, np.s_[5:7])), made("bone", ("rib", 1, np.s_[8:9]))
    )
    named = [(e["name"], e["value"]) for e in result.report["labels"]]
    assert named == [("spleen", 1), ("vein (fine)", 259), ("rib", 260)]
    for name in ("m.nii.gz", "m.seg.nrrd"):
        read = itk_volume(result.save(tmp_path / name)[0])[0]
        assert read[:, 0, 0].tolist() == [0, 1, 1, 0, 0, 259, 259, 0, 260, 0, 0, 0]
    assert itk_volume(result.save(tmp_path / "labels", "per-label")[1])[0].sum() == 160
    seg = highdicom.seg.segread(result.save(tmp_path / "seg.dcm")[0])
    assert np.bincount(seg.get_volume(combine_segments=True).array.ravel())[1:].tolist() == [
        160,
        160,
        80,
    ]


def test_regions_that_overlap_keep_their_channels(made, tmp_path):
    regions = made("regions", ("whole", 1, np.s_[2:8], 0), ("core", 1, np.s_[4:7], 1))
    result = merged(
        made("all", ("brain", 1, np.s_[:10])), regions, made("fine", ("clip", 1, np.s_[6:7]))
    )
    assert result.mask[:, :, 0, 0].tolist() == [
        [1, 1, 2, 2, 2, 2, 3, 2, 1, 1, 0, 0],
        [0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 0, 0],
    ]
    assert [e["voxels"] for e in result.report["labels"]] == [320, 400, 160, 80]
    seg = highdicom.seg.segread(result.save(tmp_path / "seg.dcm")[0])
    assert seg.get_volume().array.sum((0, 1, 2)).tolist() == [320, 400, 160, 80]


def test_an_organ_that_was_not_found_has_no_volume(made, tmp_path):
    first = made("all", ("spleen", 1, np.s_[1:3]))
    absent = made("fine", ("liver_segment_1", 1, np.s_[:0]), warnings=[NOT_FOUND])
    result = merged(first, absent)
    assert [e["volume_ml"] for e in result.report["labels"]] == [160 * VOXEL_ML, None]
    assert codes(result.report) == {"organ_not_found"}
    own, both, none = (
        pydicom.dcmread(r.save(tmp_path / "seg.dcm")[0]) for r in (first, result, absent)
    )
    assert own.PixelData == both.PixelData
    assert own.SOPInstanceUID != both.SOPInstanceUID
    assert own.SeriesInstanceUID != both.SeriesInstanceUID
    assert "incomplete" in both.SeriesDescription and "organ not found" in none.SeriesDescription
    (sr,) = absent.save(tmp_path / "sr.dcm", "dicom-sr")
    assert_valid(sr)
    text = run(tool("dsrdump"), "+Pl", sr).stdout
    assert "was not measured" in text and "Volume" not in text and " ml" not in text


def test_the_results_of_a_server_are_merged(client):
    scan = block()
    results = client.segment_several(scan.voxels, ["spleen_seg", "bright"], affine=AFFINE)
    expected = np.where(scan.voxels > 50, 2, results["spleen_seg"].mask)
    assert np.array_equal(results.merged().mask, expected)


def test_a_failed_model_or_another_scan_is_not_merged(made, bright_client):
    first = made("all", ("spleen", 1, np.s_[1:3]))
    with pytest.raises(ScanError, match="no CT"):
        Segmentations({"all": first, "fine": ScanError("no CT", "wrong_modality")}).merged()
    with pytest.raises(ValueError, match="all and bright are not of one scan"):
        merged(first, bright_client.segment(VOXELS, affine=AFFINE @ np.diag([2, 1, 1, 1])))
