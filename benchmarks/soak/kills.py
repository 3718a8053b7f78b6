"""SIGKILL for each process in turn, in the middle of a cohort."""

import contextlib
import subprocess
import time
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.serve import BIN, Serve, wait_until
from benchmarks.soak import require
from benchmarks.tables import table
from monai_triton import Client, ServerError
from monai_triton.finding.reading import read_scan
from monai_triton.rpc.region import PREFIX, SHM_FOLDER
from monai_triton_server.demo.phantom import Phantom, make_phantom
from monai_triton_server.engine.mask.agreement import dice

_VICTIMS = ("spleen_seg", "segmentation_3d", "tritonserver", "the client")
_DEADLINE_S, _RECOVERY_S = 60, 30


def _answers(server: Serve) -> bool:
    with (
        Client(server.grpc_url, timeout=2, transport="wire") as client,
        contextlib.suppress(ServerError),
    ):
        return client.segment(np.zeros((8, 8, 8))).mask.shape == (8, 8, 8)
    return False


def _whole_masks(out: Path, phantoms: list[Phantom]) -> int:
    files = sorted(out.glob("*_mask.nii.gz"))
    for file in files:
        truth = phantoms[int(file.name.split("_")[0])].spleen
        require(dice(read_scan(file).voxels, truth) > 0.95, f"{file.name} is whole and right")
    return len(files)


def _kill(server: Serve, victim: str, scans: Path, phantoms: list[Phantom]) -> list[str]:
    out = scans.with_name(victim)
    command = [BIN / "monai-triton", "segment", scans, "-o", out, "--url", server.grpc_url]
    with subprocess.Popen(
        [*map(str, command), f"--timeout={_DEADLINE_S}", "--jobs=2"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as client:
        try:
            wait_until(lambda: _whole_masks(out, phantoms))
            calls = server.network_calls()
            wait_until(lambda: server.network_calls() > calls)
            killed_at = time.monotonic()
            (client if victim == "the client" else server.child(victim)).kill()
            wait_until(lambda: _answers(server), _RECOVERY_S)
            recovery_s = time.monotonic() - killed_at
            said, _ = client.communicate(timeout=_DEADLINE_S + 10)
        finally:
            client.kill()
    require(recovery_s < _RECOVERY_S and "Traceback" not in said, f"a clean recovery: {said}")
    wait_until(lambda: not list(SHM_FOLDER.glob(f"{PREFIX}{client.pid}_*")), 10)
    masks = _whole_masks(out, phantoms)
    require(
        victim == "the client" or (client.returncode, masks) == (0, len(phantoms)),
        f"no scan is lost: {said}",
    )
    return [
        victim if " " in victim else f"`{victim}`",
        f"{recovery_s:.1f} s",
        f"{masks} of {len(phantoms)}",
    ]


def kills(server: Serve, work: Path) -> str:
    """Kill each process in the middle of a cohort, and check what was written."""
    phantoms, scans = [make_phantom(seed) for seed in range(5)], work / "scans"
    scans.mkdir()
    for index, phantom in enumerate(phantoms):
        nibabel.save(nibabel.Nifti1Image(phantom.voxels, phantom.affine), scans / f"{index}.nii")
    rows = [_kill(server, victim, scans, phantoms) for victim in _VICTIMS]
    return table(["Killed", "The server answers after", "Masks written, all whole and right"], rows)
