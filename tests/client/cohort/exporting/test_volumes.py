"""What is exported, as nibabel, SimpleITK, dcm2niix, MONAI and nnU-Net see it."""

import sys

import nibabel
import numpy as np
import pytest
from monai.auto3dseg import datafold_read
from monai.data import load_decathlon_datalist
from monai.transforms import LoadImaged

from benchmarks.nnunet import programs
from monai_triton import export as export_set
from monai_triton_server.demo.phantom import Phantom
from tests.client.cohort.exporting.reading import cases_of, on_grid, read_json
from tests.server.sources.oracles import require_oracles
from tests.support import run, save_nifti, snapshot, tool
from tests.support.cohort import AFFINE, block, command, edit_mask
from tests.support.dicom import POSES, itk_volume, posed, write_series
from tests.support.study import write_manifest

SHEARED = AFFINE + np.outer((0, 1.5, 0, 0), (0, 0, 1, 0))


def voxels_of(file):
    return np.asarray(nibabel.load(file).dataobj)


def pair(dataset, case):
    return dataset / f"imagesTr/{case}_0000.nii.gz", dataset / f"labelsTr/{case}.nii.gz"


def test_images_and_corrected_masks_lie_on_one_grid_and_monai_loads_them(out, dataset):
    masks = [block(seed).spleen for seed in range(3)]
    masks[1] = edit_mask(out / "p1_mask.nii.gz")  # which no run has seen
    before = snapshot(out)
    with pytest.warns(UserWarning, match="nothing tells the patient of 2 case"):
        found = export_set(str(out), out=str(dataset))
    assert [row["corrected"] for row in found] == [False, True, False] and snapshot(out) == before
    assert cases_of(dataset) == ["p0", "p1", "p2"]
    for seed, mask in enumerate(masks):
        (image, affine), (labels, its) = map(itk_volume, pair(dataset, f"p{seed}"))
        assert np.array_equal(image, block(seed).voxels) and np.array_equal(labels, mask)
        assert np.array_equal(affine, its) and np.allclose(affine, AFFINE)
    stated = read_json(dataset)
    assert (stated["channel_names"], stated["labels"]) == (
        {"0": "CT"},
        {"background": 0, "spleen": 1},
    )
    assert "Model-labelled by bright v1: 2 mask(s) are as predicted, and 1" in stated["description"]
    origins = read_json(dataset, "origin")["cases"].values()
    assert [origin["corrected"] for (origin,) in origins] == [False, True, False]
    entries = load_decathlon_datalist(dataset / "datalist.json")
    loaded = LoadImaged(["image", "label"])(entries[1])
    assert np.array_equal(loaded["label"], masks[1]) and loaded["corrected"]
    assert np.array_equal(loaded["image"], block(1).voxels)
    assert [*map(len, datafold_read(str(dataset / "datalist.json"), str(dataset), 2))] == [2, 1]


def test_a_mask_from_dicom_is_flipped_against_dcm2niix_but_its_export_is_not(
    bright, export, dataset, tmp_path
):
    write_series(block().voxels, AFFINE, tmp_path / "ct")
    run(tool("dcm2niix"), "-f", "theirs", "-o", tmp_path, tmp_path / "ct")
    theirs = nibabel.load(tmp_path / "theirs.nii")
    truth = theirs.get_fdata() > 50
    bright(tmp_path / "ct", "-o", tmp_path / "out")
    own = voxels_of(mask := tmp_path / "out/ct_mask.nii.gz")
    assert not np.array_equal(own, truth) and np.array_equal(own[:, ::-1], truth)
    assert np.array_equal(on_grid(mask, theirs.shape, theirs.affine), truth)
    export()
    image, labels = map(nibabel.load, pair(dataset, "ct"))
    assert np.array_equal(image.dataobj, theirs.get_fdata()) and np.array_equal(
        labels.dataobj, truth
    )
    assert np.allclose([image.affine, labels.affine], theirs.affine, atol=1e-3)


def test_every_order_and_grid_comes_out_in_one_order_with_true_values(
    bright, export, dataset, tmp_path
):
    scans, plain = tmp_path / "scans", block()
    turned = {"ras": AFFINE * (-1, -1, 1, 1), "spl": AFFINE[:, [2, 1, 0, 3]], "sheared": SHEARED}
    for name, affine in turned.items():
        save_nifti(Phantom(plain.voxels, None, affine), scans / f"{name}.nii")
    scaled = nibabel.Nifti1Image(2 * plain.voxels + 2048, AFFINE)
    scaled.header.set_slope_inter(0.5, -1024)
    nibabel.save(scaled, scans / "scaled.nii")
    for name in ("a", "b"):
        write_series(plain.voxels, AFFINE, scans / name)
    bright(scans, "-o", tmp_path / "out", "--format=nrrd")
    export()
    for name, affine in (turned | {"scaled": AFFINE, "a": AFFINE}).items():
        image, mask = pair(dataset, name)
        assert nibabel.aff2axcodes(nibabel.load(image).affine) == ("L", "A", "S")
        assert np.array_equal(on_grid(image, plain.voxels.shape, affine), plain.voxels)
        assert np.array_equal(voxels_of(mask), voxels_of(image) > 50)
        first, second = (nibabel.load(file).header for file in (image, mask))
        differ = {key for key in first if first[key].tobytes() != second[key].tobytes()}
        assert differ == {"datatype", "bitpix", "descrip"}


def test_a_seg_that_only_comes_close_to_the_mask_is_not_exported_compared_or_measured(
    bright, export, dataset, tmp_path
):
    voxels = block().voxels
    voxels[12:18, 5:12, 4] = 900  # so bright that the new slices beside it are in the mask too
    write_series(voxels, AFFINE, tmp_path / "p", keep=[*range(0, 10, 2), *range(10, 20)])
    call = (tmp_path / "p", "-o", out := tmp_path / "out")
    bright(*call, "--format=dicom-seg")
    assert "--format nifti" in export(status=1).stderr
    assert "--format nifti" in command("compare", out, out, "-o", tmp_path / "c", status=1).stderr
    assert "--format nifti" in command("measure", out, status=1).stderr
    bright(*call, "--format=nifti")
    export()
    image, mask = map(voxels_of, pair(dataset, "p"))
    assert np.array_equal(mask, image > 50)


def test_a_patients_visits_share_a_fold_and_unsafe_names_are_mended(
    bright, export, dataset, tmp_path
):
    lines = [("case", "image", "Patient ID")]
    for seed, name in enumerate(["a b", "a_b", "a_b_seg", "sub-7_ses-1", "sub-7_ses-2"]):
        file = save_nifti(block(seed), tmp_path / f"{seed}.nii")
        lines.append((name, file, "P" * (seed in (0, 2))))
    for seed, (name, patient) in enumerate([("d1", "X1"), ("d2", "X2"), ("d3", "X1")], 5):
        write_series(block(seed).voxels, AFFINE, tmp_path / name, PatientID=patient)
        lines.append((name, name, ""))
    bright("--manifest", write_manifest(tmp_path / "cases.csv", *lines), "-o", tmp_path / "out")
    with pytest.warns(UserWarning, match="the patient of 1 case"):
        found = {row["case"]: row for row in export_set(tmp_path / "out", out=dataset)}
    folds = [{c for c, row in found.items() if row["fold"] == fold} for fold in range(5)]
    expected = [{"a b", "a_b_seg"}, {"d1", "d3"}, {"sub-7_ses-1", "sub-7_ses-2"}, {"a_b"}, {"d2"}]
    assert folds == expected
    names = cases_of(dataset)
    assert len(names) == 8 and not any(" " in name or name.endswith("_seg") for name in names)
    for split, own in zip(read_json(dataset, "splits_final"), folds, strict=True):
        assert set(split["val"]) == {found[case]["exported_as"] for case in own}
        assert sorted(split["train"] + split["val"]) == names


def test_channels_are_named_by_modality_only_where_that_shows(bright, export, dataset, tmp_path):
    airless = Phantom(block().voxels.clip(0) * 3, None, AFFINE)
    bright(
        save_nifti(airless, tmp_path / "a.nii"), "-o", tmp_path / "out", "--accept=not_hounsfield"
    )
    assert "--channels" in export().stderr and read_json(dataset)["channel_names"] != {"0": "CT"}
    export("--channels=CT")
    assert "needs 1 name" in export("--channels=T1,T2", status=2).stderr
    for modality in ("CT", "MR"):
        write_series(block().voxels, AFFINE, tmp_path / modality, Modality=modality)
        bright(tmp_path / modality, "-o", tmp_path / "out", "--accept=wrong_modality")
    assert "mix CT and MR" in export(status=2).stderr
    assert read_json(dataset)["channel_names"] == {"0": "CT"} and cases_of(dataset) == ["a"]


def test_its_copies_are_scans_only_for_one_who_names_them(bright, export, scans, out):
    export(to=scans / "set")
    assert bright(scans, "-o", out).stdout.count("done earlier") == 3
    assert len(list(out.glob("*_mask.nii.gz"))) == 3
    bright(scans / "set/imagesTr", "-o", again := out.with_name("again"))
    before = snapshot(scans)
    assert "holds the scan" in command("export", again, "-o", scans / "set", status=1).stderr
    assert snapshot(scans) == before


@pytest.mark.slow
def test_an_export_from_dicom_passes_nnunets_own_check(bright, export, dataset, tmp_path):
    require_oracles()
    for seed, pose in enumerate(POSES):  # with a gantry's tilt, and two visits of each patient
        scan = posed(pose, seed=seed)
        write_series(scan.voxels, scan.affine, tmp_path / "scans" / pose, PatientID=f"P{seed // 2}")
    save_nifti(Phantom(block().voxels, None, SHEARED), tmp_path / "scans/sheared.nii")
    bright(tmp_path / "scans", "-o", tmp_path / "out")
    edit_mask(tmp_path / "out/prone_mask.nii.gz", value=7)
    export("--number-cases", tmp_path / "key.csv")
    env = programs.environment(tmp_path / "nnunet") | {"nnUNet_raw": str(dataset.parent)}
    program = programs.ORACLES / "bin/nnUNetv2_plan_and_preprocess"
    flags = ("-d", 7, "--verify_dataset_integrity", "-c", "3d_fullres", "-npfp", 1, "-np", 1)
    said = run(sys.executable, program, *flags, env=env | {"nnUNet_def_n_proc": "1"}).stdout
    assert "verify_dataset_integrity Done" in said and "mismatch" not in said
    made = tmp_path / "nnunet" / dataset.name
    plan = read_json(made, "nnUNetPlans")["configurations"]["3d_fullres"]
    assert plan["normalization_schemes"] == ["CTNormalization"]
    assert read_json(made, "splits_final") == read_json(dataset, "splits_final")
    assert sorted(file.stem for file in made.glob("*3d_fullres/*.pkl")) == cases_of(dataset)
    assert len(cases_of(dataset)) == 7
