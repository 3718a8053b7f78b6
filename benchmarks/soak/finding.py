"""Ten times the files take about ten times as long to find, however they lie."""

import gc
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.soak import require
from benchmarks.soak.refusals import ct_slice
from benchmarks.tables import duration, table
from monai_triton.core.contract import Limits
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.selection import parse_rules

_MOST_RATIO, _ROUNDS = 12, 5
Layout = Callable[[Path, int], tuple[list[str], int]]  # gives the arguments, and the scans in them


def _put(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def _nifti(folder: Path, count: int) -> tuple[list[str], int]:
    content = nibabel.Nifti1Image(np.zeros((2, 2, 2), np.int16), np.eye(4)).to_bytes()
    for number in range(count):
        _put(folder / f"p{number}/ct.nii", content)
    return [str(folder / "**/*.nii")], count


def _detached(header_name: str, data_name: str, header: bytes) -> Layout:
    def write(folder: Path, count: int) -> tuple[list[str], int]:
        for number in range(count // 2):
            _put(folder / header_name.format(number), header.replace(b"{}", b"%d" % number))
            _put(folder / data_name.format(number), bytes(16))
        return [str(folder)], count // 2

    return write


def _dicom(name: str, slices: int | None, way: str = "", **attributes: object) -> Layout:
    """`slices` to a series, or all in one."""

    def write(folder: Path, count: int) -> tuple[list[str], int]:
        each = slices or count
        for series, number in (divmod(index, each) for index in range(count)):
            own = {"SOPInstanceUID": f"2.25.{series + 1}.{number}", **attributes}
            _put(folder / name.format(series, number), ct_slice(series + 1, number, **own))
        typed = [str(file) for file in folder.iterdir()] if way == "shell" else [str(folder / way)]
        return typed, count // each

    return write


def _zipped(layout: Layout) -> Layout:
    def write(folder: Path, count: int) -> tuple[list[str], int]:
        scans = layout(folder / "loose", count)[1]
        return [shutil.make_archive(str(folder / "export"), "zip", folder / "loose")], scans

    return write


_PAIR = nibabel.nifti1.Nifti1PairHeader().binaryblock
_MHD = b"ObjectType = Image\nNDims = 3\nElementDataFile = {}.raw\n"
_LAYOUTS = {
    "NIfTI, a folder each, by a `**` glob": _nifti,
    "`.hdr`/`.img` pairs in one folder": _detached("{}.hdr", "{}.img", _PAIR),
    "The same in upper case, zipped": _zipped(_detached("{}.HDR", "{}.IMG", _PAIR)),
    "`.mhd`/`.raw` pairs in one folder": _detached("{}.mhd", "{}.raw", _MHD),
    "DICOM, many series in one folder, by a glob": _dicom("{}_{}.dcm", 4, "*.dcm"),
    "The same, named one by one": _dicom("{}_{}.dcm", 4, "shell"),
    "The same, zipped": _zipped(_dicom("{}_{}.dcm", 4)),
    "DICOM, a folder to a series, all with one UID": _dicom("{}/{}", 4, SeriesInstanceUID="2.25.9"),
    "DICOM, one series": _dicom("{}_{}", None),
    "DICOM, one series, a folder to a slice": _dicom("{1}/{0}", None),
}


def _seconds(typed: list[str], scans: int) -> float:
    gc.collect()
    gc.freeze()  # or each collection would walk torch's objects, which the command does not load
    started = time.process_time()
    found = Inputs(typed, [], parse_rules(["all"])).find(Limits()).scans
    seconds = time.process_time() - started
    require(
        len(found) == scans and not any(scan.error for scan in found), f"all is found in {typed[0]}"
    )
    return seconds


def finding(work: Path, count: int) -> str:
    """The time to find `count` files and ten times as many, in each layout."""
    rows = []
    for name, layout in _LAYOUTS.items():
        few, many = (layout(work / f"finding/{n}", n) for n in (count, 10 * count))
        # The small search is run ten times, so that both are exposed to noise for as long.
        rounds = [
            (sum(_seconds(*few) for _ in range(10)) / 10, _seconds(*many)) for _ in range(_ROUNDS)
        ]
        small, large = np.min(rounds, axis=0)
        shutil.rmtree(work / "finding")
        require(
            large <= _MOST_RATIO * small,
            f"{name}: finding is linear, but took {large / small:.1f} times as long",
        )
        rows.append([name, duration(small), duration(large), f"{large / small:.1f}x"])
    return table(["Layout", f"{count:,} files", f"{10 * count:,} files", "Ratio"], rows)
