"""A scan's record: its report, and what was made from what. It is stored as this very JSON."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from monai_triton.core.errors import OutputError, ScanError, cause_of
from monai_triton.core.findings import REFUSED, refuse, refusing
from monai_triton.core.report import (
    CardLabel,
    Method,
    Report,
    ReportWarning,
    SegmentationReport,
    warning,
)
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan, digest_of
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.ours import checksum, is_label_path, is_output_of

FORMAT_VERSION = 1
UNUSABLE_EDIT, NOT_RUN = "unusable_edit", "not_run"  # errors' codes
_NOT_THE_FILES = ("series", "changed", "parameter", UNUSABLE_EDIT, NOT_RUN)  # of such faults
_TEXTS = ("identity", "source", "study_uid", "series_uid", "series_description")
_WITH_PATHS = (  # the keys, at any depth, whose texts may repeat a scan's path
    *("source", "was_at", "home", "other_channels", "reference", "manifest"),
    *("error", "message", "series_description"),
)
_LABEL_KEYS = {"name", "value", "channel", "voxels", "volume_ml", "extent_mm"}


class ModelId(NamedTuple):
    """The model that made a result. In JSON it is a list."""

    name: str
    version: int
    weights_sha256: str | None

    @classmethod
    def of(cls, report: Report) -> "ModelId":
        """The one that gave this answer."""
        return cls(report["model"], report["model_version"], report["weights"]["sha256"])

    def __str__(self) -> str:
        return f"{self.name} v{self.version} (weights {str(self.weights_sha256)[:12]})"


class _SomeLabels(TypedDict, total=False):
    labels: list[str]  # absent where the mask has all of the model's


class _Options(_SomeLabels):
    mode: str
    keep_largest: bool


class MadeFrom(TypedDict):
    """All that decides whether a result still holds."""

    input: str  # the scan's fingerprint
    model: ModelId
    settings: _Options
    wanted: list[str]  # formats, "preview", "probabilities", "identify", "store URL", "accept CODE"


class Unedited(TypedDict):
    """Of the model's own mask, which the folder keeps a copy of."""

    checksum: str | None
    report: SegmentationReport


class _Withdrawal(TypedDict, total=False):
    withdrawn: bool  # whether its manifest no longer lists it


class RecordedCase(_Withdrawal):
    """As `finding.found.Case`."""

    name: str
    reference: str | None
    columns: dict[str, str]
    manifest: str


class _Bookkeeping(TypedDict, total=False):
    """Records of 0.1.0 have only `made_from`. A change in these alone leaves reports/ as it is."""

    name: str  # its stem, which starts the names of all its files
    made_from: MadeFrom
    distinction: str  # tells apart the volumes of one series
    was_at: list[str]  # its last few sources, which a table may still name
    aliases: dict[str, str]  # as `FoundScan.aliases`. Only the hidden copy has these two
    plain_name: str  # the stem that it would have had without them
    home: str  # where the results folder was, by which paths are found once a study has moved
    other_channels: list[str]  # their sources, where each has files of its own
    stamp: str  # while it stays the same, the scan need not be read
    scan_sha256: str | None  # of its files
    scan_checksum: str  # of its voxels and their grid
    mask_checksum: str | None
    method: Method  # where its model has said more of itself than the report has
    digests: dict[str, str]  # of each file that is as we wrote it
    kept: dict[str, str]  # of each file that someone has changed, or may have, as it was last seen
    stored: list[str]  # the archives that hold this mask; as URL#dicom-sr, those with its SR


BOOKKEEPING = frozenset(_Bookkeeping.__annotations__)


class _Occasional(TypedDict, total=False):
    case: RecordedCase  # only from a manifest
    versions: dict[str, str | None]  # of the client and of Triton, when the mask was made
    patient: dict[str, str]  # only with --identify
    unedited: Unedited
    outdated: str  # why the result no longer fits the files
    superseded: bool  # its case is known to have another scan now


class Record(_Bookkeeping, _Occasional):
    """One scan's entry. It has a report, an error, or both."""

    format_version: int
    identity: str
    source: str
    study_uid: str
    series_uid: str
    series_description: str
    outputs: list[str]
    report: SegmentationReport | None
    error: str | None
    error_code: str | None
    transient: bool  # whether the next run tries again


def sha256(content: bytes) -> str:
    """The digest by which a file is known to be unchanged."""
    return hashlib.sha256(content).hexdigest()


def scan_checksum(scan: Scan) -> str:
    """Of its voxels and grid, so that packing or converting the file keeps it."""
    return digest_of(f"{_voxels_and_grid(scan)}|[]")


def _voxels_and_grid(scan: Scan) -> str:
    grid = None if scan.affine is None else (scan.affine.round(3) + 0).tolist()
    return f"{checksum(scan.voxels)}|{scan.voxels.shape}|{grid}"


def readers_warnings(record: Record, scan: Scan) -> int | None:
    """How many of its first warnings its checksum counts. None if that is not of this scan.

    Version 0.2.0 put the codes that the scan's reader gave into the checksum.
    """
    codes = [entry["code"] for entry in record["report"]["warnings"]] if record["report"] else []
    own = _voxels_and_grid(scan)
    counts = {digest_of(f"{own}|{codes[:count]}"): count for count in range(len(codes) + 1)}
    return counts.get(record.get("scan_checksum", ""))


def has_voxels(record: Record, scan: Scan) -> bool:
    """Whether its result was made from these very voxels, on this grid."""
    return readers_warnings(record, scan) is not None


def blank_record(found: FoundScan) -> Record:
    """Says which scan it is, and nothing yet of what came of it."""
    series = None if found.error and found.error.code == "series" else found.series
    record: Record = {
        "format_version": FORMAT_VERSION,
        "identity": found.identity,
        "source": found.source,
        "study_uid": found.series.study_uid if found.series else "",
        "series_uid": series.uid if series else "",
        "series_description": series.title if series else "",
        "distinction": series.distinction if series else "",
        "outputs": [],
        "report": None,
        "error": None,
        "error_code": None,
        "transient": False,
    }
    if found.aliases:
        record |= {"aliases": found.aliases, "plain_name": found.stem}
    return record | {"case": cast(RecordedCase, asdict(found.case))} if found.case else record


def as_shown(record: Record, *, identify: bool) -> Record:
    """As it may be read and passed on: unless `identify`, no path in it names its patient."""
    shown = {key: value for key, value in record.items() if key not in ("aliases", "plain_name")}
    if not identify and (aliases := record.get("aliases")):
        return cast(Record, _hidden(shown, aliases))
    return cast(Record, shown)


def _hidden(value: Any, aliases: dict[str, str], key: str = "") -> Any:
    # The columns are the user's own, and `edited` only names a file of the results.
    if isinstance(value, dict) and key != "columns" and value.get("code") != "edited":
        return {own: _hidden(item, aliases, own) for own, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, aliases, key) for item in value]
    return hide(value, aliases) if key in _WITH_PATHS and isinstance(value, str) else value


def case_name(stem: str, record: Record) -> str:
    """As its manifest has it, or else the scan's name."""
    return record["case"]["name"] if "case" in record else stem


def stated_reference(record: Record) -> str | None:
    """The path that its manifest gave."""
    return record["case"]["reference"] if "case" in record else None


def is_withdrawn(record: Record) -> bool:
    """Whether its case was taken off the manifest, and so is no part of the study."""
    return "case" in record and record["case"].get("withdrawn", False)


def in_study(records: Mapping[str, Record]) -> dict[str, Record]:
    """All but the withdrawn ones."""
    return {stem: record for stem, record in records.items() if not is_withdrawn(record)}


def relocated(
    record: Record, folder: Path, path: str, exists: Callable[[str], object] = os.path.exists
) -> str:
    """Where it is now, if the study was moved, or was copied together with its manifest."""
    home, here = record.get("home"), os.path.realpath(folder)
    if home in (None, here):
        return path

    def beside(old: str) -> str:
        try:
            return os.path.normpath(os.path.join(here, os.path.relpath(old, home)))
        except ValueError:  # it is on another drive
            return old

    copied = "case" in record and os.path.exists(beside(record["case"]["manifest"]))
    return beside(path) if (copied or not exists(path)) and exists(beside(path)) else path


def is_transient(error: BaseException) -> bool:
    """Whether the fault is not the file's own, so that the next run tries it again."""
    if not isinstance(error, ScanError) or error.code in _NOT_THE_FILES:
        return True
    while error.__cause__:
        error = error.__cause__
    return isinstance(error, MemoryError) or bool(getattr(error, "errno", None))


def failed(found: FoundScan, error: BaseException, record: Record | None = None) -> Record:
    """The record, or else a blank one, with this error in it."""
    message = cause_of(error)
    record = record or blank_record(found)
    if found.aliases:
        record = record | {"aliases": record.get("aliases", {}) | found.aliases}
    return record | {
        "error": message if found.name in message else f"{found.name}: {message}",
        "error_code": error.code if isinstance(error, ScanError) else "failed",
        "transient": is_transient(error),
    }


def has_result(record: Record) -> bool:
    """Whether a mask was written, even if something else failed."""
    return bool(record["report"] and record["outputs"])


def is_refused(record: Record) -> bool:
    """Whether it has a result of a scan that is refused today."""
    report = record["report"]
    return bool(report and refusing(report["warnings"], report.get("accepted", ())))


def is_withheld(record: Record) -> bool:
    """Whether its measures are kept out of sight, where they would be taken for the case's."""
    return is_refused(record) or "superseded" in record or is_withdrawn(record)


def _with_refusal(record: Record) -> Record:
    """With the cause for its error, if it `is_refused`."""
    if (report := record["report"]) and not record["error"]:
        try:
            refuse(report["warnings"], report.get("accepted", ()))
        except ScanError as error:
            message = f"its measures are withheld until segment has judged it anew: {error}"
            return record | {"error": message, "error_code": error.code, "transient": True}
    return record


def judged(record: Record, findings: list[ReportWarning], accept: Collection[str]) -> Record:
    """With today's findings in place of those that refused its result. Raises if they refuse it."""
    accepted = refuse(findings, accept)

    def mended(report: SegmentationReport) -> SegmentationReport:
        others = [entry for entry in report["warnings"] if entry["code"] not in REFUSED]
        # In their old order where none has gone, since `readers_warnings` goes by that.
        warnings = findings if findings == report["warnings"] else [*refusing(findings), *others]
        return report | {"warnings": warnings, "accepted": accepted}

    assert record["report"]
    record = record | {"report": mended(record["report"])}
    if own := record.get("unedited"):
        record["unedited"] = own | {"report": mended(own["report"])}
    return record


def method_of(record: Record) -> Method | None:
    """How its mask was made. None for a result of 0.2.0 that has not met its server since."""
    return record.get("method") or (record["report"].get("method") if record["report"] else None)


def with_method(record: Record, served: Method) -> Record:
    """With what its model says of itself now. How its mask was made stays, if that is on record."""
    known = method_of(record)
    made = {key: value for key, value in (known or {}).items() if key in Method.__required_keys__}
    now = cast(Method, {**served, **made})
    return record | {"method": now} if record["report"] and now != known else record


def brief_outputs(record: Record) -> list[str]:
    """Its files' names, with their folder in place of those of the labels."""
    names = (n.partition("/")[0] + "/" if is_label_path(n) else n for n in record["outputs"])
    return list(dict.fromkeys(names))


def labels_asked(record: Record) -> list[str] | None:
    """The labels that its mask was limited to, if it was."""
    return record["made_from"]["settings"].get("labels")


def model_report(record: Record) -> SegmentationReport | None:
    """The report of the model's own mask, whatever was done to that since."""
    return record["unedited"]["report"] if "unedited" in record else record["report"]


def known_labels(report: SegmentationReport) -> list[CardLabel]:
    """All of the model's, with those that `--labels` left out."""
    return [*report["labels"], *(report["subset"]["left_out"] if "subset" in report else ())]


def mark_of(record: Record) -> str:
    """Its scan's `FoundScan.content`, or in a record of 0.1.0 its `FoundScan.fingerprint`."""
    return record.get("scan_sha256") or record["made_from"]["input"]


def has_digests(record: Record) -> bool:
    """Whether it can tell that a file has changed. The results of 0.1.0 cannot."""
    return record.get("digests") is not None


def last_seen(record: Record) -> dict[str, str]:
    """The digest of each of its files when a run last saw it, whoever wrote it."""
    return record.get("digests", {}) | record.get("kept", {})


def warnings_of(record: Record) -> list[ReportWarning]:
    """Those of its report, and its own."""
    outdated = [warning("outdated", record["outdated"])] if record.get("outdated") else []
    withdrawn = [warning("withdrawn", "the manifest no longer lists it")] * is_withdrawn(record)
    return [*(record["report"]["warnings"] if record["report"] else ()), *outdated, *withdrawn]


def flags_of(record: Record) -> list[ReportWarning]:
    """The warnings that single out this scan. That the demo network ran is true of all."""
    return [entry for entry in warnings_of(record) if entry["code"] != "demo_weights"]


def check_version(value: Any, file: Path) -> None:
    """Refuse what a later release wrote."""
    if (version := value["format_version"]) > FORMAT_VERSION:
        raise OutputError(f"{file} has format version {version}; upgrade monai-triton to go on")


def parse_json(content: bytes | None) -> Any:
    """None for what is missing or is no JSON."""
    try:
        return json.loads(content or b"")
    except (ValueError, RecursionError):
        return None


def as_record(value: Any, stem: str, file: Path) -> Record | None:
    """None for what is damaged, is some other JSON, or is a copy of another scan's record."""
    try:
        if "identity" in value:
            check_version(value, file)
        made_from = value["made_from"] | {"model": ModelId(*value["made_from"]["model"])}
        sound = (
            all(isinstance(value[key], str) for key in _TEXTS)
            and value.keys() >= Record.__required_keys__
            and made_from.keys() >= MadeFrom.__required_keys__
            and value.get("name", stem) == stem
            and ("case" not in value or value["case"].keys() >= RecordedCase.__required_keys__)
            and all(is_output_of(stem, name) for name in value["outputs"])
            and (_is_report(value["report"]) if value["report"] else value["error"])
        )
    except (LookupError, TypeError, AttributeError):
        return None
    if not sound:
        return None
    return _with_refusal(_without_idle_warning(cast(Record, value | {"made_from": made_from})))


def _without_idle_warning(record: Record) -> Record:
    """Up to 0.2.0, a model that does not reorient put `voxel_order` on files too, not only on DICOM."""
    if record["series_uid"] or record["study_uid"] or record["series_description"]:
        return record
    for report in filter(None, (record["report"], model_report(record))):
        if "voxel_order" not in report.get("accepted", ()):
            report["warnings"] = [w for w in report["warnings"] if w["code"] != "voxel_order"]
    return record


def _is_report(report: Any) -> bool:
    labels = report["labels"]
    return (
        report.keys() >= {"model", "model_version", "mode"}
        and report["weights"].keys() >= {"source", "sha256"}
        and all(entry.keys() >= {"code", "message"} for entry in report["warnings"])
        and all(entry.keys() >= _LABEL_KEYS for entry in labels)
        and all(isinstance(e["voxels"] + (e["volume_ml"] or 0), int | float) for e in labels)
    )
