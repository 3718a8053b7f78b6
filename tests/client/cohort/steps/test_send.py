"""Which failures end a run, and what the record says of them."""

import errno
import json

import numpy as np
import pytest

from monai_triton.cohort.record import changes
from monai_triton_server.demo.phantom import Phantom
from tests.support import save_nifti
from tests.support.cohort import AFFINE, TRUE, block, volumes


@pytest.mark.parametrize(
    ("number", "text", "tried"),
    [
        (errno.ENOSPC, "Auf dem Gerät ist kein Speicherplatz mehr verfügbar", 1),
        (errno.EIO, "No space left on device", 3),
    ],
)
def test_a_full_disk_stops_the_run_in_any_language(
    bright, scans, tmp_path, monkeypatch, number, text, tried
):
    real = changes._write

    def no_masks(path, content):
        if content.startswith(b"\x1f\x8b"):
            raise OSError(number, text)
        real(path, content)

    call = (scans, "-o", tmp_path / "out", "--jobs=1")
    with monkeypatch.context() as patch:
        patch.setattr(changes, "_write", no_masks)
        assert f"0 done, {tried} failed." in bright(*call, status=1).stderr
    bright(*call)
    assert volumes(tmp_path / "out") == TRUE


def test_a_refused_scan_is_recorded_with_the_servers_code_and_not_sent_again(
    bright, tmp_path, no_inference
):
    scan = Phantom(np.where(block().spleen, np.nan, 0).astype("f"), None, AFFINE)
    call = (save_nifti(scan, tmp_path / "ct.nii"), "-o", tmp_path / "out")
    bright(*call, status=1)
    record = json.loads((tmp_path / "out/reports/ct.json").read_text())
    assert (record["error_code"], record["transient"]) == ("not_finite", False)
    no_inference()
    assert "from an earlier run" in bright(*call, status=1).stderr
