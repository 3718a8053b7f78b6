"""How this product's own outputs are known: by a signature in them, or by a results folder."""

import contextlib
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.files import File, reading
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
MESHES_ENDING, MESH_SUFFIX = "_meshes", ".stl"
# The folders that have a file for each label, with the suffix of those files.
LABEL_FOLDERS = {LABELS_ENDING: LABEL_SUFFIX, MESHES_ENDING: MESH_SUFFIX}
# What else a results folder holds.
HIDDEN, REPORTS, SET_ASIDE = ".monai-triton", "reports", "set_aside"
TABLE, PAGE, PROVENANCE = "results.csv", "index.html", "provenance.json"
EVALUATION, VERDICTS, MODEL_MASKS = "evaluation.csv", "verdicts", "model_masks"
RATER_AGREEMENT, PLOTS = "rater_agreement.csv", "plots"
MERGED, MERGE_ORDER = "merged", "merged/order.json"
MEASURES, MEASURES_RECORD = "measures.csv", "measures.json"
WIDE, PARTS, SLICES = "measures_wide.csv", "measures_parts.csv", "measures_slices.csv"
MEASURES_TABLES = (MEASURES, WIDE, PARTS, SLICES)
RUN_FILES = (TABLE, PAGE, PROVENANCE)  # the shared files that every run writes
PRIVATE_FOLDERS = (HIDDEN, SET_ASIDE, MODEL_MASKS)  # no file in them is a scan
EXPORTED, IMAGES = ".monai-triton-export", "imagesTr"  # folders of a training set

Role = Literal["mask", "resampled", "probabilities", "mesh"]
_SIGNATURE = re.compile(rb"monai-triton (mask|resampled|probabilities|mesh) [0-9a-f]{8}")
_BLOCK_BYTES = 2**20
_FEW_LABELS, _MOST_LABELS = 8, 255


def checksum(voxels: NDArray[Any]) -> str:
    """Return a checksum that is the same for the same voxels, whatever their order in memory."""
    return f"{isal_zlib.crc32(np.ascontiguousarray(voxels.T).data):08x}"


def unsigned(role: Role) -> str:
    """Return a text for a file's header, which `signed` completes."""
    return f"monai-triton {role} 00000000"


def signed(content: bytes, rest_crc: int = 0, rest_size: int = 0) -> bytes:
    """Return a file's content with a checksum of all its bytes in its signature.

    If `content` is only the file's start, give the CRC-32 and the size of the rest.
    """
    crc = isal_zlib.crc32_combine(isal_zlib.crc32(content), rest_crc, rest_size)
    return _SIGNATURE.sub(rb"monai-triton \1 %08x" % crc, content, 1)


def is_as_signed(file: File) -> bool:
    """Return whether the file has our signature, and no byte has changed since."""
    with contextlib.suppress(MonaiTritonError), reading(file), file.unpacked() as stream:
        head = stream.read(_BLOCK_BYTES)
        if signature := _SIGNATURE.search(head):
            crc = isal_zlib.crc32(_SIGNATURE.sub(rb"monai-triton \1 00000000", head, 1))
            while block := stream.read(_BLOCK_BYTES):
                crc = isal_zlib.crc32(block, crc)
            return signature[0].endswith(b"%08x" % crc)
    return False


def role_of(file: File) -> Role | None:
    """Return what we wrote the file as, by its signature, whatever was done to it since."""
    with contextlib.suppress(MonaiTritonError), reading(file):
        if signature := _SIGNATURE.search(file.head()):
            return cast(Role, signature[1].decode())
    return None


def looks_drawn(voxels: NDArray[Any]) -> bool:
    """Return whether these are labels. An 8-bit MR has such values too, but they vary much more."""
    values = np.unique(voxels[voxels != 0])
    if (values < 0).any():
        return False
    if len(values) <= 1 or (values[-1] <= _FEW_LABELS and len(values) <= _FEW_LABELS):
        return True
    first, second = voxels[..., 1:, :, :], voxels[..., :-1, :, :]
    both = (first > 0) & (second > 0)
    return bool(values[-1] <= _MOST_LABELS and np.mean(first[both] != second[both]) < 0.2)


def output_names(stem: str) -> set[str]:
    """Return every name that a scan's outputs may have, but for those of its labels' files."""
    endings = (*ENDINGS.values(), *RESAMPLED_ENDINGS.values(), PREVIEW_ENDING, PROBABILITIES_ENDING)
    return {stem + ending for ending in (*endings, SR_ENDING)}


def label_path(stem: str, file_name: str) -> str:
    """Return the name by which a record lists a label's file or its mesh."""
    return f"{stem}{MESHES_ENDING if is_mesh_path(file_name) else LABELS_ENDING}/{file_name}"


def is_label_path(name: str) -> bool:
    """Return whether one of a record's outputs is a label's file."""
    return "/" in name and not is_mesh_path(name)


def is_mesh_path(name: str) -> bool:
    """Return whether one of a record's outputs is a label's mesh."""
    return name.endswith(MESH_SUFFIX)


def is_output_of(stem: str, name: str) -> bool:
    """Return whether a scan's record may name this file."""
    return name in output_names(stem) or any(
        re.fullmatch(rf"{re.escape(stem + ending)}/[\w.+~-]+{re.escape(suffix)}", name)
        for ending, suffix in LABEL_FOLDERS.items()
    )


class ResultsFolders:
    """Tells which files a results folder says are ours. Its other files may well be scans."""

    def __init__(self) -> None:
        self._written_in = cache(_written_in)
        self._is_private = cache(self._lies_in_private_folder)

    def holds(self, path: Path) -> bool:
        """Return whether a run wrote this file or folder, or it has a training set's copies."""
        folder = path.parent
        if path.name in (IMAGES, SET_ASIDE) and os.path.isdir(folder / EXPORTED):
            return True
        if path.name in self._written_in(folder) or self._is_private(folder):
            return True
        if folder.name.endswith((*LABEL_FOLDERS,)):
            names = self._written_in(folder.parent)
            return f"{folder.name}/{path.name}" in names or folder.name in names
        if folder.name == PLOTS and path.suffix == ".svg":
            return bool(self._written_in(folder.parent))
        report = path.suffix == ".json" and folder.name in (REPORTS, VERDICTS)
        return report and bool(self._written_in(folder.parent))

    def _lies_in_private_folder(self, folder: Path) -> bool:
        private = (f for f in (folder, *folder.parents) if f.name in (*PRIVATE_FOLDERS, MERGED))
        return any(f.name in self._written_in(f.parent) for f in private)


def _written_in(folder: Path) -> set[str]:
    """Return the names of what runs wrote into a folder. It is empty for any other folder."""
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
            folders = (stem + ending for ending in LABEL_FOLDERS)
            names |= {*output_names(stem), *folders} if marked else set()
    shared = {
        *RUN_FILES,
        EVALUATION,
        *MEASURES_TABLES,
        MEASURES_RECORD,
        RATER_AGREEMENT,
        *PRIVATE_FOLDERS,
        *[MERGED] * os.path.isfile(folder / MERGE_ORDER),
    }
    return names | shared if names or marked else names
