"""A result's files for a results folder. A format that fails costs none of the others."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

from monai_triton.cohort.changes import digest_at
from monai_triton.cohort.earlier import Result, mask_checksum
from monai_triton.cohort.records import sha256
from monai_triton.cohort.replacing import is_as_written
from monai_triton.cohort.work import Worker
from monai_triton.core.errors import OutputError, ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.masks import read_mask
from monai_triton.formats.outputs.preview import draw_preview
from monai_triton.formats.outputs.writing import encode_dicom, encode_mask

PREVIEW = "preview"
_THUMBNAIL_SIZE = 190


def name_of(stem: str, kind: str) -> str:
    """`kind` is a format, or PREVIEW."""
    return stem + (ours.PREVIEW_ENDING if kind == PREVIEW else ours.ENDINGS[kind])


class Outputs:
    """`had` are the names that were this scan's before; any other file in the way is foreign."""

    def __init__(
        self, worker: Worker, stem: Path, scan: Scan, result: Result, had: Collection[str]
    ) -> None:
        self._worker, self._folder, self._stem = worker, stem.parent, stem.name
        self._scan, self._result, self._had = scan, result, had
        self.names: list[str] = []
        self.files: dict[str, bytes] = {}  # those that are to be written
        self.problems: list[Exception] = []

    def add(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            try:
                self._add(kind)
            except Exception as error:
                self.problems.append(error)
        self.names += sorted(self._result.in_place - set(self.names))

    def _add(self, kind: str) -> None:
        names, result = [name_of(self._stem, kind)], self._result
        if self._scan.resampled and kind in ours.RESAMPLED_ENDINGS:
            names.append(self._stem + ours.RESAMPLED_ENDINGS[kind])
        if not result.in_place.issuperset(names):
            if kind == PREVIEW:
                contents = [draw_preview(self._scan, result.mask, result.report)]
            else:
                path = self._folder / names[0]
                contents = [
                    *encode_mask(path, kind, result.mask, self._scan, result.report).values()
                ]
            self.files |= {
                name: content
                for name, content in zip(names, contents, strict=True)
                if name not in result.in_place and self._is_needed(name, content)
            }
        self.names += names

    def _is_needed(self, name: str, content: bytes) -> bool:
        """False where a foreign file holds this very mask. Raises where it holds anything else."""
        path = self._folder / name
        self._worker.refuse_input(path)
        if self._worker.settings.overwrite or name in self._had:
            return True
        if digest_at(path) in (None, sha256(content)) or is_as_written(path):
            return True
        with contextlib.suppress(ScanError):
            theirs = read_mask(path, self._scan, self._result.report["labels"], self._worker.limits)
            if mask_checksum(theirs.voxels) == self._result.checksum:
                return False
        raise OutputError(
            f"{path} exists, and monai-triton did not write it; move it away, or pass --overwrite"
        )

    def store(self, stored: list[str]) -> list[str]:
        """The archives that hold the mask: those in `stored`, and the one that was asked for."""
        archive, result = self._worker.settings.store_in, self._result
        if not archive or archive.url in stored:
            return stored
        try:
            seg = self.files.get(name_of(self._stem, "dicom-seg"))
            archive.store(seg or encode_dicom("dicom-seg", result.mask, self._scan, result.report))
        except Exception as error:
            self.problems.append(error)
            return stored
        return [*stored, archive.url]

    def thumbnail(self) -> bytes:
        result = self._result
        return draw_preview(self._scan, result.mask, result.report, _THUMBNAIL_SIZE, "JPEG")
