"""What the headers of a series show to be missing, and the ordinary series in which nothing is."""

import pytest

from benchmarks.soak.refusals import ct_slice
from monai_triton.node.entries import SpoolEntry
from monai_triton.node.shortfall import shortfall

DERIVED = {"ImageType": ["DERIVED", "SECONDARY"]}


def run(first, count, step=1, **attributes):
    """One pass from the same height, numbered from `first`."""
    return [
        {"InstanceNumber": first + k * step, "ImagePositionPatient": [0, 0, k], **attributes}
        for k in range(count)
    ]


def counted(first, count, stated, acquisition=1, **attributes):
    return run(
        first, count, ImagesInAcquisition=stated, AcquisitionNumber=acquisition, **attributes
    )


def judged(folder, *study, entry=None):
    for number, images in enumerate(study):
        (folder / str(number)).mkdir()
        for k, attributes in enumerate(images):
            (folder / f"{number}/{k}.dcm").write_bytes(ct_slice(number, k, **attributes))
    return shortfall(entry or SpoolEntry(), folder / "0", list(folder.iterdir()))


SHORT = {
    "a late start": ("start at 6", run(6, 7)),
    "the second half": ("start at 7", run(7, 6)),
    "a late start in steps": ("start at 30", run(30, 6, 10)),
    "beside a series that ends elsewhere": ("start at 6", run(6, 7), run(1, 12)),
    "a first phase that ends early": ("skip from 7 to 13", run(1, 7) + run(13, 12)),
    "an acquisition's count": ("7 of the 12", counted(1, 7, 12)),
    "beside a whole one of that acquisition": (
        "7 of the 12",
        counted(1, 7, 12),
        counted(1, 12, 12),
    ),
    "a second phase's count": ("7 of the 12", counted(1, 12, 12) + counted(13, 7, 12, 2)),
    "a series' count": ("7 of the 12", run(1, 7, NumberOfSeriesRelatedInstances=12)),
    "a PET's count": ("7 of the 12", run(1, 7, Modality="PT", NumberOfSlices=12)),
    "a concatenation": ("1 of the 2", run(1, 1, NumberOfFrames=6, InConcatenationTotalNumber=2)),
}
WHOLE = {
    "from 0": [run(0, 7)],
    "in steps": [run(10, 7, 10)],
    "downwards": [run(7, 7, -1)],
    "with no numbers": [[image | {"InstanceNumber": None} for image in run(1, 7)]],
    "all with one number": [run(5, 7, 0)],
    "from a round number": [run(101, 24)],
    "from far on": [run(267, 20)],
    "after an earlier series": [run(13, 7), run(1, 12)],
    "a late start that a count explains": [counted(13, 7, 7)],
    "a reformat without its picture": [run(2, 7, **DERIVED)],
    "a hole in the numbers alone": [run(1, 12)[:4] + run(9, 12)[4:]],
    "two equal phases": [run(1, 7) + run(13, 7)],
    "a shorter second phase": [counted(1, 12, 12) + counted(13, 7, 7, 2)],
    "a count for each rotation": [counted(1, 12, 4)],
    "a count for all passes": [counted(1, 6, 12) + counted(7, 6, 12, 2)],
    "a count for two series": [counted(1, 7, 12), counted(1, 5, 12)],
    "a reformat with its source's count": [counted(1, 7, 60, **DERIVED)],
    "one file of many frames": [counted(3, 1, 12, NumberOfFrames=12)],
}


@pytest.mark.parametrize("case", SHORT)
def test_numbers_and_counts_show_a_series_to_be_short(case, tmp_path):
    cause, *study = SHORT[case]
    assert cause in judged(tmp_path, *study)


@pytest.mark.parametrize("case", WHOLE)
def test_an_ordinary_series_is_not_taken_for_a_part(case, tmp_path):
    assert judged(tmp_path, *WHOLE[case]) is None


@pytest.mark.parametrize(
    ("images", "held"),
    [
        (counted(1, 7, 7), False),
        (counted(1, 7, 4), True),
        ([own | {"NumberOfSeriesRelatedInstances": k} for k, own in enumerate(run(1, 7), 1)], True),
    ],
)
def test_only_a_count_that_all_images_state_clears_a_series_that_was_cut_off(
    images, held, tmp_path
):
    assert bool(judged(tmp_path, images, entry=SpoolEntry(cut=True))) == held


@pytest.mark.parametrize(
    "name",
    ["abdomen_512x512x109", "abdomen_slab_jpeg2000", "head_tilted_uneven", "enhanced_multiframe"],
)
def test_no_real_volume_is_taken_for_a_part(name, data, tmp_path):
    for number, file in enumerate((data / "data/dicom" / name).iterdir()):
        (tmp_path / f"{number}.dcm").symlink_to(file)
    assert shortfall(SpoolEntry(), tmp_path, []) is None
