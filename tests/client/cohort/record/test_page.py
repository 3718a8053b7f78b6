"""index.html, as a browser shows it."""

import json
import os
import re
import shutil
import sys
import zipfile

from monai_triton_server.demo.phantom import Phantom
from tests.support import ROOT, run, save_nifti, tool
from tests.support.cohort import AFFINE, block, rows, study


def test_the_review_page_and_the_table_keep_text_as_text_and_patients_out(bright, server, tmp_path):
    study(tmp_path / "in/a", block(), description="=1+1<script>document.title='x'</script>")
    save_nifti(Phantom(block().voxels[:, :, :9], None, AFFINE), tmp_path / "in/z<b>cut.nii")
    (tmp_path / "in/zz.nii").touch()
    call = (
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--series",
        "most-slices",
        "--format",
        "nrrd",
        "--format",
        "nifti",
    )
    said = bright(*call, status=1)
    assert rows(tmp_path / "out")[0]["series_description"].startswith("'=1+1")
    written = b"".join(f.read_bytes() for f in (tmp_path / "out").rglob("*") if f.is_file())
    assert not re.search(
        "SECRET123|Jane", written.decode("latin-1") + said.stdout + said.stderr + server.said
    )
    alone = shutil.copy(tmp_path / "out/index.html", tmp_path / "alone.html")
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{alone.name}" onload="const d = this.contentDocument; document.body.innerText = JSON.stringify('
        "[d.title, [...d.querySelectorAll('article')].map(a => a.className),"
        "[...d.images].map(i => i.naturalWidth > 0),"
        "d.querySelectorAll('script, b').length, d.body.innerText.includes('z<b>cut')])\"></iframe>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files"
    root = ["--no-sandbox"] if os.geteuid() == 0 else []
    page = run(
        tool("chromium"),
        *flags.split(),
        *root,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        tmp_path / "frame.html",
    )
    seen = json.loads(re.search(r"<body>(.*)</body>", page.stdout, re.S)[1])
    assert seen == ["Segmentation review", ["failed", "flagged", "clear"], [True, True], 0, True]
    bright(*call, "--identify", status=1)
    assert rows(tmp_path / "out")[0]["patient_id"] == "SECRET123"


def test_the_pages_the_viewer_and_the_kernels_are_in_the_wheel(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name.rpartition("/")[2] for name in wheel.namelist()}
    assert {"page.html", "scores.html", "index.html", "review.js", "viewer.js"} <= names
    kernels = ROOT / "server/monai_triton_server/runtimes/native/kernels"
    assert {file.name for file in kernels.iterdir()} <= names
    assert sum(name.endswith(".so") for name in names) == 2
