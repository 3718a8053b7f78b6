"""Models with several labels, and models for 2-D images, whose right masks are known by a rule."""

import contextlib
import json

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from monai.data import load_decathlon_datalist
from PIL import Image
from scipy.special import expit, softmax

from monai_triton import Client, ScanError, ServerError, evaluate, measure, segment_cohort
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton_server.adding.add import AddOptions, add
from tests.client.cohort.exporting.reading import cases_of, read_json
from tests.client.rpc.outdated import act_as_outdated_server
from tests.support import serving
from tests.support.bundles import image, pred, write_bundle
from tests.support.cohort import AFFINE, VOXEL_ML, command, contents, edit_mask, rows
from tests.support.dicom import write_series
from tests.support.study import save_labels, write_manifest

pytestmark = pytest.mark.ci

NAMES = ["background", "spleen", "kidney, left", "liver"]
# Each class's score is a line in the voxel's value; the next one wins above 50, 150 and 250.
SLOPES, BIASES = np.array([0, 1, 2, 3]) / 20, np.array([0, -50, -200, -450]) / 20
FORMATS = [f"--format={name}" for name in ("nifti", "nrrd", "dicom-seg", "rtstruct")]

TRUTH = np.zeros((16, 14, 8), np.uint8)
TRUTH[2:5, 2:6, 2:5], TRUTH[6:9, 2:7, 2:5], TRUTH[10:14, 3:9, 1:6] = 1, 2, 3
VOXELS = TRUTH.astype(np.int16) * 100
PLANE = (TRUTH[:, :, 3] > 0).astype(np.uint8)  # above 50


def linear_bundle(folder, weights, biases, names, post, dims=3):
    network = {"_target_": "monai.networks.blocks.Convolution", "spatial_dims": dims}
    network |= {"kernel_size": 1, "conv_only": True}
    weights = torch.tensor(weights, dtype=torch.float32).reshape(len(biases), -1, *[1] * dims)
    pre = [image("Orientationd", axcodes="RAS")] if dims == 3 else []
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [16] * dims, "sw_batch_size": 2}
    output = {"channel_def": dict(enumerate(names))}
    write_bundle(folder, pre, post, inferer, weights.shape[1], len(biases), network, output)
    (folder / "models").mkdir()
    state = {"conv.weight": weights, "conv.bias": torch.tensor(biases, dtype=torch.float32)}
    torch.save(state, folder / "models/model.pt")
    return folder


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    top, argmax = tmp_path_factory.mktemp("others"), [pred("AsDiscreted", argmax=True)]
    above = [pred("Activationsd", sigmoid=True), pred("AsDiscreted", threshold=0.5)]
    models = {
        "bands": (SLOPES, BIASES, NAMES, argmax),
        "nested": ([0.1] * 3, [-5, -15, -25], ["whole", "core", "centre"], above),
        "difference": ([0, 0, 0.1, -0.1], [0, -5], ["background", "lesion"], argmax),
        "grey": ([0, 0.1], [0, -5], ["background", "cell"], argmax, 2),
        "red": ([0, 0, 0, 0.1, 0, 0], [0, -5], ["background", "cell"], argmax, 2),
        "alpha": ([0, 0, 0, 0, 0.1, 0, 0, 0.1], [0, -30], ["background", "cell"], argmax, 2),
    }
    for name, arguments in models.items():
        bundle = linear_bundle(top / name, *arguments)
        add(str(bundle), top / "models", AddOptions(name, check=False), print)
    with serving(top / "models") as server:
        yield server.grpc_url


@pytest.fixture
def client(url):
    with Client(url, model="bands") as connected:
        yield connected


@pytest.fixture
def segment(url, tmp_path):
    """The command, from `tmp_path/scans` to `tmp_path/out`."""
    (tmp_path / "scans").mkdir()
    fixed = ("segment", tmp_path / "scans", "-o", tmp_path / "out", "--url", url, "--model")
    return lambda *arguments, **options: command(*fixed, *arguments, **options)


def voxels_of(file):
    return np.asarray(nibabel.load(file).dataobj)


def test_labels_keep_their_values_and_probabilities_follow_the_models_order(client):
    result = client.segment(VOXELS, affine=AFFINE, labels=["liver", 1], probabilities=True)
    assert np.array_equal(result.mask, np.where(TRUTH == 2, 0, TRUTH))
    assert [entry["name"] for entry in result.report["labels"]] == ["spleen", "liver"]
    expected = softmax(VOXELS[..., None] * SLOPES + BIASES, axis=-1)[..., [1, 3]]
    assert np.allclose(np.moveaxis(result.probabilities, 0, -1), expected, atol=1e-3)


def test_an_unfiltered_mask_is_never_returned_as_filtered(client, monkeypatch):
    act_as_outdated_server(monkeypatch)
    with pytest.raises(ServerError, match="ignored the request for only some labels"):
        client.segment(VOXELS, affine=AFFINE, labels="liver")


def test_every_output_has_just_the_labels_of_the_latest_run(segment, tmp_path):
    write_series(VOXELS, AFFINE, tmp_path / "scans/p")
    out = tmp_path / "out"
    segment("bands", *FORMATS, "--preview", "--probabilities", "--labels", "spleen")
    segment("bands", "--probabilities", "--labels", "kidney, left", "--labels", "3")
    assert np.array_equal(voxels_of(out / "p_mask.nii.gz"), np.where(TRUTH == 1, 0, TRUTH))
    found = np.moveaxis(voxels_of(out / "p_probabilities.nii.gz") > 0.5, -1, 0)
    assert np.array_equal(found, [TRUTH == 2, TRUTH == 3])
    assert [(row["label"], int(row["voxels"])) for row in rows(out)] == [
        ("kidney, left", 45),
        ("liver", 120),
    ]
    assert "spleen" not in (out / "index.html").read_text()
    nrrd = sitk.ReadImage(out / "p.seg.nrrd")
    assert [nrrd.GetMetaData(f"Segment1_{key}") for key in ("Name", "LabelValue")] == ["liver", "3"]
    seg = highdicom.seg.segread(out / "p_seg.dcm")
    assert [s.SegmentLabel for s in seg.SegmentSequence] == NAMES[
        2:
    ] and seg.pixel_array.sum() == 165
    slices = map(pydicom.dcmread, (tmp_path / "scans/p").iterdir())
    positions = {each.SOPInstanceUID: each.ImagePositionPatient for each in slices}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(positions[uid], frame.PlanePositionSequence[0].ImagePositionPatient)
    regions = pydicom.dcmread(out / "p_rtstruct.dcm").StructureSetROISequence
    assert [region.ROIName for region in regions] == NAMES[2:]
    assert "done earlier" in segment("bands", "--labels", 'LIVER, "kidney, left"').stdout

    changed = edit_mask(out / "p_probabilities.nii.gz", np.s_[:2])
    assert "done earlier" not in segment("bands").stdout and len(rows(out)) == 2
    segment("bands", "--labels=all", "--no-probabilities")
    assert np.array_equal(voxels_of(out / "set_aside/1/p_probabilities.nii.gz"), changed)
    assert np.array_equal(voxels_of(out / "p_mask.nii.gz"), TRUTH)
    assert not (out / "p_probabilities.nii.gz").exists()


def test_an_edited_mask_is_not_taken_for_one_of_other_labels(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/p.nii")
    out, mask = tmp_path / "out", tmp_path / "out/p_mask.nii.gz"
    segment("bands", "--labels", "spleen")
    edited = edit_mask(mask, np.s_[7:9, 10:12, 3:5], 3)
    for _ in range(2):
        said = segment("bands", "--labels", "liver", "--probabilities", status=1)
        assert "--labels spleen and then edited" in said.stderr
    assert np.array_equal(voxels_of(mask), edited) and not list(out.glob("*_probabilities*"))
    segment("bands", "--labels", "spleen")
    table = [(row["label"], row["voxels"], row["error"]) for row in rows(out)]
    assert table == [("spleen", "36", ""), ("liver", "8", "")]
    segment("bands", "--labels", "liver", "--overwrite")
    assert np.array_equal(voxels_of(mask), 3 * (TRUTH == 3))


def test_probabilities_whose_record_is_lost_do_not_stay_beside_a_new_mask(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/p.nii")
    out, file = tmp_path / "out", tmp_path / "out/p_probabilities.nii.gz"
    segment("bands", "--labels", "spleen", "--probabilities")
    earlier = file.read_bytes()
    for record in list(out.rglob("p.json")):
        record.unlink()
    segment("bands", "--labels", "liver")
    assert not file.exists() and earlier in contents(out / "set_aside")


def label_files(folder):
    return {file.name.removesuffix(".nii.gz"): voxels_of(file) for file in folder.iterdir()}


def test_the_labels_folder_has_just_the_labels_of_the_latest_run(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/p.nii")
    out, folder = tmp_path / "out", tmp_path / "out/p_labels"
    segment("bands", "--format=per-label")
    expected = {"spleen": TRUTH == 1, "kidney_left": TRUTH == 2, "liver": TRUTH == 3}
    np.testing.assert_equal(label_files(folder), expected)
    segment("bands", "--labels", "spleen,liver")
    assert label_files(folder).keys() == {"spleen", "liver"} and not (out / "set_aside").exists()
    for record in list(out.rglob("p.json")):
        record.unlink()
    segment("bands", "--format=per-label", "--labels", "spleen")
    np.testing.assert_equal(label_files(folder), {"spleen": TRUTH == 1})

    segment("nested", "--switch-model", "--format=per-label", "--labels", "whole,centre")
    np.testing.assert_equal(label_files(folder), {"whole": TRUTH > 0, "centre": TRUTH > 2})
    segment("bands", "--switch-model", "--format=nifti")
    assert not folder.exists()


def test_a_seg_says_whether_its_segments_overlap(url, tmp_path):
    write_series(VOXELS, AFFINE, tmp_path / "p")
    for model, overlap, count in (("bands", "NO", 201), ("nested", "YES", 201 + 165 + 120)):
        with Client(url, model=model) as client:
            seg = pydicom.dcmread(client.segment(tmp_path / "p").save(tmp_path / "seg.dcm")[0])
        assert (seg.SegmentsOverlap, seg.NumberOfFrames) == (overlap, 3 * 8)
        assert seg.pixel_array.sum() == count


def test_a_subset_of_overlapping_labels_keeps_its_channels(segment, tmp_path, no_inference):
    write_series(VOXELS, AFFINE, tmp_path / "scans/p")
    out, call = tmp_path / "out", ("nested", "--labels", "core", "--probabilities")
    segment(*call, *FORMATS)
    expected = np.stack([0 * TRUTH, TRUTH > 1, 0 * TRUTH], -1)
    assert np.array_equal(voxels_of(out / "p_mask.nii.gz"), expected)
    shares = voxels_of(out / "p_probabilities.nii.gz")
    assert np.allclose(shares, expit(VOXELS / 10 - 15), atol=1e-3)
    no_inference()
    for lost in (["p.seg.nrrd"], ["p_mask.nii.gz"], ["p.seg.nrrd", "p_mask.nii.gz"]):
        for name in lost:
            (out / name).unlink()
        segment(*call, *FORMATS)
        assert np.array_equal(voxels_of(out / "p_mask.nii.gz"), expected)
        (row,) = rows(out)
        assert "edited" not in row["warnings"]
        assert float(row["volume_ml"]) == pytest.approx(165 * VOXEL_ML)


def test_a_2d_array_gives_a_2d_mask(client, tmp_path):
    result = client.segment(PLANE * 100, model="grey", probabilities=True, contour=True)
    assert np.array_equal(result.mask, PLANE) and result.contour.shape == PLANE.shape
    assert np.allclose(result.probabilities, expit(PLANE[None] * 10.0 - 5), atol=1e-3)
    assert not result.report["labels"][0]["touches_edge"]
    result.save(tmp_path / "m.nii"), result.save_probabilities(tmp_path / "p.nii")
    result.save_preview(tmp_path / "preview.png")
    assert np.array_equal(voxels_of(tmp_path / "m.nii"), PLANE)
    assert np.array_equal(voxels_of(tmp_path / "p.nii") > 0.5, PLANE)
    colours = np.stack([PLANE * 100, 1 - PLANE, 200 + PLANE])
    assert np.array_equal(client.segment(colours, model="red").mask, PLANE)
    with pytest.raises(ScanError, match="2-D"):
        client.segment(PLANE)


def test_a_picture_has_no_millimetres_and_the_models_channels(client, tmp_path):
    colours = np.stack([PLANE * 100, 0 * PLANE, 200 + PLANE])
    Image.fromarray(colours.T).save(tmp_path / "colour.png")
    Image.fromarray(colours[0].T).convert("RGB").save(tmp_path / "grey.png")
    Image.fromarray(colours.T).convert("RGBA").save(tmp_path / "opaque.png")
    for name, model in (("colour.png", "red"), ("grey.png", "grey"), ("opaque.png", "alpha")):
        result = client.segment(tmp_path / name, model=model)
        (entry,) = result.report["labels"]
        assert np.array_equal(result.mask, PLANE) and entry["voxels"] == PLANE.sum()
        assert entry["volume_ml"] is entry["extent_mm"] is entry["centroid_mm"] is None
    for model in ("grey", "alpha"):
        with pytest.raises(ScanError, match=r"takes [14] channel"):
            client.segment(tmp_path / "colour.png", model=model)


def test_a_cohort_of_2d_files_gets_masks_on_their_own_grids(segment, tmp_path, no_inference):
    scans, out, pixels = tmp_path / "scans", tmp_path / "out", PLANE.astype(np.int16) * 100
    nibabel.save(nibabel.Nifti1Image(pixels, AFFINE), scans / "flat.nii")
    nibabel.save(nibabel.Nifti1Image(pixels[..., None], AFFINE), scans / "deep.nii")
    itk = sitk.GetImageFromArray(pixels.T)
    itk.SetSpacing((0.5, 2)), itk.SetOrigin((3, -4)), sitk.WriteImage(itk, scans / "itk.nrrd")
    Image.fromarray(PLANE.T * 100).save(scans / "picture.png")
    write_series(pixels[..., None], AFFINE, scans / "slice", SliceThickness=5)
    call = ("grey", *FORMATS[:2], "--preview", "--probabilities", "--json")
    reports = [json.loads(line) for line in segment(*call).stdout.splitlines()]
    assert [report["labels"][0]["voxels"] for report in reports] == [PLANE.sum()] * 5
    for name in ("flat", "deep", "itk", "picture", "slice"):
        expected = PLANE[..., None] if name in ("deep", "slice") else PLANE
        assert np.array_equal(voxels_of(out / f"{name}_mask.nii.gz"), expected), name
        assert np.array_equal(voxels_of(out / f"{name}_probabilities.nii.gz") > 0.5, expected)
    assert np.allclose(nibabel.load(out / "flat_mask.nii.gz").affine, AFFINE)
    mask = sitk.ReadImage(out / "itk.seg.nrrd")
    assert (mask.GetSize(), mask.GetSpacing(), mask.GetOrigin()) == ((16, 14), (0.5, 2), (3, -4))

    no_inference()
    for name in ("flat", "itk", "picture"):
        edit_mask(out / f"{name}_mask.nii.gz", np.s_[2:4, 10:12])
    segment(*call)
    table = [(int(row["voxels"]) - PLANE.sum(), bool(row["volume_ml"])) for row in rows(out)]
    assert table == [(0, True), (4, True), (4, True), (4, False), (0, True)]


def test_a_single_slice_gets_a_seg_and_an_rtstruct(client, tmp_path):
    write_series(PLANE[..., None].astype(np.int16) * 100, AFFINE, tmp_path / "slice")
    result = client.segment(tmp_path / "slice", model="grey")
    result.save(tmp_path / "seg.dcm"), result.save(tmp_path / "rt.dcm", "rtstruct")
    assert np.array_equal(pydicom.dcmread(tmp_path / "seg.dcm").pixel_array.T, PLANE)
    assert len(pydicom.dcmread(tmp_path / "rt.dcm").ROIContourSequence[0].ContourSequence) == 3


def scores(out, **options):
    return [(r["case"], r["label"], r["status"], r["dice"]) for r in evaluate(out, **options)]


def test_every_case_is_scored_for_every_label_of_the_study(client, tmp_path):
    save_labels(np.where(TRUTH == 2, 0, TRUTH), tmp_path / "labels.nii")
    for offset, (case, labels) in enumerate({"a": None, "b": "liver"}.items()):
        nibabel.save(nibabel.Nifti1Image(VOXELS + offset, AFFINE), scan := tmp_path / f"{case}.nii")
        lines = ("case", "image", "reference"), (case, scan, "labels.nii")
        file = write_manifest(tmp_path / f"{case}.csv", *lines)
        list(segment_cohort(client, manifest=file, out=tmp_path / "out", labels=labels))
    with pytest.warns(UserWarning, match="no reference holds kidney, left"):
        found = scores(tmp_path / "out")
    assert [row[2:] for row in found] == [
        *[("ok", 1), ("reference_empty", 0), ("ok", 1)],
        *[("not_segmented", None), ("not_segmented", None), ("ok", 1)],
    ]
    assert scores(tmp_path / "out", match={"Left kidney": [1, 3]})[0][1:] == (
        "kidney, left",
        "ok",
        0,
    )


def test_a_manifests_channels_reach_the_model_in_its_order(url, tmp_path):
    for name, voxels in {"a.nii": VOXELS, "b.nii": np.full_like(VOXELS, 100)}.items():
        nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), tmp_path / name)
    save_labels(TRUTH > 1, tmp_path / "labels.nii")
    lines = [("ab", "b.nii", "a.nii", "labels.nii"), ("ba", "a.nii", "b.nii", "labels.nii")]
    file = write_manifest(tmp_path / "cases.csv", ("case", "image_2", "image", "reference"), *lines)
    out = tmp_path / "out"
    command("segment", "--manifest", file, "-o", out, "--url", url, "--model=difference")
    assert np.array_equal(voxels_of(out / "ab_mask.nii.gz"), TRUTH > 1)
    assert np.array_equal(voxels_of(out / "ba_mask.nii.gz"), TRUTH == 0)
    assert scores(out) == [("ab", "lesion", "ok", 1), ("ba", "lesion", "ok", 0)]


def test_regions_are_scored_by_channel_or_as_matched(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/a.nii")
    segment("nested")
    out, flat = tmp_path / "out", save_labels(TRUTH, tmp_path / "flat.nii")
    stacked = save_labels(np.stack([n < TRUTH for n in range(3)], -1), tmp_path / "stacked.nii")
    assert {row[2] for row in scores(out, reference=flat)} == {"labels_unmatched"}
    match = {"whole": [1, 2, 3], "core": [2, 3], "centre": 3}
    for found in (scores(out, reference=stacked), scores(out, reference=flat, match=match)):
        assert [row[3] for row in found] == [1, 1, 1]


def test_a_picture_has_only_a_dice_and_is_reviewed_upright(segment, tmp_path):
    Image.fromarray(PLANE.T * 100).save(tmp_path / "scans/a.png")
    Image.fromarray(PLANE.T * 255).save(tmp_path / "label.png")
    segment("grey")
    (row,) = evaluate(tmp_path / "out", reference=tmp_path / "label.png", match={"cell": 255})
    assert (row["dice"], row["hd95_mm"], row["volume_error_ml"]) == (1, None, None)
    with contextlib.closing(CohortReview(tmp_path / "out", print)) as cohort:
        view = cohort.view("a", cohort.listing()["cases"][0]["state"])
    assert nibabel.aff2axcodes(view.affine) == ("L", "P", "S")  # to the right, and down
    assert np.array_equal(view.volumes["scan"][0, ..., 0], PLANE * 100)


def test_overlapping_regions_and_pictures_are_measured(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/a.nii")
    segment("nested")
    found = [(row["parts"], row["sd_intensity"]) for row in measure(tmp_path / "out", parts=True)]
    assert found == [(3 - n, pytest.approx(VOXELS[n < TRUTH].std())) for n in range(3)]
    (tmp_path / "scans/a.nii").unlink()
    Image.fromarray(PLANE.T * 100).save(tmp_path / "scans/b.png")
    segment("grey", "-o", tmp_path / "flat")
    (row,) = measure(tmp_path / "flat")
    assert (row["voxels"], row["median_intensity"], row["volume_ml"]) == (PLANE.sum(), 100, None)


def test_an_export_has_every_channel_in_the_models_order(url, tmp_path):
    for name, voxels in {"a.nii": VOXELS, "b.nii": np.full_like(VOXELS, 100)}.items():
        nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), tmp_path / name)
    lines = ("case", "image_2", "image"), ("ab", "b.nii", "a.nii")
    file, out, to = (
        write_manifest(tmp_path / "cases.csv", *lines),
        tmp_path / "out",
        tmp_path / "to",
    )
    command("segment", "--manifest", file, "-o", out, "--url", url, "--model=difference")
    command("export", out, "-o", to, "--channels=T1,T2")
    assert cases_of(to) == ["ab"] and read_json(to)["channel_names"] == {"0": "T1", "1": "T2"}
    (entry,) = load_decathlon_datalist(to / "datalist.json")
    first, second = map(voxels_of, entry["image"])
    assert np.array_equal(first, VOXELS) and (second == 100).all()
    assert np.array_equal(voxels_of(entry["label"]), TRUTH > 1)


def test_an_export_keeps_overlapping_regions_and_refuses_pictures(segment, tmp_path):
    nibabel.save(nibabel.Nifti1Image(VOXELS, AFFINE), tmp_path / "scans/a.nii")
    segment("nested")
    call = ("export", tmp_path / "out", "-o", tmp_path / "to")
    command(*call)
    stated, file = read_json(tmp_path / "to"), tmp_path / "to/labelsTr/a.nii.gz"
    assert stated["labels"] == {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "centre": [3]}
    assert stated["regions_class_order"] == [1, 2, 3] and np.array_equal(voxels_of(file), TRUTH)
    edited = edit_mask(tmp_path / "out/a_mask.nii.gz", np.s_[:3, :3, 2, 2])  # partly outside all
    command(*call)
    for channel, name in enumerate(["whole", "core", "centre"]):
        values = read_json(tmp_path / "to")["labels"][name]
        assert np.array_equal(np.isin(voxels_of(file), values), edited[..., channel])
    command(*call, "--labels=core")
    assert np.array_equal(voxels_of(tmp_path / "to/labelsTr/a.nii.gz"), TRUTH > 1)
    (tmp_path / "scans/a.nii").unlink()
    Image.fromarray(PLANE.T * 100).save(tmp_path / "scans/b.png")
    segment("grey", "-o", flat := tmp_path / "flat")
    assert "b: it is a 2-D image" in command("export", flat, "-o", flat / "to", status=1).stderr
