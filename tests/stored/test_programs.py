"""A program that was written against a release sees all that it saw then."""

import json
import re
import sys

import nibabel
import numpy as np
import pytest

from tests.stored.archives import FOLDER
from tests.support import run, save_nifti
from tests.support.cohort import block, volume_ml


def program(*arguments, cwd=None):
    said = run(sys.executable, FOLDER / "program.py", *arguments, cwd=cwd)
    return json.loads(said.stdout)["saw"]


def lost(then, now, at=""):
    """Where `now` lacks or changes something of `then`. It may have more."""
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [x for k in then for x in lost(then[k], now.get(k, "absent"), f"{at}/{k}")]
    return [] if then == now else [f"{at}: was {then}, is {now}"]


@pytest.fixture(scope="module")
def surface():
    return program("surface")


def test_every_name_argument_and_flag_is_still_there(seen, surface):
    then = seen["surface"]
    assert "keep_largest" in then["classes"]["Client"]["segment"]
    assert "fast" in then["monai-triton"]["segment"]["--mode"]["choices"]
    assert "--no-check" in then["monai-triton-server"]["add"]
    # These have the same default in a new folder, and in any other the folder's own.
    remembered = (
        r"/(segment|run|segment_cohort)/-*(model|mode|preview|probabilities|formats)\b.*is None"
    )
    # --model may be repeated, and `receive` without it still takes spleen_seg.
    repeated = (
        r"/(segment|run|receive)/--model/shape/1: was False|/receive/--model/default.*is None"
    )
    # --reference may be repeated too, and a manifest or a dry run needs no SCAN or no -o.
    looser = r"/evaluate/--reference/shape/1: was False|/run/[^/]+/shape/2: was True"
    allowed = "|".join((remembered, repeated, looser))
    assert not [place for place in lost(then, surface) if not re.search(allowed, place)]


@pytest.mark.ci
def test_its_calls_give_the_same_masks_reports_and_errors(seen, served, tmp_path):
    scan = save_nifti(block(), tmp_path / "scan.nii.gz")
    now = program("use", served.grpc_url, served.http_url, scan, cwd=tmp_path)
    masks = [nibabel.load(file) for file in tmp_path.rglob("*_mask.nii.gz")]
    assert len(masks) == 3 and float(now["row"]["volume_ml"]) == volume_ml(block())
    for mask in masks:
        assert np.array_equal(mask.dataobj, block().spleen)
        assert np.allclose(mask.affine, block().affine)
    assert not [place for place in lost(seen["use"], now) if "/report/versions/" not in place]
