"""Several models' results for one scan, and the one label map that can be made of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import same_grid
from monai_triton.core.measures import measured, voxels_of
from monai_triton.core.report import (
    CardLabel,
    LabelEntry,
    MergedPart,
    ReportWarning,
    SegmentationReport,
    covered,
)
from monai_triton.core.scan import Scan
from monai_triton.formats.drawn.matching import name_key
from monai_triton.formats.labels import values_in
from monai_triton.result import Segmentation


class Segmentations(Mapping[str, Segmentation]):
    """The result of `Client.segment_several`: each model's `Segmentation`, by the model's name.

    Looking up a model that has failed raises its error, so that no failure goes unnoticed.

    Attributes:
        errors: The error of each model that has failed.
    """

    def __init__(self, answers: Mapping[str, Segmentation | MonaiTritonError]) -> None:
        self._answers = dict(answers)
        self.errors = {n: a for n, a in answers.items() if isinstance(a, MonaiTritonError)}

    def merged(self) -> Segmentation:
        """Make one label map of the results. Where they overlap, the model that was named later wins.

        A label's value is its own plus the highest value of each earlier model. If several models
        have a label's name, the model's name is added, as in `liver (total)`.

        Returns:
            A result with the measures of the merged mask, and no contour or probabilities. Its
            `report["merged"]` has each model's own report, and the offset of its values.

        Raises:
            MonaiTritonError: The error of a model that has failed.
        """
        return merge(list(self.values()))

    def __getitem__(self, model: str) -> Segmentation:
        if isinstance(answer := self._answers[model], MonaiTritonError):
            raise answer
        return answer

    def __contains__(self, model: object) -> bool:
        return model in self._answers

    def __iter__(self) -> Iterator[str]:
        return iter(self._answers)

    def __len__(self) -> int:
        return len(self._answers)

    def __repr__(self) -> str:
        return f"<Segmentations {self._answers}>"


def merge(results: Sequence[Segmentation]) -> Segmentation:
    """Do `Segmentations.merged`. One result is returned as it is.

    A model whose regions overlap keeps its channels, and the other models lie in the first.
    """
    _check(results)
    if len(results) == 1:
        return results[0]
    scan, reports = results[0]._scan.on_host(), [result.report for result in results]
    highest = [max(label["value"] for label in _all_labels(report)) for report in reports]
    *offsets, top = accumulate(highest, initial=0)
    parts = [MergedPart(offset=n, report=r) for n, r in zip(offsets, reports, strict=True)]
    masks = [result.mask.reshape(-1, *scan.shape) for result in results]
    voxels = np.zeros((max(map(len, masks)), *scan.shape), np.min_scalar_type(top), order="F")
    lost: set[int] = set()  # the values that have lost voxels to a later model
    for mask, offset in zip(masks, offsets, strict=True):
        inside = mask.any(axis=0)
        lost |= values_in(voxels[:, inside])
        own = mask[:, inside].astype(voxels.dtype)
        voxels[:, inside] = 0
        voxels[: len(mask), inside] = np.where(own, own + offset, 0)
    report = _report(parts, voxels, lost, scan)
    return Segmentation(
        scan.as_given(voxels[0] if len(voxels) == 1 else voxels), report, None, scan
    )


def _check(results: Sequence[Segmentation]) -> None:
    names = [result.report["model"] for result in results]
    if not names or len(set(names)) < len(names) or any("merged" in r.report for r in results):
        raise ValueError("a merge needs each model's own result, once")
    first = results[0]._scan
    for name, scan in zip(names, (result._scan for result in results), strict=True):
        if first.affine is None or scan.affine is None:
            together = first.affine is scan.affine
        else:
            together = same_grid(first.affine, scan.affine, scan.shape)
        if scan.shape != first.shape or not together:
            raise ValueError(f"the results of {names[0]} and {name} are not of one scan")


def _all_labels(report: SegmentationReport) -> list[CardLabel]:
    """Return the model's labels, with those that were not asked for, so that no number moves."""
    return [*report["labels"], *_left_out(report)]


def _left_out(report: SegmentationReport) -> list[CardLabel]:
    return report["subset"]["left_out"] if "subset" in report else []


def _report(
    parts: list[MergedPart], voxels: NDArray[Any], lost: set[int], scan: Scan
) -> SegmentationReport:
    reports = [part["report"] for part in parts]
    uses = Counter(k for r in reports for k in {name_key(e["name"]) for e in _all_labels(r)})

    def placed(label: CardLabel, part: MergedPart) -> CardLabel:
        name = label["name"] + f" ({part['report']['model']})" * (uses[name_key(label["name"])] > 1)
        return CardLabel(value=label["value"] + part["offset"], name=name, channel=label["channel"])

    labels: list[LabelEntry] = []
    warnings = _named_warnings(reports)
    for part, own in [(each, own) for each in parts for own in each["report"]["labels"]]:
        label = placed(own, part)
        entry: LabelEntry = {**own, "value": label["value"], "name": label["name"]}
        if label["value"] in lost and own["voxels"]:
            entry = measured(label, voxels_of(label, voxels), scan)
            # What is left of a structure that an edge or a crop cuts is still of a cut structure.
            entry["touches_edge"] = own["touches_edge"] and bool(entry["voxels"])
            entry["removed_ml"] = own["removed_ml"]
            warnings += [covered(label["name"])] * (entry["voxels"] < own["voxels"])
        labels.append(entry)
    report: SegmentationReport = {
        "format_version": reports[0]["format_version"],
        "model": "+".join(r["model"] for r in reports),
        "model_version": 0,
        "weights": {"source": "merged", "sha256": None},
        "device": ", ".join(dict.fromkeys(r["device"] for r in reports)),
        "precision": ", ".join(dict.fromkeys(r["precision"] for r in reports)),
        "versions": {name: v for r in reports for name, v in r.get("versions", {}).items()},
        "mode": next((r["mode"] for r in reports if r["mode"] != "exact"), "exact"),
        "keep_largest": any(r["keep_largest"] for r in reports),
        "windows": {},
        "seconds": {},
        "warnings": warnings,
        "labels": labels,
        "merged": parts,
    }
    if accepted := {code for r in reports for code in r.get("accepted", [])}:
        report["accepted"] = sorted(accepted)
    if left_out := [placed(label, part) for part in parts for label in _left_out(part["report"])]:
        report["subset"] = {"mask_channels": len(voxels), "left_out": left_out}
    return report


def _named_warnings(reports: Sequence[SegmentationReport]) -> list[ReportWarning]:
    """Return the models' warnings with their names. One that several have given comes once."""
    givers = defaultdict(list)
    for report in reports:
        for each in report["warnings"]:
            givers[each["code"], each["message"]].append(report["model"])
    return [
        {"code": code, "message": f"{', '.join(by)}: {message}"}
        for (code, message), by in givers.items()
    ]
