"""From a series that has gone quiet to its results in the spool, or to the cause why not."""

import hashlib
import threading
from dataclasses import dataclass, replace

from monai_triton.client import Client
from monai_triton.core.card import ModelCard, select_labels, split_labels
from monai_triton.core.errors import (
    DeadlineError,
    MonaiTritonError,
    OutputError,
    ScanError,
    ServerError,
    ServerUnavailableError,
    cause_of,
)
from monai_triton.core.findings import REFUSED, refusing
from monai_triton.core.report import ReportWarning, warning
from monai_triton.finding.found import FoundScan
from monai_triton.finding.selection import Series
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.dicom.writing.description import NodeRun
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.ours import checksum
from monai_triton.node.choosing import NoVolume, PassedOver, choose
from monai_triton.node.ledger import Ledger, Tell, Turn
from monai_triton.node.settings import NodeSettings
from monai_triton.node.shortfall import shortfall
from monai_triton.result import Segmentation

_MOST_STRIKES, _MOST_CRASHES = 3, 5
_OUTAGE_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 120.0
_RELEASE = "`monai-triton spool SPOOL ID --release`"
_WHERE_TO_ACCEPT = (
    " (`monai-triton spool SPOOL ID` takes --accept for one series, `receive` for all)"
)


class _Over(Exception):
    """Another image has come, or the node is stopping."""


@dataclass
class _Trouble:
    """How a series has fared on a server that seemed to be up."""

    attempts: int = 0
    strikes: int = 0  # the attempts whose failure was its own
    successes: int = -1  # of other series, by its last attempt


@dataclass(frozen=True)
class _Made:
    """One volume's result."""

    series: Series
    scan: DicomScan
    result: Segmentation

    @property
    def identity(self) -> str:
        """All that it says. It is the same for a series that came in another transfer syntax."""
        scan, report = self.scan, self.result.report
        images = [(found.uid, found.frame, found.position) for found in scan.stack.slices]
        labels = [(entry["name"], entry["value"]) for entry in report["labels"]]
        model, mask = (report["model"], report["weights"]["sha256"]), checksum(self.result.mask.T)
        source = sorted(scan.source.attributes.items())
        return ascii([source, images, model, labels, mask, *report.get("accepted", ())])

    def encode(self, settings: NodeSettings, run: int) -> dict[str, bytes]:
        """By format."""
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
    """The workers' threads share it."""

    def __init__(
        self,
        client: Client,
        ledger: Ledger,
        settings: NodeSettings,
        tell: Tell,
        stop: threading.Event,
    ) -> None:
        self._client, self._ledger, self._settings = client, ledger, settings
        self._tell, self._stop = tell, stop
        self._troubles: dict[str, _Trouble] = {}
        self._successes, self._outage = 0, ""

    def step(self) -> bool:
        """Work on one series. False if none is due."""
        with self._ledger.take() as turn:
            if turn:
                self._try(turn)
        return turn is not None

    def check_unsent(self) -> None:
        """Call it before any result is sent. A spool of format 1 may hold some that are wrong."""
        for id in (id for id in self._ledger.unsent() if not self._ledger.entry(id).checked):
            codes = {*self._ledger.entry(id).warnings, *(own["code"] for own in self._doubts(id))}
            if codes & {*REFUSED, "empty_mask"}:
                self._ledger.redo(id)

    def card(self) -> ModelCard:
        """The model's. Raises, and says so once, for as long as it cannot be used."""
        try:
            card = self._card()
        except ServerError as error:
            was, self._outage = self._outage, str(error)
            if was != str(error):
                self._tell(f"waiting for the model: {error}")
            raise
        self._outage = ""
        return card

    def _card(self) -> ModelCard:
        name, listed = self._settings.model, self._client.models()
        usable = {m["name"]: m for m in listed if m["task"] == "segmentation"}
        if name not in usable:
            others = ", ".join(usable) or "none"
            raise ServerError(f"the server has no segmentation model {name}; it has: {others}")
        if len(channels := usable[name]["channels"]) > 1:
            raise ServerError(f"{name} takes {len(channels)} channels, and a series gives one")
        card = ModelCard.from_listed(usable[name])
        if not (self._settings.rules.names_kind or card.mismatch("any other")):
            raise ServerError(
                f"{name} does not say which modality it is for, so the node needs --series: "
                "modality=MR, description=TEXT, or all if it is sent nothing else"
            )
        if card.newest and (labels := self._labels(card)) is not None:
            try:
                select_labels(card.newest["labels"], labels)
            except ScanError as error:  # no series is at fault
                raise ServerError(str(error)) from error
        return card

    def _labels(self, card: ModelCard) -> list[str] | None:
        typed = self._settings.labels
        return list(split_labels(typed, card.newest)) if typed else None

    def _try(self, turn: Turn) -> None:
        try:
            card = self.card()
        except ServerError as error:
            self._ledger.postpone(turn, str(error), _OUTAGE_PAUSE_S)
            self._stop.wait(_OUTAGE_PAUSE_S)
            return
        try:
            self._work(turn, card)
        except _Over:
            pass
        except PassedOver as reason:
            cause = self._plain(turn, str(reason))
            self._ledger.settle(turn, "passed_over", "passed over", cause=cause)
        except Exception as error:
            self._failed(turn, error)
            return
        self._troubles.pop(turn.id, None)

    def _work(self, turn: Turn, card: ModelCard) -> None:
        ledger, spool = self._ledger, self._ledger.spool
        self._check_whole(turn.id)
        if "wrong_modality" in self._accept(turn.id):
            card = replace(card, modality=None)
        with ledger.at_risk(turn.id):
            study = map(spool.images, ledger.study_of(turn.id))
            try:
                chosen = choose(spool.images(turn.id), study, self._settings.rules, card)
            except NoVolume:  # the first images of one may look so
                if self._hold(turn, self._doubts(turn.id, by_numbers=False)):
                    return
                raise
        entry, doubts = ledger.entry(turn.id), self._doubts(turn.id)
        if not entry.cut and (error := next((own.error for own in chosen if own.error), None)):
            raise error  # no release would help it
        if not self._hold(turn, doubts):
            self._record(turn, [self._segment(turn, found, card, doubts) for found in chosen])

    def _hold(self, turn: Turn, doubts: list[ReportWarning]) -> bool:
        """False if the user has accepted them all."""
        if doubt := next(iter(refusing(doubts, self._accept(turn.id))), None):
            cause = f"{doubt['message']}; send the rest or all of it, or release it with {_RELEASE}"
            code = doubt["code"]
            self._ledger.settle(turn, "held", f"held ({code})", cause=cause, code=code)
        return bool(doubt)

    def _record(self, turn: Turn, made: list[_Made]) -> None:
        ledger, entry = self._ledger, self._ledger.entry(turn.id)
        found = (finding["code"] for own in made for finding in own.result.report["warnings"])
        warnings = tuple(dict.fromkeys(found))
        sendable = {number: own for number, own in enumerate(made, 1) if own.result.mask.any()}
        if not sendable:
            cause = "the model found nothing in it, so nothing is sent"
            ledger.settle(turn, "passed_over", cause, cause=cause, warnings=warnings)
            return
        digest = hashlib.sha256("".join(own.identity for own in made).encode()).hexdigest()
        is_new = digest != entry.result
        run, files = entry.run + is_new, dict[str, bytes]()
        with ledger.at_risk(turn.id):
            for number, own in sendable.items() if is_new or entry.resend else ():
                for format, content in own.encode(self._settings, run).items():
                    files[f"run{run}_volume{number}_{format}.dcm"] = content
        said = f"segmented, as run {run}" if is_new else f"the result is that of run {run}"
        said += f", with the warnings {', '.join(warnings)}" * bool(warnings)
        ledger.settle(turn, "segmented", said, files, run=run, result=digest, warnings=warnings)

    def _accept(self, id: str) -> tuple[str, ...]:
        return (*self._settings.accept, *self._ledger.entry(id).accepted)

    def _doubts(self, id: str, *, by_numbers: bool = True) -> list[ReportWarning]:
        ledger, images = self._ledger, self._ledger.spool.images
        study = map(images, ledger.study_of(id))
        cause = shortfall(ledger.entry(id), images(id), study, by_numbers=by_numbers)
        return [warning("interrupted", cause)] if cause else []

    def _check_whole(self, id: str) -> None:
        entry, cure = self._ledger.entry(id), "send the whole series again"
        if entry.crashes >= _MOST_CRASHES:
            raise ScanError(f"the node ended {entry.crashes} times while it read it", "crashed")
        if refused := self._ledger.count_refused(id):
            cause = "could not be stored, for lack of space or as larger than --max-image-mb"
            raise ScanError(f"{refused} of its images {cause}; {cure}", "incomplete")
        if (count := self._ledger.spool.count(id)) < max(entry.least_images, 1):
            had = f", and had {entry.least_images} before it expired" * bool(entry.least_images)
            raise ScanError(f"it has {count} image(s){had}; {cure}", "incomplete")

    def _segment(
        self, turn: Turn, found: FoundScan, card: ModelCard, doubts: list[ReportWarning]
    ) -> _Made:
        def go_on(_: object = None) -> None:
            if self._stop.is_set() or not self._ledger.is_current(turn):
                raise _Over

        with self._ledger.at_risk(turn.id):
            scan = found.read(card.limits)
        assert isinstance(scan, DicomScan) and found.series
        go_on()
        settings = self._settings
        result = self._client.segment(
            replace(scan, warnings=(*doubts, *scan.warnings)),
            accept=self._accept(turn.id),
            model=settings.model,
            mode=settings.mode,
            keep_largest=settings.keep_largest,
            labels=self._labels(card),
            progress=go_on,
        )
        self._successes += 1
        return _Made(found.series, scan, result)

    def _failed(self, turn: Turn, error: Exception) -> None:
        """An outage may look like a scan that kills the server, but then no other scan succeeds."""
        code = error.code if isinstance(error, MonaiTritonError) else "internal"
        trouble = self._troubles.setdefault(turn.id, _Trouble())
        away = isinstance(error, ServerUnavailableError | DeadlineError) or code == "unknown_model"
        full = code == "disk_full" or (
            isinstance(error, OSError) and OutputError.of("", error).code == "disk_full"
        )
        trouble.strikes += 0 <= trouble.successes < self._successes if away else not full
        trouble.attempts, trouble.successes = trouble.attempts + 1, self._successes
        cause = self._plain(turn, cause_of(error))
        cause += _WHERE_TO_ACCEPT * (code in REFUSED)
        if isinstance(error, ScanError) or trouble.strikes >= _MOST_STRIKES:
            del self._troubles[turn.id]
            self._ledger.settle(turn, "failed", f"set aside ({code})", cause=cause, code=code)
        else:
            self._tell(f"{turn.id}: it will be tried again ({code})")
            self._ledger.postpone(turn, cause, min(2 ** min(trouble.attempts, 9), _LONGEST_PAUSE_S))

    def _plain(self, turn: Turn, cause: str) -> str:
        folder = self._ledger.spool.images(turn.id)
        return cause.replace(f"{folder}: ", "").replace(f"{folder}/", "")
