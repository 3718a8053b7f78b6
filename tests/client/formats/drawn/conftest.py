"""One series, with its results in every format that holds a mask."""

import shutil

import pytest

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.references import Reference
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import write_series

LABELS = [{"name": "liver", "value": 1, "channel": 0}, {"name": "spleen", "value": 2, "channel": 0}]


@pytest.fixture(scope="package")
def series(server, tmp_path_factory):
    write_series(block().voxels, AFFINE, series := tmp_path_factory.mktemp("drawn") / "p")
    formats = [f"--format={name}" for name in ("nifti", "nrrd", "dicom-seg", "rtstruct")]
    model = ("--url", server.grpc_url, "--model=bright")
    command("segment", series, "-o", series.with_name("out"), *formats, *model)
    return series


@pytest.fixture
def results(series, tmp_path, monkeypatch):
    monkeypatch.setattr("monai_triton.cohort.steps.write._THUMBNAIL_SIZE", 48)
    return shutil.copytree(series.with_name("out"), tmp_path / "out")


@pytest.fixture(scope="package")
def read(series):
    """What a reference has for a label, as a model with the labels `known` would be scored."""
    out = series.with_name("out")
    case = StoredCase(out, Folder.read(out).masks("p"))

    def voxels(path, label="spleen", known=LABELS, **matches):
        known = known if isinstance(label, str) else [*known, label]
        name = label if isinstance(label, str) else label["name"]
        ignore = next((e for e in known if e["name"] == "ignore"), {})
        method = {
            "regions": [e for e in known if "values" in e],
            "ignore_label": ignore.get("value"),
        }
        (measured,) = case.record.report["labels"]
        labels = [measured | e for e in known if e is not ignore and "values" not in e]
        record = case.record.replace(report=case.record.report | {"labels": labels}, method=method)
        structures = Structures(record, {key: typed.split("+") for key, typed in matches.items()})
        reference = Reference.read(str(path), case, structures)
        region = reference.ignored() if name == "ignore" else reference.drawn_as(name)
        return region and region.within(tuple(slice(0, size) for size in case.grid.shape))

    return voxels
