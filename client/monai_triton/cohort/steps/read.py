"""Read a scan's earlier result as it is on disk now: whole, damaged, or edited and measured anew."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.record.records import UNUSABLE_EDIT, Record, Unedited, is_transient
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.send import Sender
from monai_triton.cohort.steps.write import MaskResult, mask_checksum, names_of
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.measures import measure_labels, measured, voxels_of
from monai_triton.core.report import (
    LabelEntry,
    SegmentationReport,
    cut_by_crop,
    cut_by_edge,
    warning,
)
from monai_triton.core.scan import Scan
from monai_triton.formats.kinds import DICOM_FORMATS, PER_LABEL
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.masks import OutputMask, read_label, read_mask
from monai_triton.formats.outputs.replacing import digest_at

_CURE = "it is kept as it is. Mend it, or pass --overwrite to replace it"
# The warnings that speak of one mask, and so do not hold after an edit.
_MASK_WARNINGS = (
    *("touches_edge", "touches_crop", "empty_mask", "organ_not_found"),
    *("removed_components", "edited"),
)

_T = TypeVar("_T")
_Labels = list[LabelEntry]
_Drawn = dict[str, NDArray[np.intp]]  # by a label's file, its voxels as `read_label` gives them


class EarlierResult:
    """A record that has a result, and the files that it names as they are on disk now."""

    def __init__(self, folder: Path, record: Record, limits: Limits) -> None:
        assert record.report
        self._folder, self._limits, self.record = folder, limits, record
        self.report, stem = record.report, record.name
        self.digests = {n: now for n in record.outputs if (now := digest_at(folder / n))}
        self._seen = seen = record.last_seen
        self.whole = all(seen.get(n, "") == self.digests.get(n) for n in record.outputs)
        names = {stem + ending: format for format, ending in ours.ENDINGS.items()}
        self._masks = {name: format for name, format in names.items() if name in self.digests}
        # The masks that differ from when they were last seen. Without digests, any may.
        self._changed = [name for name in self._masks if self.digests[name] != seen.get(name)]
        # The companions are the files that are not masks, unless they are known to have changed.
        others = {name: now for name, now in self.digests.items() if name not in self._masks}
        seg = stem + ours.ENDINGS["dicom-seg"]
        if seg in self._changed or seg not in self._masks:  # the SR refers to that very file
            others.pop(stem + ours.SR_ENDING, None)
        self._companions = [name for name, now in others.items() if seen.get(name, now) == now]
        self._labels: dict[str, LabelEntry] = {}  # by file name, if labels have their own files
        if any(map(ours.is_label_path, self.digests)):
            files = names_of(PER_LABEL, stem, self.report)
            self._labels.update(zip(files, self.report["labels"], strict=True))
        self.damaged: set[str] = set()  # the changed files that `recover` could not read

    def is_complete(self, settings: CohortSettings, names: Collection[str]) -> bool:
        """Return whether these files are all that the result has and that the settings ask for."""
        kinds = [*settings.kinds, *[PER_LABEL] * bool(self._labels)]
        asked = {name for kind in kinds for name in names_of(kind, self.record.name, self.report)}
        stored = set(settings.to_store) <= set(self.record.stored)
        return stored and asked | self.digests.keys() <= set(names)

    def _read(self, name: str, scan: Scan) -> OutputMask:
        labels, subset = self.report["labels"], self.report.get("subset")
        trusted = name not in self._changed
        return read_mask(self._folder / name, scan, labels, self._limits, subset, trusted=trusted)

    def has_measures_of(self, scan: Scan, sender: Sender) -> bool:
        """Return whether this scan gives the recorded measures, for a record with no digest of it."""
        labels, on_grid = self.report["labels"], False
        for name in self._masks:
            with contextlib.suppress(ScanError):
                same, on_grid = _agree(_measure(self._read(name, scan), scan), labels), True
                if same and any(entry["voxels"] for entry in labels):
                    return True
        # The mask was edited, or the scan is another. The model that made it can tell which.
        was = self.record.made_from
        return on_grid and _agree(sender.repeat(was, scan).report["labels"], labels)

    def recover(self, scan: Scan) -> MaskResult | None:
        """Return the result that the files hold now, with any edit, or None if no file holds it."""
        result = self._from_masks(scan)
        names = [name for name in self._labels if name in self.digests]
        drawn = self._read_labels(scan, [name for name in names if name not in self._companions])
        hold_an_edit = not result and self.record.is_edited and names  # and no mask is left
        if not drawn and not hold_an_edit:
            return result
        if result and result.voxels is not None:
            return self._with_labels(result, drawn, scan)
        drawn = self._read_labels(scan, names)
        if len(drawn) < len(self._labels):
            return result
        channels = self.report["subset"]["mask_channels"] if "subset" in self.report else 0
        channels = max(channels, *(1 + label["channel"] for label in self._labels.values()))
        return self._painted(np.zeros((channels, *scan.shape), np.uint8), drawn, scan)

    def _from_masks(self, scan: Scan) -> MaskResult | None:
        # A DICOM mask lies on the original slices, so it only comes close to a resampled scan's.
        inexact = {name for name, f in self._masks.items() if scan.resampled and f in DICOM_FORMATS}
        # Such a file cannot show an edit either, unless its digest is on record.
        changed = [name for name in self._changed if name in self._seen or name not in inexact]
        masks = self._read_each(changed, lambda name: self._read(name, scan))
        edits = {name: mask for name, mask in masks.items() if not self._is_recorded(mask, scan)}
        if edits:
            return self._edited(edits, scan)
        holders = [name for name in self._masks if name not in self.damaged]
        if not holders:
            return None
        exact = next((n for n in holders if n not in inexact or self.record.is_edited), None)
        mask = masks.get(exact) or self._read(exact, scan) if exact else None
        if self.record.is_edited and exact and mask and not self._is_recorded(mask, scan):
            # This is all that is left of the edit, or it was read otherwise when it was recorded.
            return self._edited({exact: mask}, scan)
        voxels = mask.voxels if mask else None
        checksum = self.record.mask_checksum if voxels is None else mask_checksum(voxels)
        in_place = {name: self.digests[name] for name in (*holders, *self._companions)}
        return MaskResult(voxels, self.report, checksum, in_place, self.record.unedited)

    def _read_each(self, names: Iterable[str], read: Callable[[str], _T]) -> dict[str, _T]:
        """Read these files, but for those that are damaged. Raise if one is an unusable edit."""
        contents = {}
        for name in names:
            try:
                contents[name] = read(name)
            except ScanError as error:
                if error.code != "unreadable" or is_transient(error):
                    raise ScanError(f"{error}; {_CURE}", UNUSABLE_EDIT) from None
                self.damaged.add(name)
        return contents

    def _read_labels(self, scan: Scan, names: Iterable[str]) -> _Drawn:
        return self._read_each(names, lambda n: read_label(self._folder / n, scan, self._limits))

    def _with_labels(self, result: MaskResult, drawn: _Drawn, scan: Scan) -> MaskResult:
        """Return the result with any edit in the labels' files. Some were only saved again."""
        assert result.voxels is not None
        voxels, differing = result.voxels, []
        for name, at in drawn.items():
            label = self._labels[name]
            if np.array_equal(at, voxels_of(label, voxels)):
                result = replace(result, in_place={**result.in_place, name: self.digests[name]})
            elif not (result.changed and _agree([measured(label, at, scan)], [label])):
                differing.append(name)
        if differing and result.changed:
            raise self._in_different_ways([*self._changed, *differing])
        return self._painted(voxels, drawn, scan) if differing else result

    def _painted(self, voxels: NDArray[Any], drawn: _Drawn, scan: Scan) -> MaskResult:
        """Paint the labels' files into the mask, over the labels whose files were left alone."""
        names = {(self._labels[n]["channel"], self._labels[n]["value"]): n for n in drawn}
        rows = [channel.flatten("F").astype(np.uint16) for channel in voxels]
        for channel, value in names:
            rows[channel][rows[channel] == value] = 0
        for (channel, value), name in names.items():
            for other in np.unique(rows[channel][drawn[name]]).tolist():
                if (channel, other) in names:
                    raise ScanError(
                        f"{names[channel, other]} and {name} in {self._folder} overlap, which "
                        f"this model's masks cannot hold; {_CURE}",
                        UNUSABLE_EDIT,
                    )
            rows[channel][drawn[name]] = value
        voxels = np.stack([row.reshape(scan.shape, order="F") for row in rows])
        voxels = voxels.astype(np.uint8) if voxels.max() < 256 else voxels
        mask = OutputMask(voxels, list(self.report["labels"]))
        return self._edited(dict.fromkeys(drawn, mask), scan)

    def _in_different_ways(self, names: Iterable[str]) -> ScanError:
        return ScanError(
            f"{' and '.join(names)} in {self._folder} were edited in different ways; both are "
            "kept as they are. Move away the one that is not to count",
            UNUSABLE_EDIT,
        )

    def _is_recorded(self, mask: OutputMask, scan: Scan) -> bool:
        return _is_same_mask(mask, scan, self.record.mask_checksum, self.report)

    def _edited(self, edits: dict[str, OutputMask], scan: Scan) -> MaskResult:
        if len({mask_checksum(mask.voxels) for mask in edits.values()}) > 1:
            raise self._in_different_ways(edits)
        name, mask = next(iter(edits.items()))
        return self.corrected(mask, scan, name, holders=edits)

    def corrected(
        self, mask: OutputMask, scan: Scan, name: str, holders: Iterable[str] = ()
    ) -> MaskResult:
        """Return the result with this edit of the file `name`. `holders` have it already."""
        checksum, recorded = mask_checksum(mask.voxels), self.record.mask_checksum
        unedited = self.record.unedited or Unedited(checksum=recorded, report=self.report)
        of_the_mask = ours.PREVIEW_ENDING, ours.SR_ENDING, ours.MESH_SUFFIX
        unaffected = (
            n for n in self._companions if not (n.endswith(of_the_mask) or ours.is_label_path(n))
        )
        in_place = {name: self.digests[name] for name in (*holders, *unaffected)}
        if _is_same_mask(mask, scan, unedited.checksum, unedited.report):  # the edit was undone
            return MaskResult(mask.voxels, unedited.report, checksum, in_place, changed=True)
        report = _edited_report(self.report, _measure(mask, scan), name)
        return MaskResult(mask.voxels, report, checksum, in_place, unedited, changed=True)


def _is_same_mask(
    mask: OutputMask, scan: Scan, checksum: str | None, report: SegmentationReport
) -> bool:
    if checksum:
        return mask_checksum(mask.voxels) == checksum
    return _agree(_measure(mask, scan), report["labels"])


def _measure(mask: OutputMask, scan: Scan) -> _Labels:
    """Return the `labels` of a report, as the server would give them."""
    return measure_labels(mask.labels, mask.voxels, scan)


def _agree(first: _Labels, second: _Labels) -> bool:
    """Return whether two sets of measures are of one mask on one scan, as far as they can tell."""

    def figures(labels: _Labels) -> list[float]:
        keys = ("volume_ml", "mean_intensity", "centroid_mm", "extent_mm")
        return [x for e in labels if e["voxels"] for key in keys for x in np.ravel([e.get(key)])]

    counts = [[(e["channel"], e["value"], e["voxels"]) for e in ls] for ls in (first, second)]
    return counts[0] == counts[1] and np.allclose(figures(first), figures(second), 1e-6, 0.0025)


def _edited_report(report: SegmentationReport, labels: _Labels, name: str) -> SegmentationReport:
    warnings = [entry for entry in report["warnings"] if entry["code"] not in _MASK_WARNINGS]
    message = f"{name} was edited; it is kept, and the measures and other formats are made from it"
    warnings.append(warning("edited", message))
    warnings += [cut_by_edge(entry["name"]) for entry in labels if entry["touches_edge"]]
    # No mask shows where its model has looked, so what that means for an unedited label stays.
    before = {(e["name"], e["voxels"]): e for e in report["labels"]}
    unedited = [(e, before[key]) for e in labels if (key := (e["name"], e["voxels"])) in before]
    for entry, _ in unedited:
        if (cut := cut_by_crop(entry["name"])) in report["warnings"]:
            entry["touches_edge"] = True
            warnings.append(cut)
    if unmeasured := [entry for entry, was in unedited if was["volume_ml"] is None]:
        warnings += [entry for entry in report["warnings"] if entry["code"] == "organ_not_found"]
    for entry in unmeasured:
        entry["volume_ml"] = entry["removed_ml"] = None
    if not any(entry["voxels"] for entry in labels):
        warnings.append(warning("empty_mask", "the edited mask is empty"))
    return report | {"labels": labels, "warnings": warnings}
