"""Small files that claim much: each is refused at once, under `ulimit -v` and `timeout`."""

import gzip
import io
import re
import shlex
import struct
import subprocess
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import nibabel
import pydicom
from pydicom import uid

from benchmarks.serve import BIN
from benchmarks.soak import require
from benchmarks.tables import duration, table

_ADDRESS_SPACE_KB, _LIMIT_S = 3_000_000, 40
_SEQUENCE = struct.pack("<HH2sHI", 0x5200, 0x9230, b"SQ", 0, 0xFFFFFFFF)
_ITEM = struct.pack("<HHI", 0xFFFE, 0xE000, 0xFFFFFFFF)
_ATTRIBUTE = struct.pack("<HH2sH", 0x0029, 0x1001, b"LO", 0)


def ct_slice(series: int, number: int, **attributes: Any) -> bytes:
    """A file of 2 x 2 pixels; with `PixelData=None`, of the header alone."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = attributes.pop("syntax", uid.ExplicitVRLittleEndian)
    stated = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": f"2.25.{series}.{number}",
        "Modality": "CT",
        "PatientID": "P1",
        "StudyInstanceUID": "2.25.1",
        "SeriesInstanceUID": f"2.25.{series}",
        "SeriesNumber": series,
        "InstanceNumber": number,
        "ImagePositionPatient": [0, 0, number],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        **dict.fromkeys(("Rows", "Columns"), 2),
        "BitsAllocated": 16,
        "PixelData": bytes(8),
    }
    for keyword, value in (stated | attributes).items():
        if value is not None:
            setattr(dataset, keyword, value)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _zipped(file: Path, *members: bytes) -> Path:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for number, content in enumerate(members):
            archive.writestr(f"{number}.dcm", content)
    return file


def _sized(items: bytes) -> bytes:
    return _SEQUENCE[:-4] + struct.pack("<I", len(items)) + items


def _written(file: Path, content: bytes) -> Path:
    file.write_bytes(content)
    return file


def _deflated(start: bytes, megabytes: int) -> bytes:
    whole = ct_slice(1, 1, PixelData=None, syntax=uid.DeflatedExplicitVRLittleEndian)
    end = 144 + struct.unpack("<I", whole[140:144])[0]  # of the part that is never deflated
    packer = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    blocks = [zlib.decompress(whole[end:], -zlib.MAX_WBITS), start, *[bytes(2**20)] * megabytes]
    return whole[:end] + b"".join(map(packer.compress, blocks)) + packer.flush()


def hostile_files(folder: Path, *, small: bool = False) -> dict[str, tuple[Path, str]]:
    """Each with what its refusal must say. The `small` ones are quick to make."""
    size = 2**22 if small else 200 * 10**6
    header, good, zeros = ct_slice(1, 1, PixelData=None), ct_slice(1, 2), bytes(size)
    huge = {"Rows": 60_000, "Columns": 60_000}
    nifti = nibabel.Nifti1Header()
    nifti.set_data_shape((30_000, 30_000, 30_000))
    files = {
        "A zip: a DICOM header, then zeros": (
            _zipped(folder / "zeros.zip", header + zeros, good),
            "truncated",
        ),
        "The same, gzipped": (
            _written(folder / "zeros.dcm.gz", gzip.compress(header[:132] + zeros, 1)),
            "truncated",
        ),
        "A zip: zeros inside a sequence": (
            _zipped(folder / "nested.zip", header + _SEQUENCE + _ITEM + zeros),
            "truncated",
        ),
        "A zip: one attribute, repeated": (
            _zipped(folder / "repeated.zip", header + _ATTRIBUTE * (size // 8)),
            "damaged",
        ),
        "A zip: zeros inside a sequence of stated length": (
            _zipped(folder / "sized.zip", header + _sized(_ITEM + zeros[: 2**25])),
            "truncated",
        ),
        "DICOM that claims 2 billion frames": (
            _zipped(folder / "frames.zip", ct_slice(1, 1, NumberOfFrames=2 * 10**9)),
            "over the limit",
        ),
        "DICOM that claims 60,000 x 60,000 pixels": (
            _zipped(folder / "wide.zip", ct_slice(1, 1, **huge), ct_slice(1, 2, **huge)),
            "over the limit",
        ),
        "NIfTI that claims 30,000 voxels a side": (
            _written(folder / "huge.nii.gz", gzip.compress(nifti.binaryblock + bytes(4))),
            "over the limit",
        ),
    }
    if not small:
        pair = _ATTRIBUTE + _ATTRIBUTE.replace(b"\x01", b"\x02")
        nested = _SEQUENCE + _ITEM + pair * (size // len(pair))
        multi_frame = ct_slice(1, 1, PixelData=None, NumberOfFrames=2)
        files |= {
            "A zip: 3 million empty frames": (
                _zipped(folder / "items.zip", header + _sized((_ITEM[:4] + bytes(4)) * 3 * 10**6)),
                "over the limit",
            ),
            "A zip: 25 million attributes inside a sequence": (
                _zipped(folder / "deep.zip", header + nested),
                "over the limit",
            ),
            "The same in a multi-frame file, the slowest refusal that we know": (
                _zipped(folder / "deeper.zip", multi_frame + nested),
                "over the limit",
            ),
            "Deflated DICOM: 2 GB of zeros": (
                _written(folder / "deflated.dcm", _deflated(_SEQUENCE + _ITEM, 2000)),
                "truncated",
            ),
        }
    return files


def refusals(url: str, work: Path, *, short: bool) -> str:
    """How soon, and in which words, files that claim too much are refused."""
    (work := work / "refusals").mkdir()
    rows: list[list[str]] = []
    for name, (file, cause) in list(hostile_files(work, small=short).items())[
        : 2 if short else None
    ]:
        alone = work / str(len(rows))
        alone.mkdir()
        file = file.rename(alone / file.name)
        call = [
            "timeout",
            _LIMIT_S,
            BIN / "monai-triton",
            "segment",
            file,
            "--url",
            url,
            "-o",
            alone / "mask.nii",
        ]
        # Each thread reserves address space that it never uses, and there is one for each core.
        threads = "MALLOC_ARENA_MAX=1 OPENBLAS_NUM_THREADS=1"
        script = f"ulimit -v {_ADDRESS_SPACE_KB}; {threads} {shlex.join(map(str, call))}"
        started = time.perf_counter()
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
        seconds, lines = time.perf_counter() - started, done.stderr.splitlines()
        refused = done.returncode == 1 and len(lines) == 1 and re.search(cause, lines[0])
        require(refused, f"{name} is refused in one line: {done.returncode}, {done.stderr}")
        message = lines[0].split(": ", 2)[2]
        rows.append([name, f"{file.stat().st_size / 1e6:.1f} MB", duration(seconds), message])
    return table(["File", "Size", "The command ends after", "Message"], rows)
