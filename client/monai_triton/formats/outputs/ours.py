"""How this product's own outputs are known: by a signature in them, or by a results folder."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from monai_triton.formats.files import File
from monai_triton.formats.kinds import WRITTEN_FORMATS

# How each format's file name ends, in a results folder.
ENDINGS = {
    **{name: f.mask_tag + f.writes[0] for name, f in WRITTEN_FORMATS.items()},
    "dicom-seg": "_seg.dcm",
    "rtstruct": "_rtstruct.dcm",
}
PREVIEW_ENDING, PROBABILITIES_ENDING = "_preview.png", "_probabilities.nii.gz"
SR_ENDING = "_sr.dcm"
RESAMPLED_ENDINGS = {
    name: "_resampled" + f.writes[0].removeprefix(".seg") for name, f in WRITTEN_FORMATS.items()
}
LABELS_ENDING, LABEL_SUFFIX = "_labels", ".nii.gz"  # of a folder, and of each label's file in it
# What else a results folder holds.
HIDDEN, REPORTS, SET_ASIDE = ".monai-triton", "reports", "set_aside"
TABLE, PAGE, PROVENANCE = "results.csv", "index.html", "provenance.json"
EVALUATION, VERDICTS, MODEL_MASKS = "evaluation.csv", "verdicts", "model_masks"

Role = Literal["mask", "resampled", "probabilities"]
_SIGNATURE = re.compile(rb"monai-triton (mask|resampled|probabilities) [0-9a-f]{8}")
_BLOCK_BYTES = 2**20
_FEW_LABELS, _MOST_LABELS = 8, 255


def checksum(voxels: NDArray[Any]) -> str:
    """The same for the same voxels, whatever their order in memory."""
    return f"{isal_zlib.crc32(np.ascontiguousarray(voxels.T).data):08x}"


def unsigned(role: Role) -> str:
    """Text for a NIfTI's or a NRRD's header, which `signed` completes."""
    return f"monai-triton {role} 00000000"


def signed(content: bytes, rest_crc: int = 0, rest_size: int = 0) -> bytes:
    """With a checksum of all its bytes, which shows whether anything in it has changed since.

    If `content` is only the file's start, give the CRC-32 and the size of the rest.
    """
    crc = isal_zlib.crc32_combine(isal_zlib.crc32(content), rest_crc, rest_size)
    return _SIGNATURE.sub(rb"monai-triton \1 %08x" % crc, content, 1)


def is_as_signed(file: File) -> bool:
    """Whether it has our signature, and no byte has changed since."""
    with file.unpacked() as stream:
        head = stream.read(_BLOCK_BYTES)
        if not (signature := _SIGNATURE.search(head)):
            return False
        crc = isal_zlib.crc32(_SIGNATURE.sub(rb"monai-triton \1 00000000", head, 1))
        while block := stream.read(_BLOCK_BYTES):
            crc = isal_zlib.crc32(block, crc)
    return signature[0].endswith(b"%08x" % crc)


def signature_of(file: File) -> str | None:
    """The signature in its header, whether or not the checksum still holds."""
    found = _SIGNATURE.search(file.head())
    return found[0].decode() if found else None


def looks_drawn(voxels: NDArray[Any]) -> bool:
    """Whether these are labels. An 8-bit MR has such values too, but they vary voxel by voxel."""
    values = np.unique(voxels[voxels != 0])
    if (values < 0).any():
        return False
    if len(values) <= 1 or (values[-1] <= _FEW_LABELS and len(values) <= _FEW_LABELS):
        return True
    first, second = voxels[..., 1:, :, :], voxels[..., :-1, :, :]
    both = (first > 0) & (second > 0)
    return bool(values[-1] <= _MOST_LABELS and np.mean(first[both] != second[both]) < 0.2)


def output_names(stem: str) -> set[str]:
    """Every name that a scan's outputs may have in a results folder, but for its labels' files."""
    endings = (*ENDINGS.values(), *RESAMPLED_ENDINGS.values(), PREVIEW_ENDING, PROBABILITIES_ENDING)
    return {stem + ending for ending in (*endings, SR_ENDING)}


def label_path(stem: str, file_name: str) -> str:
    """How a record names a label's file."""
    return f"{stem}{LABELS_ENDING}/{file_name}"


def is_label_path(name: str) -> bool:
    """Whether one of a record's outputs is a label's file."""
    return "/" in name


def is_output_of(stem: str, name: str) -> bool:
    """Whether a scan's record may name this file."""
    label = re.escape(label_path(stem, "")) + r"[\w.+~-]+" + re.escape(LABEL_SUFFIX)
    return name in output_names(stem) or bool(re.fullmatch(label, name))


class ResultsFolders:
    """Tells which files a results folder says are ours. Its other files may well be scans."""

    def __init__(self) -> None:
        self._written: dict[Path, set[str]] = {}
        self._inside: dict[Path, bool] = {}

    def holds(self, path: Path) -> bool:
        """Whether a run wrote this file or folder."""
        names = self._written_in(path.parent)
        report = path.suffix == ".json" and path.parent.name in (REPORTS, VERDICTS)
        return (
            path.name in names
            or (report and bool(self._written_in(path.parent.parent)))
            or self._is_label(path)
            or self._within_ours(path.parent)
        )

    def _is_label(self, path: Path) -> bool:
        folder = path.parent
        names = self._written_in(folder.parent) if folder.name.endswith(LABELS_ENDING) else ()
        return f"{folder.name}/{path.name}" in names or folder.name in names

    def _within_ours(self, folder: Path) -> bool:
        if folder not in self._inside:
            above = [
                f for f in (folder, *folder.parents) if f.name in (HIDDEN, SET_ASIDE, MODEL_MASKS)
            ]
            self._inside[folder] = any(self._written_in(f.parent) for f in above)
        return self._inside[folder]

    def _written_in(self, folder: Path) -> set[str]:
        if folder not in self._written:
            self._written[folder] = _written_in(folder)
        return self._written[folder]


def _written_in(folder: Path) -> set[str]:
    marked, names = os.path.isdir(folder / HIDDEN), set[str]()
    try:
        reports = [name for name in os.listdir(folder / REPORTS) if name.endswith(".json")]
    except OSError:
        reports = []
    for name in reports:
        stem = name.removesuffix(".json")
        try:
            outputs = json.loads((folder / REPORTS / name).read_bytes())["outputs"]
            names |= {output for output in outputs if is_output_of(stem, output)}
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            names |= {*output_names(stem), stem + LABELS_ENDING} if marked else set()
    shared = {TABLE, PAGE, PROVENANCE, EVALUATION, HIDDEN, SET_ASIDE, MODEL_MASKS}
    return names | shared if names or marked else names
