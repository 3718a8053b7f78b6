"""Two results folders of one study. In `b`, each mask was corrected in another way."""

import shutil

import numpy as np
import pytest

from tests.support.cohort import command, edit_mask
from tests.support.study import write_study

NAMES = ("001", "002", "003", "004", "005")


@pytest.fixture(scope="package")
def scored_twice(server, tmp_path_factory):
    top = tmp_path_factory.mktemp("compared")
    given = ("--manifest", write_study(top, NAMES), "--url", server.grpc_url, "--model=bright")
    command("segment", *given, "-o", top / "a")
    shutil.copytree(top / "a", top / "b")
    for seed, name in enumerate(NAMES):
        at = np.s_[4 : 6 + seed * 2, 5:12, 3 : 4 + seed * 2] if seed else np.s_[9:10, 5:12, 3:16]
        edit_mask(top / f"b/{name}_mask.nii.gz", at, value=not seed)
    for folder in "ab":
        command("evaluate", top / folder, "--corrected")
    return top


@pytest.fixture
def top(scored_twice, tmp_path):
    """A copy of the study, with `a` and `b` in it."""
    return shutil.copytree(scored_twice, tmp_path / "study")
