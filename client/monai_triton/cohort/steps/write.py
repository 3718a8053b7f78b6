"""Make a result's files for a results folder. A format that fails costs none of the others."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.record.changes import digest_at
from monai_triton.cohort.record.records import Record, Unedited, sha256
from monai_triton.cohort.settings import CohortSettings
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import DICOM_SR, PER_LABEL
from monai_triton.formats.outputs import ours, per_label
from monai_triton.formats.outputs.dicom import encode_dicom, encode_sr, is_same_object
from monai_triton.formats.outputs.masks import read_mask
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.probabilities import encode_probabilities
from monai_triton.formats.outputs.writing import encode_mask
from monai_triton.result import Segmentation

PREVIEW, PROBABILITIES = "preview", "probabilities"
# By kind: a format, or one of those two.
ENDINGS = ours.ENDINGS | {PREVIEW: ours.PREVIEW_ENDING, PROBABILITIES: ours.PROBABILITIES_ENDING}
ENDINGS[DICOM_SR] = ours.SR_ENDING
_THUMBNAIL_SIZE = 190


@dataclass(frozen=True)
class Result:
    """A mask with its report, from the model or from an earlier run's files."""

    voxels: NDArray[Any] | None  # None if no file holds it exactly
    report: SegmentationReport
    checksum: str | None
    in_place: frozenset[str] = frozenset()  # the files that already hold it
    unedited: Unedited | None = None
    changed: bool = False  # since its record was written
    # Only where the model was asked for them in this run: with its own report, which names them.
    probabilities: tuple[NDArray[Any], SegmentationReport] | None = None

    @classmethod
    def of(cls, made: Segmentation, scan: Scan) -> "Result":
        """The model's answer for this scan."""
        mask, given = scan.as_volume(made.mask), made.probabilities
        shares = None if given is None else (scan.as_volume(given), made.report)
        return cls(mask, made.report, mask_checksum(mask), probabilities=shares)

    @property
    def mask(self) -> NDArray[Any]:
        """Without a channel axis, unless it has several channels."""
        assert self.voxels is not None
        return self.voxels[0] if self.voxels.shape[:-3] == (1,) else self.voxels


def mask_checksum(voxels: NDArray[Any]) -> str:
    """The same for the same labels, whichever type a file holds them in."""
    voxels = voxels if voxels.ndim == 4 else voxels[None]
    return ours.checksum(voxels.astype(np.uint8 if voxels.max() < 256 else np.uint16, copy=False))


def names_of(kind: str, stem: str, report: SegmentationReport) -> list[str]:
    """The files of a kind, without a resampled scan."""
    if kind == PER_LABEL:
        return [ours.label_path(stem, name) for name in per_label.file_names(report)]
    return [stem + ENDINGS[kind]]


def kinds_of(record: Record) -> list[str]:
    """Those that it lists files of."""
    outputs = record["outputs"]
    volumes = [name for name in outputs if not ours.is_label_path(name)]
    kinds = [kind for kind, end in ENDINGS.items() if any(n.endswith(end) for n in volumes)]
    return kinds + [PER_LABEL] * (len(volumes) < len(outputs))


def is_as_written(path: Path) -> bool:
    """Whether it is a volume that we wrote, with the header and the voxels that we wrote."""
    with contextlib.suppress(MonaiTritonError), reading(file := File(path)):
        return ours.is_as_signed(file)
    return False


class Outputs:
    """One scan's files. `had` are the names that were its own; any other in the way is foreign."""

    def __init__(
        self, settings: CohortSettings, stem: Path, scan: Scan, result: Result, had: Collection[str]
    ) -> None:
        self._settings, self._folder, self._stem = settings, stem.parent, stem.name
        self._scan, self._result, self._had = scan, result, had
        self.names: list[str] = []
        self.files: dict[str, bytes] = {}  # those that are to be written
        self.problems: list[Exception] = []

    def add(self, kinds: Iterable[str]) -> None:
        """Encode the files of each kind that are not there yet, and note what fails."""
        for kind in kinds:
            try:
                self._add_labels() if kind == PER_LABEL else self._add(kind)
            except Exception as error:
                self.problems.append(error)
        self.names += sorted(self._result.in_place - set(self.names))

    def _add(self, kind: str) -> None:
        names, result = [self._stem + ENDINGS[kind]], self._result
        if self._scan.resampled and kind in ours.RESAMPLED_ENDINGS:
            names.append(self._stem + ours.RESAMPLED_ENDINGS[kind])
        if not result.in_place.issuperset(names):
            path = self._folder / names[0]
            if kind == PREVIEW:
                contents = [draw_preview(self._scan, result.mask, result.report)]
            elif kind == DICOM_SR:
                contents = [encode_sr(self._seg(), result.mask, self._scan, result.report)]
            elif kind == PROBABILITIES:
                assert result.probabilities
                shares, report = result.probabilities
                contents = [encode_probabilities(path, shares, self._scan, report)]
            else:
                encoded = encode_mask(path, kind, result.mask, self._scan, result.report)
                contents = list(encoded.values())
            self.files |= {
                name: content
                for name, content in zip(names, contents, strict=True)
                if name not in result.in_place and self._is_needed(name, content)
            }
        self.names += names

    def _seg(self) -> bytes:
        """The SEG as the folder will have it."""
        name = self._stem + ENDINGS["dicom-seg"]
        if name not in self.names:
            self._add("dicom-seg")
        return self.files.get(name) or (self._folder / name).read_bytes()

    def _add_labels(self) -> None:
        result, folder = self._result, self._folder / (self._stem + ours.LABELS_ENDING)
        names = names_of(PER_LABEL, self._stem, result.report)
        if not result.in_place.issuperset(names):
            if folder.is_symlink() or (os.path.lexists(folder) and not folder.is_dir()):
                raise OutputError(f"{folder} is a file or a link, not a folder; move it away")
            there = {Path(name).name for name in result.in_place.intersection(names)}
            encoded = per_label.encode_labels(result.mask, self._scan, result.report, there)
            files = {ours.label_path(self._stem, name): content for name, content in encoded}
            self.files |= {n: own for n, own in files.items() if self._is_needed(n, own)}
        self.names += names

    def _is_needed(self, name: str, content: bytes) -> bool:
        """False where a foreign file holds this very mask. Raises where it holds anything else."""
        path, settings = self._folder / name, self._settings
        settings.refuse_input(path)
        if settings.overwrite or name in self._had:
            return True
        if digest_at(path) in (None, sha256(content)) or is_as_written(path):
            return True
        if name.endswith(ours.SR_ENDING) and is_same_object(path, content):
            return False
        if not ours.is_label_path(name) and self._holds_the_mask(path):
            return False
        raise OutputError(
            f"{path} exists, and monai-triton did not write it; move it away, or pass --overwrite"
        )

    def _holds_the_mask(self, path: Path) -> bool:
        with contextlib.suppress(ScanError):
            labels, subset = self._result.report["labels"], self._result.report.get("subset")
            theirs = read_mask(path, self._scan, labels, self._settings.limits, subset)
            return mask_checksum(theirs.voxels) == self._result.checksum
        return False

    def entered(self, record: Record, ours: Mapping[str, str], read: Mapping[str, str]) -> Record:
        """The record, with this result and its files.

        `ours` are the digests that files were written with, and `read` those from before the result
        was read from them, so that a later save is noticed next time.
        """
        result, digests = self._result, {n: sha256(content) for n, content in self.files.items()}
        kept: dict[str, str] = {}
        for name in (name for name in self.names if name not in self.files):
            now = str(read.get(name) or digest_at(self._folder / name))
            (digests if now == ours.get(name) else kept)[name] = now
        record = record | {"outputs": self.names, "report": result.report}
        record |= {"mask_checksum": result.checksum, "digests": digests, "kept": kept}
        record.pop("unedited", None)
        return record | {"unedited": result.unedited} if result.unedited else record

    def store(self, stored: list[str]) -> list[str]:
        """What archives hold of the result: that in `stored`, and what was asked for."""
        archive, result, wanted = self._settings.store_in, self._result, self._settings.to_store
        if not archive or set(wanted) <= set(stored):
            return stored
        if not result.mask.any():  # an archive's users would take it for a volume of 0
            return list(dict.fromkeys([*stored, *wanted]))
        try:
            seg = self.files.get(self._stem + ENDINGS["dicom-seg"])
            seg = seg or encode_dicom("dicom-seg", result.mask, self._scan, result.report)
            archive.store(seg)
            if DICOM_SR in self._settings.formats:
                archive.store(encode_sr(seg, result.mask, self._scan, result.report))
        except Exception as error:
            self.problems.append(error)
            return stored
        return list(dict.fromkeys([*stored, *wanted]))

    def thumbnail(self) -> bytes:
        """The picture for index.html."""
        result = self._result
        return draw_preview(self._scan, result.mask, result.report, _THUMBNAIL_SIZE, "JPEG")
