"""Segment a series that has gone quiet, and put its results, or why it has none, into the spool."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from monai_triton.client import Client
from monai_triton.core import errors
from monai_triton.core.card import ModelCard
from monai_triton.core.digests import sha256
from monai_triton.core.findings import REFUSED
from monai_triton.core.report import ReportWarning, makers_of, warning
from monai_triton.finding.found import FoundScan
from monai_triton.finding.selection import Series
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.formats.dicom.writing.derivation import NodeRun
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.ours import checksum
from monai_triton.merging import Segmentations, merge
from monai_triton.node.choosing import NoVolume, PassedOver, choose, usable_card, wanted_labels
from monai_triton.node.ledger import Ledger, Ticket
from monai_triton.node.settings import NodeModel, NodeSettings
from monai_triton.result import Segmentation

_PARTIAL = "interrupted"  # the code of a series that may be only a part
_MOST_STRIKES, _MOST_CRASHES = 3, 5
_OUTAGE_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 120.0
_LACKING_PAUSE_S = 10.0  # while the server lacks one model, so that the others' work goes on
_NOT_FOUND = "the organ that the model looks in was not found"
_OUTAGES = (errors.ServerUnavailableError, errors.DeadlineError)
_RELEASE = "`monai-triton spool SPOOL ID --release`"
_WHERE_TO_ACCEPT = (
    " (`monai-triton spool SPOOL ID` takes --accept for one series, `receive` for all)"
)

_Cards = Mapping[NodeModel, ModelCard]
_Choices = dict[Series, dict[NodeModel, FoundScan]]  # each volume, as each model's limits find it


class _Superseded(Exception):
    """Another image has come, or the node is stopping."""


@dataclass
class _Failures:
    """The failed attempts at one result of one series."""

    attempts: int = 0
    strikes: int = 0  # the attempts that failed by the series' own fault
    successes: int = -1  # how many other results had succeeded by the last attempt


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
        models = [(own["model"], own["weights"]["sha256"]) for own in makers_of(report)]
        mask = checksum(self.result.mask.T)
        source = sorted(scan.source.attributes.items())
        return ascii([source, images, *models, labels, mask, *report.get("accepted", ())])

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
    """Takes due series from the ledger, and segments them. The workers' threads share it.

    Each result is made, fails and is tried again by itself. A merged one needs all its models.
    """

    def __init__(self, client: Client, ledger: Ledger, stop: threading.Event) -> None:
        self._client, self._ledger, self._stop = client, ledger, stop
        self._settings = ledger.settings
        self._failures: dict[str, dict[str, _Failures]] = {}  # by series, and by result
        self._successes, self._outages = 0, set[str]()

    def step(self) -> bool:
        """Work on one series. Return False if none is due."""
        with self._ledger.take() as ticket:
            if ticket:
                self._try(ticket)
        return ticket is not None

    def cards(self) -> tuple[_Cards, dict[str, str]]:
        """Return the models' cards, and by result why it cannot be made now. Log each cause once."""
        cards, causes, listed = dict[NodeModel, ModelCard](), {}, None
        for name, models in self._settings.results.items():
            try:
                listed = self._client.models() if listed is None else listed
                cards |= {model: usable_card(model, listed) for model in models}
            except errors.ServerError as error:
                causes[name] = str(error)
                if listed is None:
                    causes = dict.fromkeys(self._settings.results, str(error))
                    break
        was, self._outages = self._outages, set(causes.values())
        for cause in sorted(self._outages - was):
            self._ledger.log(f"waiting for the model: {cause}")
        return cards, causes

    def _try(self, ticket: Ticket) -> None:
        ledger, (cards, causes) = self._ledger, self.cards()
        pending = ledger.pending(ticket.id)
        for name in causes.keys() & pending:
            ledger.note_waiting(ticket, name, causes[name])
        if not cards:
            ledger.put_back(ticket, _OUTAGE_PAUSE_S)
            self._stop.wait(_OUTAGE_PAUSE_S)
            return
        failures = self._failures.setdefault(ticket.id, {})

        def attempts(name: str) -> int:
            return failures[name].attempts if name in failures else 0

        # After a failure, a model is asked alone, since it may be the one that ends the server.
        names = sorted((name for name in pending if name not in causes), key=attempts)
        names = [name for name in names if not attempts(name)] or names[:1]
        try:
            if names:
                self._work(ticket, names, cards)
        except _Superseded:
            del self._failures[ticket.id]
            return
        except Exception as error:
            for name in (name for name in ledger.pending(ticket.id) if name in names):
                self._failed(ticket, name, error)
        pending = ledger.pending(ticket.id)
        left = [attempts(name) for name in pending if name not in causes]
        if not any(left):
            del self._failures[ticket.id]
        pause_s = min(2 ** min(*left, 9), _LONGEST_PAUSE_S) if left else _LACKING_PAUSE_S
        ledger.put_back(ticket, pause_s)

    def _work(self, ticket: Ticket, names: list[str], cards: _Cards) -> None:
        ledger, chosen = self._ledger, dict[str, _Choices]()
        self._check_whole(ticket.id)
        for name in names:
            try:
                chosen[name] = self._choose(ticket.id, name, cards)
            except PassedOver as reason:
                # The first images of a volume may look like none.
                partly = isinstance(reason, NoVolume)
                if partly and self._hold(ticket, ledger.shortfall(ticket.id, by_numbers=False)):
                    return
                cause = self._without_folder(ticket, str(reason))
                ledger.settle(ticket, name, "passed over", outcome="passed_over", cause=cause)
            except errors.ScanError as error:
                self._failed(ticket, name, error)
        if not chosen or self._hold(ticket, shortfall := ledger.shortfall(ticket.id)):
            return
        doubts = [warning("interrupted", shortfall)] if shortfall else []
        made = self._segment_volumes(ticket, chosen, cards, doubts)
        for name, volumes in made.items():
            try:
                self._record(ticket, name, volumes)
            except Exception as error:
                self._failed(ticket, name, error)

    def _choose(self, id: str, name: str, cards: _Cards) -> _Choices:
        """Return the volumes of a result. Raise `PassedOver` if none of its models takes any."""
        ledger, choices, reasons = (
            self._ledger,
            defaultdict[Series, dict[NodeModel, FoundScan]](dict),
            [],
        )
        for model in self._settings.results[name]:
            card = cards[model]
            card = replace(card, modality=None) if "wrong_modality" in self._accept(id) else card
            try:
                with ledger.at_risk(id):
                    chosen = choose(
                        ledger.spool.images(id), ledger.study_folders(id), model.rules, card
                    )
            except PassedOver as reason:
                reasons.append(reason)
                continue
            for found in chosen:
                if found.error and not ledger.entry(id).cut:  # releasing the series would not help
                    raise found.error
                assert found.series
                choices[found.series][model] = found
        if not choices:
            raise max(reasons, key=lambda reason: isinstance(reason, NoVolume))
        return choices

    def _hold(self, ticket: Ticket, shortfall: str | None) -> bool:
        """Hold a series that may be only a part, unless the user accepts that. Return whether held."""
        if not shortfall or _PARTIAL in self._accept(ticket.id):
            return False
        cause = f"{shortfall}; send the rest or all of it, or release it with {_RELEASE}"
        self._ledger.hold(ticket, cause, _PARTIAL)
        return True

    def _segment_volumes(
        self,
        ticket: Ticket,
        chosen: dict[str, _Choices],
        cards: _Cards,
        doubts: list[ReportWarning],
    ) -> dict[str, list[_VolumeResult]]:
        """Return the volumes of each result that has not failed. Each is read and sent once."""
        made: dict[str, dict[Series, _VolumeResult]] = {name: {} for name in chosen}
        for series in dict.fromkeys(series for choices in chosen.values() for series in choices):
            scan, asked = None, {}
            for name in [name for name in made if series in chosen[name]]:
                try:
                    model, found = next(iter(chosen[name][series].items()))
                    with self._ledger.at_risk(ticket.id):
                        scan = scan or found.read(cards[model].limits)
                    asked[name] = list(chosen[name][series])
                except errors.ScanError as error:
                    del made[name]
                    self._failed(ticket, name, error)
            if not asked:
                continue
            assert isinstance(scan, DicomScan)
            wanted = {model: cards[model] for models in asked.values() for model in models}
            answers = self._ask(ticket, replace(scan, warnings=(*doubts, *scan.warnings)), wanted)
            for name, models in asked.items():
                if failed := [model.name for model in models if model.name in answers.errors]:
                    del made[name]
                    whose = f"{failed[0]}: " * (failed[0] != name)
                    self._failed(ticket, name, answers.errors[failed[0]], whose)
                else:
                    result = merge([answers[model.name] for model in models])
                    made[name][series] = _VolumeResult(series, scan, result)
                    self._successes += 1
        return {name: [made[name][series] for series in chosen[name]] for name in made}

    def _ask(self, ticket: Ticket, scan: DicomScan, cards: _Cards) -> Segmentations:
        def stop_if_superseded(_: object = None) -> None:
            if self._stop.is_set() or not self._ledger.is_current(ticket):
                raise _Superseded

        stop_if_superseded()
        shared = {"mode": self._settings.mode, "keep_largest": self._settings.keep_largest}
        options = {
            model.name: {
                **shared,
                "accept": self._accept(ticket.id),
                "labels": wanted_labels(model, card),
            }
            for model, card in cards.items()
        }
        return self._client.segment_several(scan, options, progress=stop_if_superseded)

    def _record(self, ticket: Ticket, name: str, made: list[_VolumeResult]) -> None:
        ledger = self._ledger
        entry = ledger.entry(ticket.id).results[name]
        found = (finding["code"] for volume in made for finding in volume.result.report["warnings"])
        warnings = tuple(dict.fromkeys(found))
        sendable = {n: volume for n, volume in enumerate(made, 1) if volume.result.mask.any()}
        if not sendable:
            cause = _NOT_FOUND if "organ_not_found" in warnings else "the model found nothing in it"
            cause += ", so nothing is sent"
            ledger.settle(
                ticket, name, cause, outcome="passed_over", cause=cause, warnings=warnings
            )
            return
        digest = sha256("".join(volume.identity for volume in made).encode())
        is_new = digest != entry.result
        run, files = entry.run + is_new, dict[str, bytes]()
        whose = sha256(name.encode())[:8]  # a name may hold what a file's cannot
        with ledger.at_risk(ticket.id):
            for number, volume in sendable.items() if is_new or entry.resend else ():
                for format, content in volume.encode(self._settings, run).items():
                    files[f"{whose}_run{run}_volume{number}_{format}.dcm"] = content
        line = f"segmented, as run {run}" if is_new else f"the result is that of run {run}"
        line += f", with the warnings {', '.join(warnings)}" * bool(warnings)
        changes = {"outcome": "segmented", "run": run, "result": digest, "warnings": warnings}
        ledger.settle(ticket, name, line, files, **changes)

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

    def _failed(self, ticket: Ticket, name: str, error: Exception, whose: str = "") -> None:
        """Set a result aside, or leave it to be tried again.

        An outage may look like a scan that kills the server, but in an outage no other scan succeeds.
        """
        code = error.code if isinstance(error, errors.MonaiTritonError) else "internal"
        failures = self._failures[ticket.id].setdefault(name, _Failures())
        away = isinstance(error, _OUTAGES) or code == "unknown_model"
        fault = errors.OutputError.of("", error).code if isinstance(error, OSError) else code
        others_succeed = 0 <= failures.successes < self._successes
        failures.strikes += others_succeed if away else fault != "disk_full"
        failures.attempts, failures.successes = failures.attempts + 1, self._successes
        cause = whose + self._without_folder(ticket, errors.cause_of(error))
        cause += _WHERE_TO_ACCEPT * (code in REFUSED)
        if isinstance(error, errors.ScanError) or failures.strikes >= _MOST_STRIKES:
            del self._failures[ticket.id][name]
            line = f"set aside ({code})"
            self._ledger.settle(ticket, name, line, outcome="failed", cause=cause, code=code)
        else:
            self._ledger.tell(ticket.id, name, f"it will be tried again ({code})")
            self._ledger.note_waiting(ticket, name, cause)

    def _without_folder(self, ticket: Ticket, cause: str) -> str:
        folder = self._ledger.spool.images(ticket.id)
        return cause.replace(f"{folder}: ", "").replace(f"{folder}/", "")
