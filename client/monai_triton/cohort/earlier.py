"""A scan's earlier result as it is on disk now: whole, damaged, or edited since."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.changes import digest_at
from monai_triton.cohort.measure import agree, edited_report, measure
from monai_triton.cohort.records import UNUSABLE_EDIT, Record, is_transient
from monai_triton.cohort.work import Worker
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.report import Report, has_warning
from monai_triton.core.scan import Scan
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.masks import Mask, read_mask
from monai_triton.formats.outputs.writing import DICOM_FORMATS

_CURE = "it is kept as it is. Mend it, or pass --overwrite to replace it"


def mask_checksum(voxels: NDArray[Any]) -> str:
    voxels = voxels if voxels.ndim == 4 else voxels[None]
    return ours.checksum(voxels.astype(np.uint8 if voxels.max() < 256 else np.uint16, copy=False))


@dataclass(frozen=True)
class Result:
    """A mask with its report, and the files that already hold it."""

    voxels: NDArray[Any] | None  # None if no file holds it exactly
    report: Report
    checksum: str | None
    in_place: frozenset[str] = frozenset()
    unedited: Record | None = None  # the model's own report and checksum, if this was edited
    changed: bool = False  # since its record was written

    @property
    def mask(self) -> NDArray[Any]:
        """Without a channel axis, unless it has several channels."""
        assert self.voxels is not None
        return self.voxels[0] if self.voxels.shape[:-3] == (1,) else self.voxels


class Earlier:
    def __init__(self, folder: Path, stem: str, record: Record, limits: Limits) -> None:
        self._folder, self._limits, self.record = folder, limits, record
        self.digests = {n: now for n in record["outputs"] if (now := digest_at(folder / n))}
        self._seen: dict[str, str] = record.get("digests", {}) | record.get("kept", {})
        names = {stem + ending: format for format, ending in ours.ENDINGS.items()}
        self.masks = {name: format for name, format in names.items() if name in self.digests}

    @property
    def edited(self) -> bool:
        return has_warning(self.record["report"], "edited")

    @property
    def stored(self) -> list[str]:
        """The archives that hold the mask. Records of 0.1.0 only say what was asked for."""
        wanted = () if self.record["error"] else self.record["made_from"]["wanted"]
        asked = [entry.removeprefix("store ") for entry in wanted if entry.startswith("store ")]
        return list(self.record.get("stored", asked))

    @cached_property
    def _companions(self) -> list[str]:
        """The preview and the resampled scan, unless they are known to have changed."""
        others = {name: now for name, now in self.digests.items() if name not in self.masks}
        return [name for name, now in others.items() if self._seen.get(name, now) == now]

    @cached_property
    def changed(self) -> list[str]:
        """The masks that differ from when they were last seen. Without digests, any may."""
        return [name for name in self.masks if self.digests[name] != self._seen.get(name)]

    @property
    def whole(self) -> bool:
        return all(self._seen.get(n, "") == self.digests.get(n) for n in self.record["outputs"])

    def _read(self, name: str, scan: Scan) -> Mask:
        labels = self.record["report"]["labels"]
        return read_mask(self._folder / name, scan, labels, self._limits)

    def is_of(self, scan: Scan, worker: Worker) -> bool:
        """For a record with no digest of its scan: whether this scan gives its measures."""
        labels, on_grid = self.record["report"]["labels"], False
        for name in self.masks:
            with contextlib.suppress(ScanError):
                same, on_grid = agree(measure(self._read(name, scan), scan), labels), True
                if same and any(entry["voxels"] for entry in labels):
                    return True
        # The mask was edited, or the scan is another. The model that made it can tell which.
        return on_grid and agree(worker.repeat(self.record, scan).report["labels"], labels)

    def recover(self, scan: Scan) -> Result | None:
        """The result as the files have it now, with any edit. None if none of them holds it."""
        inexact = {name for name, f in self.masks.items() if scan.resampled and f in DICOM_FORMATS}
        masks = self._read_changed(scan, skip=inexact - self._seen.keys())
        edits = {name: mask for name, mask in masks.items() if not self._is_recorded(mask, scan)}
        if edits:
            return self._edited(edits, scan)
        damaged = set(self.changed) - masks.keys() - (inexact - self._seen.keys())
        holders = [name for name in self.masks if name not in damaged]
        if not holders:
            return None
        exact = next((n for n in holders if n not in inexact or self.edited), None)
        mask = masks.get(exact) or self._read(exact, scan) if exact else None
        if exact in inexact and exact and mask and not self._is_recorded(mask, scan):
            return self._edited({exact: mask}, scan)  # this is all that is left of the edit
        voxels = mask.voxels if mask else None
        return Result(
            voxels,
            self.record["report"],
            self.record.get("mask_checksum") if voxels is None else mask_checksum(voxels),
            frozenset([*holders, *self._companions]),
            self.record.get("unedited"),
        )

    def _read_changed(self, scan: Scan, skip: set[str]) -> dict[str, Mask]:
        """Without those that are damaged."""
        masks = {}
        for name in (name for name in self.changed if name not in skip):
            try:
                masks[name] = self._read(name, scan)
            except ScanError as error:
                if error.code != "unreadable" or is_transient(error):
                    raise ScanError(f"{error}; {_CURE}", UNUSABLE_EDIT) from None
        return masks

    def _is_recorded(self, mask: Mask, scan: Scan) -> bool:
        return _is_of(mask, scan, self.record.get("mask_checksum"), self.record["report"])

    def _edited(self, edits: dict[str, Mask], scan: Scan) -> Result:
        if len({mask_checksum(mask.voxels) for mask in edits.values()}) > 1:
            raise ScanError(
                f"{' and '.join(edits)} in {self._folder} were edited in different ways; both are "
                "kept as they are. Move away the one that is not to count",
                UNUSABLE_EDIT,
            )
        name, mask = next(iter(edits.items()))
        record, checksum = self.record, mask_checksum(mask.voxels)
        unedited = record.get("unedited") or {
            "checksum": record.get("mask_checksum"),
            "report": record["report"],
        }
        resampled = (name for name in self._companions if not name.endswith(ours.PREVIEW_ENDING))
        in_place = frozenset([*edits, *resampled])
        if _is_of(mask, scan, unedited["checksum"], unedited["report"]):  # the edit was undone
            return Result(mask.voxels, unedited["report"], checksum, in_place, changed=True)
        report = edited_report(record["report"], measure(mask, scan), name)
        return Result(mask.voxels, report, checksum, in_place, unedited, changed=True)


def _is_of(mask: Mask, scan: Scan, checksum: str | None, report: Report) -> bool:
    if checksum:
        return mask_checksum(mask.voxels) == checksum
    return agree(measure(mask, scan), report["labels"])
