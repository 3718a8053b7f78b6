"""Has a release's own code store one of everything: `python -m tests.stored.make COMMIT VERSION`.

Run it once for each release, and commit the archive. Never make an earlier one again.
"""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
from unittest import mock

import requests
import torch

from benchmarks.nnunet import seeded
from benchmarks.parts.review import reviewing
from benchmarks.peers import Node
from benchmarks.serve import Serve, wait_until
from monai_triton_server.demo.phantom import Phantom
from tests.client.formats.test_volumes import two_phases
from tests.client.node.conftest import Pacs, listed, reaches, send
from tests.client.web.viewers import gateway, plugin
from tests.stored.archives import FOLDER, home_of
from tests.support import ROOT, left_flank, run, save_nifti
from tests.support.bundles import (
    bright_bundle,
    image,
    invert,
    pred,
    seed_weights,
    write_bundle,
)
from tests.support.cohort import AFFINE, block, edit_mask, rows, save_rows
from tests.support.dicom import write_series
from tests.support.study import save_labels, shifted, write_manifest

FIRST = "0.1.0"  # it had only bundles, and only `segment`
FORMATS = [f"--format={name}" for name in ("nifti", "nrrd", "dicom-seg", "rtstruct")]
FOLDS = """
network:
  UNet: {spatial_dims: 3, in_channels: 1, out_channels: 3, channels: [4, 8], strides: [2], norm: batch}
weights: [fold0.pt, fold1.pt]
modality: CT
transforms:
  - Orientationd: {axcodes: RAS}
  - Spacingd: {pixdim: [3.3, 3.4, 4.6]}
  - ScaleIntensityRanged: {a_min: -200, a_max: 200, b_min: -9, b_max: 9, clip: true}
window: {roi_size: [32, 32, 32]}
flips: [0]
labels: {1: left, 2: right}
"""


def install(commit, top):
    """The `bin` folder of a virtual environment with that commit's code, and our libraries."""
    top.mkdir()
    code = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", top], input=code.stdout, check=True)
    venv.create(top / "venv", symlinks=True)
    # TorchScript records its sources' paths, which would otherwise be this checkout's.
    (top / "libraries").symlink_to(sysconfig.get_path("purelib"))
    (packages,) = top.glob("venv/lib/*/site-packages")
    (packages / "release.pth").write_text(f"{top}/client\n{top}/server\n{top}/libraries\n")
    for name in ("monai-triton", "monai-triton-server"):
        module = name.replace("-", "_")
        (file := top / "venv/bin" / name).write_text(
            f"#!{top}/venv/bin/python\nfrom {module}.cli import main; main()"
        )
        file.chmod(0o755)
    return top / "venv/bin"


def whole_seconds(folder):
    """Records hold their scans' times, and a tar file does not keep every digit of those."""
    for file in folder.rglob("*"):
        os.utime(file, (1_700_000_000, 1_700_000_000))


def repository(home, programs, release):
    """Gives the names of its models. Their sources are kept, to be added again."""

    def server(*arguments):
        run(programs / "monai-triton-server", *arguments, "--repository", home / "models")

    sources, scan = home / "sources", left_flank(shape=(50, 42, 30))
    save_nifti(scan, home / "scan.nii.gz")
    server("add", bright_bundle(sources / "bright"), "--no-check")
    scale = image("ScaleIntensityRanged", a_min=-200, a_max=200, b_min=-9, b_max=9, clip=True)
    pre = [image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[3.3, 3.4, 4.6]), scale]
    post = [pred("Activationsd", softmax=True), invert(False), pred("AsDiscreted", argmax=True)]
    bundle = write_bundle(sources / "bundle", pre, post)
    for seed, file in enumerate(("bundle/models/model.pt", "fold0.pt", "fold1.pt")):
        seed_weights(bundle, sources / file, scan.voxels[None], scan.affine, seed)
    server("add", bundle, "--file-endpoint")
    if release == FIRST:
        return ["bundle"]
    server("add", bundle, "--weights", sources / "fold0.pt", "--no-check")
    server("remove", "bundle", "--version=2")
    (sources / "folds.yaml").write_text(FOLDS)
    server("add", sources / "folds.yaml")
    plans = seeded.plans((32, 32, 32), (4.6, 3.4, 3.3), (4, 8))
    nnunet = seeded.write_results(sources, plans, seeded.dataset(2), folds=(0, 1), mirror_axes=(0,))
    server("add", nnunet, "--name=nnunet", "--no-check")
    weights = seeded.write_task(sources / "weights", "total_mr", (32, 32, 32), (4, 8))
    server("add", "total_mr", "--weights", weights, "--no-check")
    return ["bundle", "folds", "nnunet", "total_mr"]


def first_folders(home, segment):
    """Of every format; with text to escape and a failed scan; and with two phases taken as one."""
    scans, odd = home / "scans", home / "odd"
    for seed in range(2):
        save_nifti(block(seed), scans / f"nifti/p{seed}.nii.gz")
    write_series(block(2).voxels, AFFINE, scans / "dicom/p2")
    write_series(block(3).voxels, AFFINE, scans / "dicom/p3", keep=[*range(10), *range(10, 20, 2)])
    write_series(block().voxels, AFFINE, odd / "a", SeriesDescription="""=<b>"it's" &#39;""")
    save_nifti(Phantom(block().voxels[:, :, :9], None, AFFINE), odd / "cut's é.nii")
    (odd / 'B "bad".nii').touch()
    two_phases(home / "phases", 2.5, "one after the other", "AcquisitionNumber")
    for folder in (scans, odd, home / "phases"):
        whole_seconds(folder)
    segment(scans / "nifti", "-o", home / "out")
    segment(scans / "dicom", "-o", home / "out", *FORMATS, "--preview")
    segment(home / "phases", "-o", home / "merged")
    segment(odd, "-o", home / "reviewed", "--identify", status=1)


def study(top, segment, programs, release):
    """Case 001 is edited and accepted, 002 is rejected, and the table has a column `note`."""
    images = {"001": "scans/001.nii.gz", "002": "scans/002.nii.gz", "003": "scans/003"}
    for seed, (case, file) in enumerate(images.items()):
        if case == "003":
            write_series(block(seed).voxels, AFFINE, top / file)
        else:
            save_nifti(block(seed), top / file)
        save_labels(shifted(seed), top / f"labels/{case}.nii.gz")
    whole_seconds(top)
    results, given = top / "results", [top / "scans"]
    if release != FIRST:
        lines = [(case, file, f"labels/{case}.nii.gz", "Bern") for case, file in images.items()]
        manifest = write_manifest(top / "cases.csv", ("case", "image", "reference", "site"), *lines)
        given = ["--manifest", manifest, "--probabilities", "--format=per-label"]
    segment(*given, "-o", results, *FORMATS[:2])
    edit_mask(results / "001_mask.nii.gz")
    save_rows(results, [row | {"note": f"note {n}"} for n, row in enumerate(rows(results), 1)])
    if release == FIRST:
        return
    segment(*given, "-o", results, *FORMATS[:2])
    run(programs / "monai-triton", "evaluate", results)
    with reviewing(results) as (url, _):
        for case, verdict in (("001", "accepted"), ("002", "accepted"), ("002", "rejected")):
            cases = {
                entry["id"]: entry for entry in requests.get(f"{url}api/cases").json()["cases"]
            }
            said = {"case": case, "state": cases[case]["state"]}
            requests.get(f"{url}api/view", said).raise_for_status()
            said |= {"verdict": verdict, "note": f"{verdict} é", "old_note": cases[case]["note"]}
            requests.post(f"{url}api/verdicts", json=said).raise_for_status()
        wait_until(lambda: rows(results)[1].get("verdict") == "rejected")


def spool(top, url):
    """A series in each state. The folder `sent` has their files, by that state."""

    def series(state, seed, **options):
        return write_series(block(seed).voxels, AFFINE, top / "sent" / state, **options)

    (pacs := Pacs()).start()
    options = ("--model=bright", "--series=all", "--format=dicom-sr")
    with Node(top, url, pacs.address, *options) as node:
        node.kill()
        node.start("--quiet-seconds=1")
        scout = {"keep": [0], "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
        states = {"delivered": {}, "passed_over": scout, "failed": {"keep": [0, 1, 2, 2, 3]}}
        for seed, (state, options) in enumerate((states | {"sending": {}}).items()):
            if state == "sending":
                pacs.stop()
            send(node, files := series(state, seed, **options))
            reaches(node, files, state)
        node.kill()
        node.start("--quiet-seconds=600")
        send(node, series("waiting", 4))
    (top / "node.log").unlink()
    return listed(node)


def labels(top, url):
    """Anna has uploaded the scan `liver 1`, and submitted two labels for it."""
    with gateway(url, top) as address:
        slicer = plugin().MONAILabelClient(address, str(top), "anna")
        slicer.upload_image(str(save_nifti(block(), top / "scan.nii.gz")), "liver 1")
        for voxels in (block().spleen, shifted(0)):
            label, info = save_labels(voxels, top / "label.nii.gz"), [{"name": "spleen", "idx": 1}]
            slicer.save_label("liver 1", str(label), params={"label_info": info})
    (top / "log").unlink()


def main(commit, release):
    torch.manual_seed(0)
    with home_of(release) as home, home_of("code") as code, contextlib.ExitStack() as stack:
        programs = install(commit, code / "release")
        for user in ("benchmarks.serve", "benchmarks.peers", "benchmarks.parts.review"):
            stack.enter_context(mock.patch(f"{user}.BIN", programs))
        stack.enter_context(mock.patch("tests.client.web.viewers.BIN", programs))
        models = repository(home, programs, release)
        with Serve(home / "models", code / "log") as server:

            def segment(*arguments, model="bright", **options):
                fixed = ("segment", "--url", server.grpc_url, "--model", model)
                run(programs / "monai-triton", *fixed, *arguments, **options)

            for model in models:
                segment(home / "scan.nii.gz", "-o", home / f"masks/{model}.nii.gz", model=model)
            program = (programs / "python", FOLDER / "program.py")
            scan = save_nifti(block(), code / "scan.nii.gz")
            use = run(*program, "use", server.grpc_url, server.http_url, scan, cwd=code)
            seen = {"surface": run(*program, "surface"), "use": use}
            seen = {name: json.loads(said.stdout) for name, said in seen.items()}
            assert all(each["from"].startswith(str(code)) for each in seen.values())
            seen = {name: each["saw"] for name, each in seen.items()}
            study(home / "study", segment, programs, release)
            if release == FIRST:
                first_folders(home, segment)
            else:
                seen["spool"] = spool(home / "node", server.grpc_url)
                labels(home / "gateway", server.grpc_url)
        (home / "seen.json").write_text(json.dumps(seen, indent=1))
        with tarfile.open(FOLDER / f"{release}.tar.xz", "x:xz") as archive:
            archive.add(home, ".")


if __name__ == "__main__":
    main(*sys.argv[1:])
