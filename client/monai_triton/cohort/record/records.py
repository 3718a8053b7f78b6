"""The record of one scan and one model: its report, what it was made from, and its files."""

import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

from pydantic import Field

from monai_triton.cohort.record.storage import AS_SENT, StoredModel, StoredReport, time_now
from monai_triton.core.card import CardLabel
from monai_triton.core.errors import ScanError, cause_of
from monai_triton.core.findings import refusing
from monai_triton.core.report import (
    Method,
    Report,
    ReportWarning,
    SegmentationReport,
    has_warning,
    warning,
)
from monai_triton.finding.found import FoundScan, ManifestCase, ManifestLayout
from monai_triton.finding.names import hide
from monai_triton.formats.files import folded

FORMAT_VERSION = 2  # only of a record with a tag, so that earlier releases can open any other
UNUSABLE_EDIT, NOT_RUN = "unusable_edit", "not_run"  # error codes
_RETRIED_CODES = (
    *("series", "changed", "parameter", UNUSABLE_EDIT, NOT_RUN),
    *("too_large", "no_memory"),  # the next job may have more memory, or its model other limits
)
_KEYS_WITH_PATHS = (  # at any depth, the keys whose texts may repeat a scan's path
    *("source", "was_at", "home", "other_channels", "reference", "manifest"),
    *("error", "message", "series_description"),
)


class ModelId(NamedTuple):
    """The model that made a result. In JSON it is a list."""

    name: str
    version: int
    weights_sha256: str | None

    @classmethod
    def of(cls, report: Report) -> "ModelId":
        """Return the model that gave this report."""
        return cls(report["model"], report["model_version"], report["weights"]["sha256"])

    def __str__(self) -> str:
        return f"{self.name} v{self.version} (weights {str(self.weights_sha256)[:12]})"


class MaskSettings(StoredModel):
    """The settings that change which mask a model gives."""

    mode: str
    keep_largest: bool
    labels: list[str] | None = None  # None: all of the model's


class MadeFrom(StoredModel):
    """The scan, the model and the options that a result was made from."""

    input: str  # the scan's fingerprint
    model: ModelId
    settings: MaskSettings
    wanted: list[str]  # formats, "preview", "probabilities", "identify", "store URL", "accept CODE"


class Unedited(StoredModel):
    """The checksum and the report of the model's own mask, for a case that was corrected."""

    checksum: str | None
    report: StoredReport


class MaskEdit(StoredModel):
    """One correction of a mask, with the mask's checksums before it and after it."""

    reader: str  # "" for the unnamed reader, and for an edit in another program
    time: str
    before: str | None
    after: str | None


class RecordedCase(StoredModel):
    """What a manifest said of a case, as in `ManifestCase`."""

    name: str
    reference: str | None
    columns: dict[str, str]
    manifest: str
    raters: dict[str, str] = Field(default_factory=dict)  # only if the case has any
    layout: ManifestLayout = ManifestLayout()  # only if the user has stated one
    withdrawn: bool = False  # its manifest no longer lists it

    @classmethod
    def of(cls, case: ManifestCase) -> "RecordedCase":
        """Return what is stored of a case."""
        return cls(**asdict(case)).replace(raters=case.raters or None, layout=case.layout or None)


def _not_made() -> MadeFrom:
    settings = MaskSettings(mode="", keep_largest=False)
    return MadeFrom(input="", model=ModelId("", 0, None), settings=settings, wanted=[])


class _Bookkeeping(StoredModel):
    """The keys that only we read. A change in these alone leaves reports/ as it is."""

    name: str = ""  # the stem, which starts the names of all the scan's files
    made_from: MadeFrom = Field(default_factory=_not_made)  # every stored record has it
    distinction: str = ""  # tells apart the volumes of one series
    was_at: list[str] = Field(default_factory=list)  # earlier sources, which a table may name
    aliases: dict[str, str] = Field(default_factory=dict)  # as `FoundScan.aliases`
    plain_name: str | None = None  # the stem without aliases. Only the hidden copy has these two
    home: str | None = None  # where the results folder was, by which moved paths are found
    other_channels: list[str] = Field(default_factory=list)  # their sources, if in other files
    stamp: str | None = None  # while it stays the same, the scan need not be read
    scan_sha256: str | None = None  # of the scan's files
    scan_checksum: str | None = None  # of the scan's voxels and their grid
    mask_checksum: str | None = None  # of the mask's voxels
    method: Annotated[Method | None, AS_SENT] = None  # if the model has said more since its report
    digests: dict[str, str] = Field(default_factory=dict)  # of each file that is as we wrote it
    kept: dict[str, str] = Field(default_factory=dict)  # of each other file, as it was last seen
    stored: list[str] = Field(default_factory=list)  # URLs that hold the mask; URL#dicom-sr, its SR


BOOKKEEPING = frozenset(_Bookkeeping.model_fields)


class Record(_Bookkeeping):
    """What one model made of one scan in a results folder. It has a report, an error, or both.

    The stem of a case's record is CASE for the model that the folder began with alone, and
    CASE.TAG for any other model.
    """

    format_version: int
    identity: str
    source: str
    study_uid: str
    series_uid: str
    series_description: str
    outputs: list[str]
    report: StoredReport | None
    error: str | None
    error_code: str | None
    transient: bool  # whether the next run tries again
    tag: str = ""  # the model's name, if the stem has it
    case: RecordedCase | None = None  # only from a manifest
    versions: dict[str, str | None] = Field(default_factory=dict)  # of the client and of Triton
    patient: dict[str, str] = Field(default_factory=dict)  # only with --identify
    unedited: Unedited | None = None
    edits: list[MaskEdit] = Field(default_factory=list)  # since the first in review, oldest first
    outdated: str | None = None  # why the result no longer fits the files
    superseded: bool = False  # its case is known to have another scan now

    @classmethod
    def blank(cls, name: str) -> "Record":
        """Return a record that says nothing but its name."""
        return cls(
            name=name,
            format_version=1,
            identity="",
            source="",
            study_uid="",
            series_uid="",
            series_description="",
            outputs=[],
            report=None,
            error=None,
            error_code=None,
            transient=False,
        )

    @classmethod
    def of(cls, found: FoundScan, case_stem: str = "", tag: str = "") -> "Record":
        """Return a record that says which scan it is, and nothing yet of what came of it."""
        record = cls.blank(stem_of(case_stem, tag)).located(found)
        return record.replace(tag=tag, format_version=FORMAT_VERSION) if tag else record

    def located(self, found: FoundScan) -> "Record":
        """Return the record with where its scan is now, and what the scan's headers say."""
        series = None if found.error and found.error.code == "series" else found.series
        return self.replace(
            identity=found.identity,
            source=found.source,
            study_uid=found.series.study_uid if found.series else "",
            series_uid=series.uid if series else "",
            series_description=series.title if series else "",
            distinction=series.distinction if series else "",
            aliases=found.aliases | self.aliases or None,  # its earlier paths have those
            plain_name=found.stem if found.aliases else None,
            case=RecordedCase.of(found.case) if found.case else self.case,
        )

    @property
    def case_stem(self) -> str:
        """The start of the stem, which the records of all the case's models share."""
        return self.name.removesuffix(stem_of("", self.tag))

    @property
    def case_name(self) -> str:
        """The case's name in its manifest, or else the scan's name."""
        return self.case.name if self.case else self.case_stem

    @property
    def stated_references(self) -> dict[str, str]:
        """The paths that the case's manifest gave, as in `ManifestCase.references`."""
        if not (case := self.case):
            return {}
        return ({"": case.reference} if case.reference else {}) | case.raters

    @property
    def model(self) -> ModelId:
        """The model that the scan was sent to."""
        return self.made_from.model

    @property
    def has_result(self) -> bool:
        """Whether a mask was written, even if something else failed."""
        return bool(self.report and self.outputs)

    @property
    def is_edited(self) -> bool:
        """Whether a run has taken up a correction of the mask."""
        return self.unedited is not None

    @property
    def edited_by(self) -> list[str]:
        """The named readers whose edits have led to the present mask, the earliest first."""
        chain, checksum = list[str](), self.mask_checksum
        for edit in reversed(self.edits):
            if self.unedited and edit.after == checksum != self.unedited.checksum:
                chain, checksum = [edit.reader, *chain], edit.before
        return list({folded(name): name for name in chain if name}.values())

    @property
    def is_picture(self) -> bool:
        """Whether the result is of a 2-D image, in which nothing has a size in millimetres."""
        unmeasured = self.report and self.report["labels"][0]["volume_ml"] is None
        return bool(unmeasured) and not self.lacks_organ

    @property
    def lacks_organ(self) -> bool:
        """Whether the organ to crop to was not found, so that an empty label has no volume."""
        return bool((report := self.model_report) and has_warning(report, "organ_not_found"))

    @property
    def scan_digest(self) -> str:
        """The scan's `FoundScan.content`, or until that is verified its `FoundScan.fingerprint`."""
        return self.scan_sha256 or self.made_from.input

    @property
    def is_unverified(self) -> bool:
        """Whether the result has no digests of its files, so that any mask may be edited."""
        return self.has_result and not (self.digests or self.kept)

    @property
    def is_withdrawn(self) -> bool:
        """Whether the case was taken off its manifest, and so is no part of the cohort."""
        return bool(self.case and self.case.withdrawn)

    @property
    def is_refused(self) -> bool:
        """Whether the result has a warning that refuses a scan, and that nobody has accepted."""
        report = self.report
        return bool(report and refusing(report["warnings"], report.get("accepted", ())))

    @property
    def is_withheld(self) -> bool:
        """Whether the measures are kept out of sight, as they would be taken for the case's."""
        return self.is_refused or self.superseded or self.is_withdrawn

    @property
    def known_method(self) -> Method | None:
        """How the mask was made, if its server has said so."""
        return self.method or (self.report.get("method") if self.report else None)

    @property
    def model_report(self) -> SegmentationReport | None:
        """The report of the model's own mask, whatever was done to the mask since."""
        return self.unedited.report if self.unedited else self.report

    @property
    def known_labels(self) -> list[CardLabel]:
        """All of the model's labels, with those that `--labels` left out."""
        report = self.model_report
        assert report
        return [*report["labels"], *(report["subset"]["left_out"] if "subset" in report else ())]

    @property
    def brief_outputs(self) -> list[str]:
        """The names of the files, with its folder in place of each label's file or mesh."""
        names = (n.partition("/")[0] + "/" if "/" in n else n for n in self.outputs)
        return list(dict.fromkeys(names))

    @property
    def last_seen(self) -> dict[str, str]:
        """Each file's digest when a run last saw it, whoever wrote it."""
        return self.digests | self.kept

    @property
    def warnings(self) -> list[ReportWarning]:
        """The report's warnings, and then the record's own."""
        warnings = list(self.report["warnings"]) if self.report else []
        if self.outdated:
            warnings.append(warning("outdated", self.outdated))
        if self.is_withdrawn:
            warnings.append(warning("withdrawn", "the manifest no longer lists it"))
        return warnings

    @property
    def flags(self) -> list[ReportWarning]:
        """The warnings that single out this scan. That the demo network ran is true of all."""
        return [entry for entry in self.warnings if entry["code"] != "demo_weights"]

    def shown(self, *, identify: bool) -> "Record":
        """Return the record as it may be passed on: unless `identify`, no path names a patient."""
        if not self.aliases:
            return self
        shown = self.replace(aliases=None, plain_name=None)
        return shown if identify else Record(**_with_aliases(shown.as_json(), self.aliases))

    def failed(self, found: FoundScan, error: BaseException) -> "Record":
        """Return the record with this error in it."""
        message = cause_of(error)
        return self.replace(
            aliases=self.aliases | found.aliases or None,
            error=message if found.name in message else f"{found.name}: {message}",
            error_code=error.code if isinstance(error, ScanError) else "failed",
            transient=is_transient(error),
        )

    def without_error(self) -> "Record":
        """Return the record as if nothing had failed."""
        return self.replace(error=None, error_code=None, transient=False)

    def renamed(self, case_stem: str, found: FoundScan) -> "Record":
        """Return the record with another stem, and with the place where its scan is now."""
        stem = stem_of(case_stem, self.tag)
        names = {name: stem + name.removeprefix(self.name) for name in self.outputs}
        return self.replace(
            name=stem,
            identity=found.identity,
            source=found.source,
            outputs=list(names.values()),
            digests={names[name]: digest for name, digest in self.digests.items()},
            kept={names[name]: digest for name, digest in self.kept.items()},
            aliases=found.aliases | self.aliases or None,
            case=self.located(found).case,
        )

    def with_edit(self, reader: str, before: str | None, after: str | None) -> "Record":
        """Return the record with one more edit. That names the last edit, if it is the same one."""
        edits = list(self.edits)
        if edits and (edits[-1].reader, edits[-1].before, edits[-1].after) == ("", before, after):
            edits.pop()
        edit = MaskEdit(reader=reader, time=time_now(), before=before, after=after)
        return self.replace(edits=[*edits, edit])

    def with_method(self, served: Method) -> "Record":
        """Return the record with what its model now says of itself. How the mask was made stays."""
        known = self.known_method
        made = {k: value for k, value in (known or {}).items() if k in Method.__required_keys__}
        now = cast(Method, {**served, **made})
        return self.replace(method=now) if self.report and now != known else self

    def relocated(
        self, folder: Path, path: str, exists: Callable[[str], object] = os.path.exists
    ) -> str:
        """Return where a recorded path is now, if it was moved or copied along with the folder."""
        home, here = self.home, os.path.realpath(folder)
        if home in (None, here):
            return path

        def beside(old: str) -> str:
            try:
                return os.path.normpath(os.path.join(here, os.path.relpath(old, home)))
            except ValueError:  # it is on another drive
                return old

        copied = self.case and os.path.exists(beside(self.case.manifest))
        return beside(path) if (copied or not exists(path)) and exists(beside(path)) else path


def _with_aliases(value: Any, aliases: dict[str, str], key: str = "") -> Any:
    if key == "raters":
        return {rater: hide(path, aliases) for rater, path in value.items()}
    # The columns are the user's own, and `edited` only names a file of the results.
    if isinstance(value, dict) and key != "columns" and value.get("code") != "edited":
        return {name: _with_aliases(item, aliases, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_aliases(item, aliases, key) for item in value]
    return hide(value, aliases) if key in _KEYS_WITH_PATHS and isinstance(value, str) else value


def stem_of(case_stem: str, tag: str) -> str:
    """Return what starts the names of a case's files, for the model with this tag."""
    return f"{case_stem}.{tag}" if tag else case_stem


def is_transient(error: BaseException) -> bool:
    """Return whether the fault is not the scan's own, so that the next run tries it again."""
    if not isinstance(error, ScanError) or error.code in _RETRIED_CODES:
        return True
    while error.__cause__:
        error = error.__cause__
    return isinstance(error, MemoryError) or bool(getattr(error, "errno", None))
