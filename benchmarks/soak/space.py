"""A full disk and a small /dev/shm: real ones, mounted in a namespace that only the command sees."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.serve import BIN, FREE_PORTS, Serve
from benchmarks.soak import require
from benchmarks.tables import ROOT, table
from monai_triton import Client, ServerError
from monai_triton_server.demo.phantom import centred_affine, make_phantom

_UNSHARE = ("unshare", "--map-root-user", "--mount", "sh", "-c")


def _cramped(folder: object, size: str, *command: object) -> subprocess.CompletedProcess[str]:
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(folder)])
    script = f"{mount} && exec {shlex.join(map(str, command))}"
    return subprocess.run(
        [*_UNSHARE, script], capture_output=True, text=True, timeout=300, cwd=ROOT
    )


def space(server: Serve, repository: Path, work: Path) -> str:
    """The messages for a full disk and a small /dev/shm."""
    shape, scan, disk = (512, 512, 100), work / "ct.nii", work / "disk"
    disk.mkdir()
    if (trial := _cramped(disk, "1m", "true")).returncode:
        return f"Not run: this machine allows no mount namespace ({trial.stderr.strip()})."
    phantom = make_phantom(0, shape, centred_affine(shape, (0.78, 0.78, 2.5)))
    nibabel.save(nibabel.Nifti1Image(phantom.voxels, phantom.affine), scan)
    segment = (BIN / "monai-triton", "segment", scan, "--url", server.grpc_url, "--mode=fast", "-o")
    launcher = BIN / "monai-triton-server"
    cases = {
        "`segment` onto a full disk": (_cramped(disk, "8k", *segment, disk), 1, "No space left"),
        "`add` onto a full disk": (
            _cramped(
                disk, "8k", launcher, "add", "demo", "--no-check", "--repository", disk / "models"
            ),
            1,
            "No space left",
        ),
        "`serve` with a 64 MB /dev/shm": (
            _cramped("/dev/shm", "64m", launcher, "serve", "--repository", repository, *FREE_PORTS),
            1,
            "/dev/shm has 64 MB",
        ),
        "`segment` with a 64 MB /dev/shm of its own": (
            _cramped("/dev/shm", "64m", *segment, work / "mask.nii.gz"),
            0,
            "sent by wire, because.*/dev/shm",
        ),
        "A scan too large for the server's /dev/shm": (
            _cramped("/dev/shm", "300m", sys.executable, "-m", __name__, repository),
            0,
            "space.* in .*/dev/shm",
        ),
    }
    rows = []
    for name, (done, status, cause) in cases.items():
        lines = [line.strip() for line in done.stderr.splitlines() if re.search(cause, line)]
        clean = done.returncode == status and "Traceback" not in done.stderr
        require(clean and lines, f"{name} names the cause: {done.stderr}")
        rows.append([name, re.sub(r"grpc://\S+", "URL", lines[0].replace(f"{work}/", ""))])
    return table(["Case", "Message"], rows)


def _overfill(repository: Path) -> None:
    """In the namespace: a scan that does not fit fails with the cause, and the next one works."""
    with (
        Serve(repository, repository.with_name("cramped.log")) as server,
        Client(server.grpc_url) as client,
    ):
        try:
            client.segment(np.zeros((512, 512, 400), np.int16), affine=np.diag([0.8, 0.8, 0.6, 1]))
        except ServerError as error:
            print(error, file=sys.stderr)
        phantom = make_phantom()
        require(
            client.segment(phantom.voxels, affine=phantom.affine).mask.any(), "the next scan works"
        )


if __name__ == "__main__":
    _overfill(Path(sys.argv[1]))
