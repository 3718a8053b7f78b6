"""Segment a series that has gone quiet, and put its results, or why it has none, into the spool."""

import threading
from dataclasses import dataclass, replace

from monai_triton.client import Client
from monai_triton.core import errors
from monai_triton.core.card import ModelCard, select_labels, split_labels
from monai_triton.core.digests import sha256
from monai_triton.core.findings import REFUSED
from monai_triton.core.report import ReportWarning, warning
from monai_triton.finding.found import FoundScan
from monai_triton.finding.selection import Series
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.dicom.writing.derivation import NodeRun
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.ours import checksum
from monai_triton.node.choosing import NoVolume, PassedOver, choose
from monai_triton.node.ledger import Ledger, Ticket
from monai_triton.node.settings import NodeSettings
from monai_triton.result import Segmentation

_PARTIAL = "interrupted"  # the code of a series that may be only a part
_MOST_STRIKES, _MOST_CRASHES = 3, 5
_OUTAGE_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 120.0
_OUTAGES = (errors.ServerUnavailableError, errors.DeadlineError)
_RELEASE = "`monai-triton spool SPOOL ID --release`"
_WHERE_TO_ACCEPT = (
    " (`monai-triton spool SPOOL ID` takes --accept for one series, `receive` for all)"
)


class _Superseded(Exception):
    """Another image has come, or the node is stopping."""


@dataclass
class _Failures:
    """The failed attempts at one series."""

    attempts: int = 0
    strikes: int = 0  # the attempts that failed by the series' own fault
    successes: int = -1  # how many other series had succeeded by the last attempt


@dataclass(frozen=True)
class _VolumeResult:
    """The result for one volume of a series."""

    series: Series
    scan: DicomScan
    result: Segmentation

    @property
    def identity(self) -> str:
        """All that the result says, which is the same in any transfer syntax of the series."""
        scan, report = self.scan, self.result.report
        images = [(found.uid, found.frame, found.position) for found in scan.stack.slices]
        labels = [(entry["name"], entry["value"]) for entry in report["labels"]]
        model, mask = (report["model"], report["weights"]["sha256"]), checksum(self.result.mask.T)
        source = sorted(scan.source.attributes.items())
        return ascii([source, images, model, labels, mask, *report.get("accepted", ())])

    def encode(self, settings: NodeSettings, run: int) -> dict[str, bytes]:
        """Return the result's DICOM files, by format."""
        series, source = self.series, self.scan.source
        node_run = NodeRun.of(run, source, series.number, series.volume, series.description)
        made = (self.result.mask, self.scan, self.result.report, node_run)
        files = {"dicom-seg": encode_dicom("dicom-seg", *made)} if settings.with_seg else {}
        if "rtstruct" in settings.formats:
            files["rtstruct"] = encode_dicom("rtstruct", *made)
        if DICOM_SR in settings.formats:
            files[DICOM_SR] = encode_dicom(DICOM_SR, *made, seg=files["dicom-seg"])
        return files


class SeriesSegmenter:
    """Takes due series from the ledger, and segments them. The workers' threads share it."""

    def __init__(self, client: Client, ledger: Ledger, stop: threading.Event) -> None:
        self._client, self._ledger, self._stop = client, ledger, stop
        self._settings, self._log = ledger.settings, ledger.log
        self._failures: dict[str, _Failures] = {}
        self._successes, self._outage = 0, ""

    def step(self) -> bool:
        """Work on one series. Return False if none is due."""
        with self._ledger.take() as ticket:
            if ticket:
                self._try(ticket)
        return ticket is not None

    def card(self) -> ModelCard:
        """Return the model's card. While the model cannot be used, raise, and log the cause once."""
        try:
            card = self._card()
        except errors.ServerError as error:
            was, self._outage = self._outage, str(error)
            if was != str(error):
                self._log(f"waiting for the model: {error}")
            raise
        self._outage = ""
        return card

    def _card(self) -> ModelCard:
        name, listed = self._settings.model, self._client.models()
        usable = {m["name"]: m for m in listed if m["task"] == "segmentation"}
        if name not in usable:
            others = ", ".join(usable) or "none"
            cause = f"the server has no segmentation model {name}; it has: {others}"
            raise errors.ServerError(cause)
        if (count := len(usable[name]["channels"])) > 1:
            raise errors.ServerError(f"{name} takes {count} channels, and a series gives one")
        card = ModelCard.from_listed(usable[name])
        if not (self._settings.rules.names_kind or card.mismatch("any other")):
            raise errors.ServerError(
                f"{name} does not say which modality it is for, so the node needs --series: "
                "modality=MR, description=TEXT, or all if it is sent nothing else"
            )
        if card.newest and (labels := self._labels(card)) is not None:
            try:
                select_labels(card.newest["labels"], labels)
            except errors.ScanError as error:  # no series is at fault
                raise errors.ServerError(str(error)) from error
        return card

    def _labels(self, card: ModelCard) -> list[str] | None:
        typed = self._settings.labels
        return list(split_labels(typed, card.newest)) if typed else None

    def _try(self, ticket: Ticket) -> None:
        try:
            card = self.card()
        except errors.ServerError as error:
            self._ledger.postpone(ticket, str(error), _OUTAGE_PAUSE_S)
            self._stop.wait(_OUTAGE_PAUSE_S)
            return
        try:
            self._work(ticket, card)
        except _Superseded:
            pass
        except PassedOver as reason:
            cause = self._without_folder(ticket, str(reason))
            self._ledger.settle(ticket, "passed_over", "passed over", cause=cause)
        except Exception as error:
            self._failed(ticket, error)
            return
        self._failures.pop(ticket.id, None)

    def _work(self, ticket: Ticket, card: ModelCard) -> None:
        ledger, spool = self._ledger, self._ledger.spool
        self._check_whole(ticket.id)
        if "wrong_modality" in self._accept(ticket.id):
            card = replace(card, modality=None)
        with ledger.at_risk(ticket.id):
            study = ledger.study_folders(ticket.id)
            try:
                chosen = choose(spool.images(ticket.id), study, self._settings.rules, card)
            except NoVolume:  # the first images of a volume may look like none
                if self._hold(ticket, ledger.shortfall(ticket.id, by_numbers=False)):
                    return
                raise
        entry, shortfall = ledger.entry(ticket.id), ledger.shortfall(ticket.id)
        for found in chosen:
            if found.error and not entry.cut:  # releasing the series would not help
                raise found.error
        if not self._hold(ticket, shortfall):
            doubts = [warning("interrupted", shortfall)] if shortfall else []
            self._record(ticket, [self._segment(ticket, found, card, doubts) for found in chosen])

    def _hold(self, ticket: Ticket, shortfall: str | None) -> bool:
        """Hold a series that may be only a part, unless the user accepts that. Return whether held."""
        if not shortfall or _PARTIAL in self._accept(ticket.id):
            return False
        cause = f"{shortfall}; send the rest or all of it, or release it with {_RELEASE}"
        self._ledger.settle(ticket, "held", f"held ({_PARTIAL})", cause=cause, code=_PARTIAL)
        return True

    def _record(self, ticket: Ticket, made: list[_VolumeResult]) -> None:
        ledger, entry = self._ledger, self._ledger.entry(ticket.id)
        found = (finding["code"] for volume in made for finding in volume.result.report["warnings"])
        warnings = tuple(dict.fromkeys(found))
        sendable = {n: volume for n, volume in enumerate(made, 1) if volume.result.mask.any()}
        if not sendable:
            cause = "the model found nothing in it, so nothing is sent"
            ledger.settle(ticket, "passed_over", cause, cause=cause, warnings=warnings)
            return
        digest = sha256("".join(volume.identity for volume in made).encode())
        is_new = digest != entry.result
        run, files = entry.run + is_new, dict[str, bytes]()
        with ledger.at_risk(ticket.id):
            for number, volume in sendable.items() if is_new or entry.resend else ():
                for format, content in volume.encode(self._settings, run).items():
                    files[f"run{run}_volume{number}_{format}.dcm"] = content
        line = f"segmented, as run {run}" if is_new else f"the result is that of run {run}"
        line += f", with the warnings {', '.join(warnings)}" * bool(warnings)
        ledger.settle(ticket, "segmented", line, files, run=run, result=digest, warnings=warnings)

    def _accept(self, id: str) -> tuple[str, ...]:
        return (*self._settings.accept, *self._ledger.entry(id).accepted)

    def _check_whole(self, id: str) -> None:
        entry, cure = self._ledger.entry(id), "send the whole series again"
        if entry.crashes >= _MOST_CRASHES:
            cause = f"the node ended {entry.crashes} times while it read it"
            raise errors.ScanError(cause, "crashed")
        if refused := self._ledger.count_refused(id):
            cause = "could not be stored, for lack of space or as larger than --max-image-mb"
            raise errors.ScanError(f"{refused} of its images {cause}; {cure}", "incomplete")
        if (count := self._ledger.spool.count(id)) < max(entry.least_images, 1):
            had = f", and had {entry.least_images} before it expired" * bool(entry.least_images)
            raise errors.ScanError(f"it has {count} image(s){had}; {cure}", "incomplete")

    def _segment(
        self, ticket: Ticket, found: FoundScan, card: ModelCard, doubts: list[ReportWarning]
    ) -> _VolumeResult:
        def stop_if_superseded(_: object = None) -> None:
            if self._stop.is_set() or not self._ledger.is_current(ticket):
                raise _Superseded

        with self._ledger.at_risk(ticket.id):
            scan = found.read(card.limits)
        assert isinstance(scan, DicomScan) and found.series
        stop_if_superseded()
        settings = self._settings
        result = self._client.segment(
            replace(scan, warnings=(*doubts, *scan.warnings)),
            accept=self._accept(ticket.id),
            model=settings.model,
            mode=settings.mode,
            keep_largest=settings.keep_largest,
            labels=self._labels(card),
            progress=stop_if_superseded,
        )
        self._successes += 1
        return _VolumeResult(found.series, scan, result)

    def _failed(self, ticket: Ticket, error: Exception) -> None:
        """Set the series aside, or try it again later.

        An outage may look like a scan that kills the server, but in an outage no other scan succeeds.
        """
        code = error.code if isinstance(error, errors.MonaiTritonError) else "internal"
        failures = self._failures.setdefault(ticket.id, _Failures())
        away = isinstance(error, _OUTAGES) or code == "unknown_model"
        fault = errors.OutputError.of("", error).code if isinstance(error, OSError) else code
        others_succeed = 0 <= failures.successes < self._successes
        failures.strikes += others_succeed if away else fault != "disk_full"
        failures.attempts, failures.successes = failures.attempts + 1, self._successes
        cause = self._without_folder(ticket, errors.cause_of(error))
        cause += _WHERE_TO_ACCEPT * (code in REFUSED)
        if isinstance(error, errors.ScanError) or failures.strikes >= _MOST_STRIKES:
            del self._failures[ticket.id]
            self._ledger.settle(ticket, "failed", f"set aside ({code})", cause=cause, code=code)
        else:
            self._log(f"{ticket.id}: it will be tried again ({code})")
            pause_s = min(2 ** min(failures.attempts, 9), _LONGEST_PAUSE_S)
            self._ledger.postpone(ticket, cause, pause_s)

    def _without_folder(self, ticket: Ticket, cause: str) -> str:
        folder = self._ledger.spool.images(ticket.id)
        return cause.replace(f"{folder}: ", "").replace(f"{folder}/", "")
