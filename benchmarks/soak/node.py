"""The DICOM node is killed again and again, while the PACS and Triton each go away once."""

import io
import json
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray

from benchmarks.peers import Node, Orthanc, storescu
from benchmarks.serve import BIN, Serve, wait_until
from benchmarks.soak import require
from benchmarks.soak.refusals import ct_slice
from monai_triton import Client
from monai_triton_server.demo.phantom import centred_affine, make_phantom

_SENDERS, _QUIET_S = 4, 1.5
_SHAPE, _SPACING_MM = (62, 56, 40), (2.25, 2.5, 4.0)
_BATCH, _BETWEEN_BATCHES_S = 10, 0.5  # so that most kills find some series half received


@dataclass(frozen=True)
class _Series:
    study_uid: str
    files: list[Path]
    mask: NDArray[Any]  # slice, row, column


def _series(number: int, client: Client, work: Path) -> _Series:
    """A phantom's flank, with the mask that the idle server gives for its voxels."""
    affine = centred_affine(_SHAPE, _SPACING_MM, (-85, -28, 20))
    voxels, study_uid = make_phantom(number, _SHAPE, affine).voxels, f"2.25.7.{number}"
    steps = np.diag([-1, -1, 1]) @ affine[:3]  # DICOM's LPS
    (folder := work / f"series{number}").mkdir(parents=True)
    files = [folder / f"{index}.dcm" for index in range(_SHAPE[2])]
    for index, file in enumerate(files):
        attributes = {
            "StudyInstanceUID": study_uid,
            "FrameOfReferenceUID": f"2.25.8.{number}",
            "ImagePositionPatient": (steps @ (0, 0, index, 1)).round(4).tolist(),
            "ImageOrientationPatient": (steps[:, :2] / _SPACING_MM[:2]).T.ravel().tolist(),
            "PixelSpacing": list(_SPACING_MM[1::-1]),
            "Columns": _SHAPE[0],
            "Rows": _SHAPE[1],
            "SamplesPerPixel": 1,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "PixelData": voxels[:, :, index].T.astype("<i2").tobytes(),
        }
        file.write_bytes(ct_slice(100 + number, index, **attributes))
    mask = client.segment(voxels, affine=affine).mask.T
    require(mask.any(), "the phantom has a spleen")
    return _Series(study_uid, files, mask)


def _send(node: Node, series: _Series, stop: threading.Event) -> bool:
    """No image that was acknowledged is ever sent again. True if it was cut off midway."""
    left, cut = list(series.files), False
    while left and not stop.wait(_BETWEEN_BATCHES_S):
        batch = left[:_BATCH]
        done = storescu(node.port, batch)
        left = [file for file in left if file not in done]
        cut |= done != batch and left != series.files
    return cut


def _states(node: Node) -> list[str]:
    command = [str(BIN / "monai-triton"), "spool", str(node.spool), "--json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [json.loads(line)["state"] for line in lines]


def _results(pacs: Orthanc, series: _Series) -> int:
    """Checks the last of them."""
    segs = [pydicom.dcmread(io.BytesIO(content)) for content in pacs.files(series.study_uid)]
    require(segs, f"study {series.study_uid} has a result")
    require(len({seg.NumberOfFrames for seg in segs}) == len(segs), "no result came twice")
    frames = segs[-1].PerFrameFunctionalGroupsSequence
    sources = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    slices = [int(image.ReferencedSOPInstanceUID.rpartition(".")[2]) for image in sources]
    require(sorted(slices) == list(range(len(series.files))), "the last result has every slice")
    require(np.array_equal(segs[-1].pixel_array, series.mask[slices]), "it has the right mask")
    return len(segs)


def _disturb(node: Node, pacs: Orthanc, server: Serve, count: int, kills: int) -> None:
    """The kills are spread over the arrivals. Each outage lasts until the node has met it."""
    chance = random.Random(0)
    for kill in range(kills):
        arrivals = 1 + kill * (count - _SENDERS) // kills
        wait_until(lambda: node.count("receiving from") >= arrivals, 120)  # noqa: B023
        time.sleep(chance.uniform(0.5, 2.5))
        node.kill()
        if kill == kills // 2:  # the launcher starts it again
            server.child("tritonserver").kill()
        node.start()
        if kill == kills // 2:
            wait_until(lambda: node.count("waiting for the model"))
        elif kill == 0:
            pacs.stop()
        elif kill == max(kills - 3, kills // 2 + 1):
            wait_until(lambda: node.count("not delivered yet"), 120)
            pacs.start()


def node_under_fire(server: Serve, work: Path, count: int, kills: int) -> str:
    """Send `count` series, and check what the PACS has in the end."""
    with Client(server.grpc_url) as client:
        cohort = [_series(number, client, work) for number in range(count)]
    stop, started = threading.Event(), time.monotonic()
    with (
        Orthanc(work / "orthanc") as pacs,
        Node(work, server.grpc_url, pacs.address, f"--quiet-seconds={_QUIET_S}") as node,
        ThreadPoolExecutor(_SENDERS) as senders,
    ):
        try:
            sending = [senders.submit(_send, node, series, stop) for series in cohort]
            _disturb(node, pacs, server, count, kills)
            cut = sum(future.result(300) for future in sending)
        finally:
            stop.set()
        wait_until(lambda: not {"waiting", "sending"} & set(_states(node)), 300)
        seconds = time.monotonic() - started
        require(_states(node) == ["delivered"] * count, f"all are delivered: {node.said}")
        results = sum(_results(pacs, series) for series in cohort)
    require(cut, "some kill came in the middle of a series")
    require("Traceback" not in node.said, f"the node's log is clean: {node.said}")
    return (
        f"{count} series from {_SENDERS} senders in {seconds:.0f} s, with {kills} kills of the node, "
        f"which cut {cut} series off midway. All {count} ended with their right, whole SEG in the "
        f"PACS, which got {results - count} further SEG(s) of a part of a series."
    )
