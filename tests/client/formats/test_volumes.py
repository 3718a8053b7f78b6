"""A series that holds several volumes, or less than one."""

import json
import re

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from monai_triton import ScanError
from monai_triton.finding.reading import read_scan
from tests.support import run, tool
from tests.support.cohort import AFFINE, block, command, rows, volume_ml, volumes
from tests.support.dicom import raw, write_enhanced, write_series
from tests.support.sweeps import sweep

NUMBERINGS = {
    "one after the other": lambda phase, k: 20 * phase + k + 1,
    "each from 1": lambda phase, k: k + 1,
    "by position": lambda phase, k: 2 * k + phase + 1,
    "there and back": lambda phase, k: 40 - k if phase else k + 1,
    "shuffled": lambda phase, k: int(np.random.default_rng(1).permutation(40)[20 * phase + k]),
    "none": lambda phase, k: None,
}
TAGS = {
    "AcquisitionNumber": (1, 2),
    "EchoNumbers": (1, 2),
    "EchoTime": ("2.3", "4.6"),
    "ImageType": (["ORIGINAL", "PRIMARY", "A"], ["ORIGINAL", "PRIMARY", "B"]),
    "TemporalPositionIdentifier": (1, 2),
    "AcquisitionTime": ("120000", "120035"),
    "TriggerTime": (0, 400),
    "ConvolutionKernel": ("B30f", "B70f"),
    "DiffusionBValue": (0, 800),
}


def write_passes(folder, passes, **shared):
    """Each pass is a phantom, how far it is shifted, and `write_series`' options."""
    shared |= {
        f"{n}UID": generate_uid() for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")
    }
    for number, (phantom, shift_mm, options) in enumerate(passes):
        affine = phantom.affine.copy()
        affine[2, 3] += shift_mm
        write_series(phantom.voxels, affine, folder, prefix=f"{9 - number}_", **shared | options)
    return folder


def two_phases(folder, shift_mm, numbering, tag=None):
    def options(phase):
        def change(dataset, k):
            dataset.InstanceNumber = NUMBERINGS[numbering](phase, k)

        return {"change": change} | ({tag: TAGS[tag][phase]} if tag else {})

    return write_passes(folder, [(block(n), n * shift_mm, options(n)) for n in range(2)])


def assert_read_apart(folder, phantoms):
    for number, phantom in enumerate(phantoms, 1):
        scan = read_scan(folder, series=f"volume={number}")
        assert np.array_equal(scan.voxels, phantom.voxels) and not scan.warnings
    with pytest.raises(ScanError, match=f"{len(phantoms)} volumes to choose from"):
        read_scan(folder)


@pytest.mark.parametrize(
    ("tag", "shift_mm"), [*zip(TAGS, [0, 0.5, 2.5] * 3, strict=True), ("AcquisitionNumber", 2.5)]
)
def test_a_tag_parts_the_volumes_whatever_the_numbering(tmp_path, tag, shift_mm):
    assert_read_apart(two_phases(tmp_path, shift_mm, "shuffled", tag), [block(0), block(1)])


@sweep(shift_mm=[0, 0.5, 2.3, 2.5, 32.5], numbering=NUMBERINGS)
def test_with_no_tag_passes_are_parted_or_refused_and_never_merged(tmp_path, numbering, shift_mm):
    two_phases(tmp_path, shift_mm, numbering)
    if shift_mm == 0 and numbering in ("each from 1", "shuffled", "none"):
        with pytest.raises(ScanError, match="duplicate slice positions"):
            read_scan(tmp_path)
    elif shift_mm == 2.5 and numbering in ("by position", "shuffled", "none"):
        # These headers are those of one pass with overlapping slices. Only the pixels differ.
        assert [w["code"] for w in read_scan(tmp_path).warnings] == ["alternating_slices"]
    else:
        found = [read_scan(tmp_path, series=f"volume={n}").voxels for n in (1, 2)]
        assert all(np.array_equal(voxels, block(n).voxels) for n, voxels in enumerate(found))


def test_echoes_within_phases_and_a_phase_in_slabs(tmp_path):
    def in_slabs(first):
        return lambda dataset, k: setattr(dataset, "AcquisitionNumber", first + k // 4)

    phantoms = [block(n) for n in range(4)]
    options = [{"EchoNumbers": e, "change": in_slabs(a)} for e in (1, 2) for a in (1, 6)]
    write_passes(tmp_path, [(p, 0, o) for p, o in zip(phantoms, options, strict=True)])
    assert_read_apart(tmp_path, phantoms)


@pytest.mark.parametrize("keep", [[8], [8, 9]])
def test_a_few_slices_of_another_acquisition_are_not_merged_in(tmp_path, keep):
    write_passes(
        tmp_path,
        [
            (block(0), 0, {"AcquisitionNumber": 1}),
            (block(1), 2.5, {"AcquisitionNumber": 2, "keep": keep}),
        ],
    )
    assert np.array_equal(read_scan(tmp_path, series="most-slices").voxels, block(0).voxels)


def test_slabs_stack_in_whatever_order_they_were_made(tmp_path):
    slabs = {2: range(7), 1: range(7, 13), 3: range(13, 20)}
    write_passes(
        tmp_path, [(block(), 0, {"keep": k, "AcquisitionNumber": n}) for n, k in slabs.items()]
    )
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)


def test_positions_rounded_to_millimetres_are_resampled(tmp_path):
    def change(dataset, k):
        dataset.ImagePositionPatient[2] = int(2.5 * k)

    write_series(block().voxels, AFFINE * (1, 1, 0.5, 1), tmp_path, change=change)
    assert [warning["code"] for warning in read_scan(tmp_path).warnings] == ["resampled_grid"]


def test_long_steps_where_the_numbers_skip_are_a_gap(tmp_path):
    def change(dataset, k):
        dataset.InstanceNumber = k + 1 + 100 * (k < 5)

    write_series(block().voxels, AFFINE, tmp_path, keep=[*range(14), 15, 17, 19], change=change)
    with pytest.raises(ScanError, match="a gap"):
        read_scan(tmp_path)


def test_a_phase_with_a_gap_does_not_spoil_the_other(tmp_path):
    holed = {"AcquisitionNumber": 2, "keep": [*range(8), *range(11, 20)]}
    write_passes(tmp_path, [(block(0), 0, {"AcquisitionNumber": 1}), (block(1), 2.5, holed)])
    assert np.array_equal(read_scan(tmp_path, series="volume=1").voxels, block(0).voxels)
    with pytest.raises(ScanError, match="a gap"):
        read_scan(tmp_path, series="volume=2")


@pytest.mark.parametrize(
    ("first", "second", "modality", "warned"),
    [
        (range(10), range(10, 20), "CT", []),
        (range(10, 20), range(10), "CT", []),
        (range(11), range(10, 20), "CT", ["images_passed_over"]),
        (range(0, 20, 2), range(1, 20, 2), "MR", []),
    ],
)
def test_acquisitions_that_make_one_volume_still_stack(tmp_path, first, second, modality, warned):
    parts = [
        (block(), 0, {"keep": k, "AcquisitionNumber": n}) for n, k in enumerate((first, second))
    ]
    scan = read_scan(write_passes(tmp_path, parts, Modality=modality))
    assert np.array_equal(scan.voxels, block().voxels)
    assert [warning["code"] for warning in scan.warnings] == warned


@sweep(
    numbering=["consecutive", "true", "none"],
    missing=[[9, 10, 11, 12], [9], [1, 2, 3, 4], [18], [5, 6, 8, 9], [7, 9, 11], range(2, 20, 3)],
)
def test_a_gap_is_refused_whatever_the_numbering(tmp_path, missing, numbering):
    def change(dataset, k):
        if numbering != "consecutive":
            dataset.InstanceNumber = k + 1 if numbering == "true" else None

    keep = [k for k in range(20) if k not in missing]
    write_series(block().voxels, AFFINE, tmp_path, keep=keep, change=change)
    with pytest.raises(ScanError, match=r"a gap|one regular pass"):
        read_scan(tmp_path)


def test_fine_slices_between_thick_ones_are_one_volume(tmp_path):
    def thickness(dataset, k):
        dataset.SliceThickness = 5 if 8 <= k <= 16 else 10

    keep = [*range(0, 8, 2), *range(8, 16), *range(16, 26, 2)]
    write_series(block(slices=25).voxels, AFFINE, tmp_path, keep=keep, change=thickness)
    scan = read_scan(tmp_path)
    assert scan.shape[2] == 25 and scan.warnings[0]["code"] == "resampled_grid"


def test_volumes_are_listed_chosen_and_named_apart_as_dcm2niix_has_them(bright, tmp_path):
    series = two_phases(tmp_path / "ct", 0, "one after the other", "EchoNumbers")
    listing = command("segment", series, "--dry-run", status=1).stdout
    assert re.findall(r"\((volume \d: echo \d)\), 20 slices", listing) == [
        "volume 1: echo 1",
        "volume 2: echo 2",
    ]
    lines = command("segment", series, "--dry-run", "--json", "--series=all").stdout.splitlines()
    assert [json.loads(line)["volume"] for line in lines] == [1, 2]
    assert "not chosen" in bright(series, "-o", tmp_path / "out", "--series=volume=2").stderr
    bright(series, "-o", tmp_path / "out", "--series=volume=1")
    run(tool("dcm2niix"), "-f", "echo%e", "-o", tmp_path, series)
    for number, row in enumerate(rows(tmp_path / "out"), 1):
        theirs = nibabel.as_closest_canonical(nibabel.load(tmp_path / f"echo{number}.nii"))
        ours = nibabel.as_closest_canonical(nibabel.load(tmp_path / "out" / row["outputs"]))
        assert row["outputs"] == f"ct_volume{number}_mask.nii.gz"
        assert np.array_equal(ours.get_fdata(), theirs.get_fdata() > 50)
    assert number == 2


def test_the_frames_of_one_file_may_be_several_volumes(bright, tmp_path):
    frames = [(block(n), k, "MIXED") for k in range(20) for n in range(3)]
    write_enhanced(tmp_path / "mr/all.dcm", frames, generate_uid())
    bright(tmp_path / "mr", "-o", tmp_path / "out", "--series=all")
    assert volumes(tmp_path / "out") == [volume_ml(block(n)) for n in range(3)]


@pytest.mark.parametrize("index", [0, 19])
def test_an_end_slice_that_is_lost_is_named(tmp_path, index):
    file = write_series(block().voxels, AFFINE, tmp_path)[index]
    dataset = pydicom.dcmread(file)
    del dataset.ImagePositionPatient
    dataset.save_as(file)
    (warning,) = read_scan(tmp_path).warnings
    assert f"{file.name} is an image with no position" in warning["message"]
    for name, kept in ((file.name, 0), ("odd-name", 0), ("x.dcm", 0), (file.name, 400)):
        file.unlink(missing_ok=True)
        dataset.save_as(file := tmp_path / name)
        file.write_bytes(file.read_bytes()[:kept].ljust(file.stat().st_size, b"\0"))
        with pytest.raises(ScanError, match=rf"{name}.*truncated"):
            read_scan(tmp_path)


@pytest.mark.parametrize("lost", [("RescaleSlope", "RescaleIntercept"), ("RescaleIntercept",)])
def test_slices_that_lost_their_rescale_are_refused(tmp_path, lost):
    def change(dataset, k):
        for keyword in lost * (k >= 10):
            delattr(dataset, keyword)

    write_series(block().voxels, AFFINE, tmp_path, change=change)
    with pytest.raises(ScanError, match="10 of its 20 slices lack the RescaleIntercept"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("keyword", "value", "refused"),
    [
        ("SliceThickness", b"5,25", False),
        ("SliceThickness", b"n/a", False),
        ("InstanceNumber", b"first", False),
        ("PixelSpacing", b"3,00\\4,00", False),
        ("RescaleIntercept", b"-1024,0", False),
        ("RescaleIntercept", b"-1,024", True),
        ("PixelSpacing", b"3,4", True),
        ("RescaleSlope", b"one", True),
    ],
)
def test_a_malformed_number_is_read_right_or_its_tag_is_named(tmp_path, keyword, value, refused):
    write_series(block().voxels, AFFINE, tmp_path, change=raw(keyword, value))
    if refused:
        with pytest.raises(ScanError, match=f"its {keyword} is malformed"):
            read_scan(tmp_path)
    else:
        scan = read_scan(tmp_path)
        assert np.array_equal(scan.voxels, block().voxels) and np.allclose(scan.affine, AFFINE)


@pytest.mark.parametrize(
    ("modality", "intercept", "doubted"), [("MR", 0, True), ("CT", 0, True), ("CT", -1024, False)]
)
def test_monochrome1_is_doubted_unless_it_gives_hounsfield_units(
    tmp_path, modality, intercept, doubted
):
    options = {"Modality": modality, "RescaleIntercept": intercept}
    write_series(
        block().voxels, AFFINE, tmp_path, PhotometricInterpretation="MONOCHROME1", **options
    )
    scan = read_scan(tmp_path)
    assert [w["code"] for w in scan.warnings] == ["inverted_greys"] * doubted
    assert doubted or np.array_equal(scan.voxels, block().voxels)


@sweep(tag=["AcquisitionTime", "AcquisitionNumber", None], turns=[2, 3])
def test_slabs_that_are_each_repeated_are_not_joined_across_time(tmp_path, turns, tag):
    def options(slab, turn):
        first = turns * slab + turn
        return {
            "keep": range(10 * slab, 10 * slab + 10),
            "change": lambda dataset, k: setattr(dataset, "InstanceNumber", 10 * first + k % 10),
        } | ({tag: f"12000{first}"} if tag else {})

    write_passes(tmp_path, [(block(t), 0, options(s, t)) for s, t in np.ndindex(2, turns)])
    with pytest.raises(ScanError, match="duplicate slice positions"):
        read_scan(tmp_path, series="most-slices")


@pytest.mark.parametrize(
    ("tag", "values"), [("SliceThickness", (10, 9.999999)), ("EchoTime", (2.3, 2.301))]
)
def test_rounding_noise_in_a_tag_parts_nothing(tmp_path, tag, values):
    def change(dataset, k):
        setattr(dataset, tag, values[k % 3 == 0 or k % 5 == 0])

    write_series(block().voxels, AFFINE, tmp_path, change=change, SliceThickness=10)
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)


@pytest.mark.parametrize(
    ("lost", "share"), [([9], 1), ([9], 0.5), ([4, 5, 6], 1), ([0], 1), ([19], 0.6)]
)
def test_pixels_that_run_into_zeros_are_named(tmp_path, lost, share):
    files = write_series(block().voxels, AFFINE, tmp_path)
    count = int(share * block().voxels[..., 0].nbytes)
    for index in lost:
        files[index].write_bytes(files[index].read_bytes()[:-count] + bytes(count))
    (warning,) = read_scan(tmp_path).warnings
    assert warning["code"] == "blank_slices"
    assert re.findall(r"IM\d+", warning["message"]) == [files[index].name for index in lost]


def test_an_mr_may_end_in_empty_slices(tmp_path):
    voxels = block().voxels
    voxels[..., [0, 1, 19]] = -1024
    write_series(voxels, AFFINE, tmp_path, Modality="MR")
    assert not read_scan(tmp_path).warnings


@pytest.mark.parametrize("stored_so", [True, False])
def test_a_change_of_intercept_is_refused_unless_the_pixels_follow_it(tmp_path, stored_so):
    def change(dataset, k):
        if k >= 10:
            dataset.RescaleIntercept = 0
            dataset.PixelData = (dataset.pixel_array - 1024 * stored_so).astype("i2").tobytes()

    write_series(block().voxels, AFFINE, tmp_path, change=change)
    if stored_so:
        assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)
    else:
        with pytest.raises(ScanError, match="on two scales"):
            read_scan(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"SliceThickness": 25, "SpacingBetweenSlices": 25}, "though SpacingBetweenSlices is 25"),
        (
            {"keep": range(0, 20, 2), "change": lambda d, k: setattr(d, "InstanceNumber", k)},
            "numbers skip",
        ),
        ({"ImageOrientationPatient": [1, 0, 0, 0.25, 0.968246, 0]}, "not perpendicular"),
        ({"SpacingBetweenSlices": 2}, None),
        ({"SliceThickness": 1}, None),
    ],
)
def test_geometry_that_contradicts_itself_is_flagged(tmp_path, options, cause):
    write_series(block().voxels, AFFINE, tmp_path, **options)
    found = [(w["code"], cause in w["message"]) for w in read_scan(tmp_path).warnings]
    assert found == [("spacing_conflict", True)] * bool(cause)
