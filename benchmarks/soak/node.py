"""The DICOM node is killed again and again, the PACS and Triton go away, and senders break off."""

import contextlib
import io
import json
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pynetdicom.association import Association

from benchmarks.peers import Node, Orthanc, associate, drop, store, storescu
from benchmarks.serve import BIN, Serve, wait_until
from benchmarks.soak import require
from benchmarks.soak.refusals import ct_slice
from monai_triton import Client
from monai_triton_server.demo.phantom import centred_affine, make_phantom

_SENDERS, _QUIET_S = 4, 1.5
_SHAPE, _SPACING_MM = (62, 56, 40), (2.25, 2.5, 4.0)
_BATCH, _BETWEEN_BATCHES_S = 10, 0.5  # so that most kills find some series half received
_PART = 21  # the images after which a sender stalls or breaks off
_FAULTS = ("aborts", "drops", "stops backwards", "stalls until a kill", "stalls")


@dataclass(frozen=True)
class _Series:
    study_uid: str
    files: list[Path]
    mask: NDArray[Any]  # slice, row, column


def _series(number: int, client: Client, work: Path, **stated: int) -> _Series:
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
        file.write_bytes(ct_slice(100 + number, index, **attributes, **stated))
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


def _send_part(node: Node, files: list[Path]) -> Association:
    """The association is left open."""
    images = list(map(pydicom.dcmread, files))
    association = associate(node.port, images, "FLAKY")
    require({store(association, image) for image in images} == {0}, "the node takes a part")
    return association


def _break_off(node: Node, faulty: dict[str, _Series]) -> None:
    """Nothing in these series' headers says how long they are."""
    _send_part(node, faulty["aborts"].files[:_PART]).abort()
    _send_part(node, faulty["aborts"].files[_PART : _PART + 1]).release()  # one more image
    drop(_send_part(node, faulty["drops"].files[:_PART]))
    _send_part(node, faulty["stops backwards"].files[::-1][:_PART]).release()
    _send_part(node, faulty["stalls until a kill"].files[:_PART])


def _stall_and_finish(node: Node, pacs: Orthanc, faulty: dict[str, _Series]) -> None:
    """One more sender stalls beyond the quiet time. Then the rest of each series comes."""
    stalled = _send_part(node, faulty["stalls"].files[:_PART])
    until = time.monotonic() + 2 * _QUIET_S
    for fault, series in faulty.items():
        if fault == "stalls":
            time.sleep(max(until - time.monotonic(), 0))
            drop(stalled)
        require(not pacs.files(series.study_uid), f"nothing goes out when a sender {fault}")
        files = series.files[::-1] if fault == "stops backwards" else series.files
        _send_part(node, files[_PART + (fault == "aborts") :]).release()


def _lines(node: Node) -> list[dict[str, Any]]:
    command = [str(BIN / "monai-triton"), "spool", str(node.spool), "--json"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def _states(node: Node) -> Counter[str]:
    return Counter(line["state"] for line in _lines(node))


def _reach(node: Node, states: dict[str, int]) -> None:
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: _states(node) == states, 300)
        return
    require(False, f"the spool has {states}, not {_states(node)}: {node.said}")


def _check_result(pacs: Orthanc, series: _Series) -> None:
    segs = [pydicom.dcmread(io.BytesIO(content)) for content in pacs.files(series.study_uid)]
    sizes = [seg.NumberOfFrames for seg in segs]
    require(sizes == [len(series.files)], f"{series.study_uid} has one whole result, not {sizes}")
    frames = segs[0].PerFrameFunctionalGroupsSequence
    sources = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    slices = [int(image.ReferencedSOPInstanceUID.rpartition(".")[2]) for image in sources]
    require(sorted(slices) == list(range(len(series.files))), "its result has every slice")
    require(np.array_equal(segs[0].pixel_array, series.mask[slices]), "it has the right mask")


def _disturb(node: Node, pacs: Orthanc, server: Serve, count: int, kills: int) -> None:
    """The kills are spread over the arrivals. Each outage lasts until the node has met it."""
    chance = random.Random(0)
    for kill in range(kills):
        arrivals = 1 + kill * (count - _SENDERS) // kills
        wait_until(lambda: node.count("receiving from STORESCU") >= arrivals, 120)  # noqa: B023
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
        # These come in batches, each released in good order, so only a count shows their end.
        cohort = [_series(n, client, work, ImagesInAcquisition=_SHAPE[2]) for n in range(count)]
        faulty = {fault: _series(n, client, work) for n, fault in enumerate(_FAULTS, count)}
    stop, started = threading.Event(), time.monotonic()
    with (
        Orthanc(work / "orthanc") as pacs,
        Node(work, server.grpc_url, pacs.address, f"--quiet-seconds={_QUIET_S}") as node,
        ThreadPoolExecutor(_SENDERS) as senders,
    ):
        try:
            _break_off(node, faulty)
            sending = [senders.submit(_send, node, series, stop) for series in cohort]
            _disturb(node, pacs, server, count, kills)
            cut = sum(future.result(300) for future in sending)
        except TimeoutError:
            status = node.process.poll()
            require(False, f"the node goes on; its status is {status}, and its log: {node.said}")
        finally:
            stop.set()
        _reach(node, {"delivered": count, "held": len(faulty) - 1})
        _stall_and_finish(node, pacs, faulty)
        _reach(node, {"delivered": count + len(faulty)})
        seconds = time.monotonic() - started
        for series in (*cohort, *faulty.values()):
            _check_result(pacs, series)
    require(cut, "some kill came in the middle of a series")
    require("Traceback" not in node.said, f"the node's log is clean: {node.said}")
    return (
        f"{count} series from {_SENDERS} senders in {seconds:.0f} s, with {kills} kills of the node, "
        f"which cut {cut} series off midway. The senders of {len(faulty)} more stalled or broke off "
        f"after {_PART} images, and sent the rest at the end. All {count + len(faulty)} ended with "
        "their right, whole SEG in the PACS, which got no result of a part of a series."
    )
