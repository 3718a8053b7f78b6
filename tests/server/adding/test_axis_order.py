"""A model that does not reorient gets its training set's voxel order, or refuses DICOM."""

import json
import pickle
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from benchmarks.nnunet import seeded
from monai_triton import Client, MonaiTritonError, ScanError
from monai_triton.core.card import ModelCard
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.removing.removal import remove
from monai_triton_server.repository import layout
from monai_triton_server.sources import find_source
from monai_triton_server.sources.axis_order import stated_order
from monai_triton_server.sources.base import SourceOptions
from tests.support import serving, snapshot
from tests.support.bundles import add_quick, checkout_models, pred, write_bundle
from tests.support.cohort import AFFINE, block
from tests.support.dicom import write_series

DATASET = "Dataset001_Seeded"


def turned(voxels, order, affine=AFFINE):
    image = nibabel.Nifti1Image(voxels, affine)
    return image.as_reoriented(ornt_transform(io_orientation(affine), axcodes2ornt(order)))


def write_cases(folder, *orders, suffix=".nii.gz", shape=(4, 5, 6)):
    folder.mkdir(parents=True, exist_ok=True)
    for number, order in enumerate(orders):
        nibabel.save(turned(np.ones(shape, np.uint8), order), file := folder / "made.nii")
        sitk.WriteImage(sitk.ReadImage(file), folder / f"case{number}{suffix}")
        file.unlink()
    return folder


@pytest.fixture
def model(tmp_path, monkeypatch):
    for kind in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{kind}", str(tmp_path / kind))
    return trained(tmp_path / "nnUNet_results")


def trained(root, reader="SimpleITKIO", patch=(16, 16, 16), **dataset):
    plans = seeded.plans(patch, [1] * len(patch), (4, 8), reader=reader)
    return seeded.write_results(root, plans, seeded.dataset(1) | dataset)


def found(source, tmp_path, stated=None, say=print):
    (source := find_source(str(source), tmp_path)).select(SourceOptions(), print)
    return source.axis_order(stated, say)


@pytest.mark.parametrize(
    ("order", "ending"), [("LAS", ".nii.gz"), ("PIL", ".nrrd"), ("SRA", ".mha")]
)
def test_the_order_is_that_of_the_validation_masks_in_a_folder_or_a_zip(tmp_path, order, ending):
    model = trained(tmp_path / "results", file_ending=ending)
    validation = write_cases(model / "fold_0/validation", order, order, suffix=ending)
    (validation / f"._case0{ending}").write_text("not an image")
    packed = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "results")
    assert found(model, tmp_path) == found(packed, tmp_path) == order


@pytest.mark.parametrize(
    ("folder", "suffix"),
    [
        (f"raw/{DATASET}/imagesTr", "_0000.nii.gz"),
        (f"nnUNet_raw/{DATASET}/imagesTr", "_0000.nii.gz"),
        (f"preprocessed/{DATASET}/gt_segmentations", ".nii.gz"),
    ],
)
def test_without_them_it_is_that_of_nnunets_other_folders(model, tmp_path, folder, suffix):
    write_cases(tmp_path / folder, "LAS", "LAS", suffix=suffix)
    assert found(model, tmp_path) == "LAS"
    other = seeded.dataset(1) | {"labels": {"background": 0, "another organ": 1}}
    (tmp_path / folder).with_name("dataset.json").write_text(json.dumps(other))
    with pytest.raises(MonaiTritonError, match=r"--like IMAGE.*--axis-order"):
        found(model, tmp_path)


@pytest.mark.parametrize(
    "kept",
    [
        {"sitk_stuff": {"direction": (0, 0, 1, 1, 0, 0, 0, -1, 0)}},
        {"sitk_stuff": {"direction": (-1, 0, 0, 0, -1, 0, 0, 0, 1), "original_orientation": "PIL"}},
        {"nibabel_stuff": {"original_affine": turned(block().voxels, "PIL").affine}},
    ],
)
def test_an_images_header_counts_before_its_labels(model, tmp_path, kept):
    write_cases(tmp_path / f"preprocessed/{DATASET}/gt_segmentations", "RAS")
    (cases := tmp_path / f"preprocessed/{DATASET}/nnUNetPlans_3d_fullres").mkdir()
    (cases / "case0.pkl").write_bytes(pickle.dumps(kept))
    assert found(model, tmp_path) == "PIL"


def test_mixed_orders_are_counted_even_where_one_folds_validation_has_one(model, tmp_path):
    write_cases(model / "fold_0/validation", "LAS")
    write_cases(tmp_path / f"raw/{DATASET}/imagesTr", "LAS", "RAS", "LAS", suffix="_0000.nii.gz")
    with pytest.raises(MonaiTritonError, match=r"2 LAS, 1 RAS. --axis-order LAS .* as-stored"):
        found(model, tmp_path)
    assert found(model, tmp_path, "as-stored") == "as-stored"


def test_raw_images_that_were_turned_after_the_training_do_not_count(model, tmp_path):
    write_cases(model / "fold_0/validation", "LAS")
    write_cases(tmp_path / f"raw/{DATASET}/imagesTr", "RAS", "RAS", suffix="_0000.nii.gz")
    assert found(model, tmp_path) == "LAS"
    assert found(model, tmp_path, "LPS", (said := []).append) == "LPS" and "has 1 LAS" in said[0]


def test_a_model_whose_order_nothing_shows_is_not_added(model, tmp_path):
    with pytest.raises(MonaiTritonError, match=r"--like IMAGE.*--axis-order as-stored"):
        add(str(model), tmp_path / "models", AddOptions(check=False), print)
    assert not list(tmp_path.glob("models/*/config.pbtxt"))


@pytest.mark.parametrize(
    ("reader", "shape", "expected"),
    [
        ("SimpleITKIO", (4, 5, 6), "LAS"),
        ("SimpleITKIO", (4, 5, 1), None),
        ("NibabelIOWithReorient", (4, 5, 6), None),
        ("NaturalImage2DIO", (4, 5, 6), None),
        ("Tiff3DIO", (4, 5, 6), None),
    ],
)
def test_only_volumes_that_are_read_as_stored_give_an_order(tmp_path, reader, shape, expected):
    model = trained(tmp_path, reader, (16, 16))
    write_cases(model / "fold_0/validation", "LAS", shape=shape)
    assert found(model, tmp_path) == expected


def test_like_takes_a_file_or_a_folder_that_shows_one_order(tmp_path):
    folder = write_cases(tmp_path / "images", "ASL", "ASL")
    (folder / "notes.txt").write_text("notes")
    assert stated_order(None, folder, print) == "ASL"
    assert stated_order(None, folder / "case1.nii.gz", print) == "ASL"
    write_series(block().voxels, AFFINE, tmp_path / "dicom")
    nibabel.save(nibabel.Nifti1Image(block().voxels, None), tmp_path / "unplaced.nii")
    refused = {
        tmp_path / "dicom": "DICOM does not show",
        tmp_path / "unplaced.nii": "states no orientation",
        tmp_path / "missing.nii": "No such file",
        write_cases(tmp_path / "mixed", "LAS", "LPS"): "1 LAS, 1 LPS",
    }
    for like, cause in refused.items():
        with pytest.raises(MonaiTritonError, match=cause):
            stated_order(None, like, print)
    with pytest.raises(MonaiTritonError, match="give one of them"):
        stated_order("LAS", folder, print)


@pytest.fixture(scope="module")
def shifting(tmp_path_factory):
    """Its label is each voxel whose next one along the second axis is bright."""
    network = {"_target_": "torch.nn.Conv3d", "kernel_size": [1, 3, 1], "padding": "same"}
    folder = tmp_path_factory.mktemp("shifting") / "shifting"
    write_bundle(folder, [], [pred("AsDiscreted", argmax=True)], classes=2, network=network)
    (weight := torch.zeros(2, 1, 1, 3, 1))[1, 0, 0, 2] = 1
    (folder / "models").mkdir()
    torch.save({"weight": weight, "bias": torch.tensor([0.0, -50])}, folder / "models/model.pt")
    return folder


def card_of(model):
    return ModelCard.from_parameters(layout.parameters(layout.read_config(model)))


def test_the_flag_by_which_clients_permute_a_scan_holds_for_every_version(shifting, tmp_path):
    assert "refuses DICOM" in add_quick(shifting, tmp_path)
    for order in ("las", "RAS"):
        assert "DICOM" not in add_quick(shifting, tmp_path, axis_order=order)
    remove(tmp_path, "a", 3, print)
    card = card_of(tmp_path / "a")
    assert [v["axis_order"] for v in card.versions.values()] == [None, "LAS"]
    assert not card.any_axis_order
    remove(tmp_path, "a", 1, print)
    assert "version 2 is up to date" in add_quick(shifting, tmp_path, axis_order="LAS")
    assert card_of(tmp_path / "a").any_axis_order
    assert "version 4 was added" in add_quick(shifting, tmp_path, axis_order="as-stored")
    assert not card_of(tmp_path / "a").any_axis_order


def test_an_order_cannot_be_lost_by_leaving_the_option_out(shifting, tmp_path):
    add_quick(shifting, tmp_path, axis_order="LAS")
    before = snapshot(tmp_path)
    with pytest.raises(MonaiTritonError, match="version 1 of a has the axis order LAS"):
        add_quick(shifting, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_checkouts_empty_version_has_no_order_to_lose(shifting, tmp_path):
    models = checkout_models(tmp_path / "models")
    said = add_quick(shifting, models, "spleen_seg", network_name="segmentation_3d")
    assert "version 1 was added" in said and not card_of(models / "spleen_seg").any_axis_order


@pytest.mark.ci
def test_each_version_gives_the_mask_of_its_own_order(shifting, tmp_path, monkeypatch):
    voxels, models = block().voxels, tmp_path / "models"
    write_series(voxels, AFFINE, dicom := tmp_path / "dicom")
    nibabel.save(turned(voxels, "LPS"), file := tmp_path / "lps.nii")
    nibabel.save(turned(voxels, "SLP"), sagittal := tmp_path / "slp.nii")
    add_quick(shifting, models)
    add_quick(shifting, models, axis_order="as-stored")
    like = write_cases(tmp_path / "training", "LAS") / "case0.nii.gz"
    add(str(shifting), models, AddOptions("a", like=like), print)
    to_the_front, to_the_back = (np.roll(voxels > 50, step, 1) for step in (-1, 1))
    with serving(models) as server, Client(server.grpc_url, model="a") as client:
        with pytest.raises(ScanError, match="--like") as refused:
            client.segment(dicom, version=1)
        assert refused.value.code == "voxel_order"
        for scan, version, accept in ((file, 1, ()), (dicom, 1, "voxel_order"), (dicom, 2, ())):
            result = client.segment(scan, version=version, accept=accept)
            assert np.array_equal(result.mask, to_the_front) and not result.report["proved"]
        for scan in (dicom, file):
            result = client.segment(scan)
            assert np.array_equal(result.mask, to_the_back)
            assert (result.report["axis_order"], result.report["proved"]) == ("LAS", True)
        expected = np.roll(nibabel.load(sagittal).get_fdata() > 50, -1, 1)
        assert np.array_equal(client.segment(sagittal, version=1).mask, expected)
        # As if version 2 were loaded just after the client has read the config of another.
        monkeypatch.setattr(
            "monai_triton.rpc.exchange.Exchange._memory_order", lambda *_: (1, 0, 2)
        )
        assert np.array_equal(client.segment(sagittal, version=2).mask, expected)
