"""The sending side: results go to the PACS by C-STORE, until it confirms or will never take them."""

import time

import pydicom
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS

from monai_triton.node.connections import Connections
from monai_triton.node.ledger import Ledger, ResultKey
from monai_triton.node.settings import NodeSettings

_CLASSES = (uid.SegmentationStorage, uid.RTStructureSetStorage, uid.ComprehensiveSRStorage)
# Success, an instance that it has already, and the warnings of PS3.7 annex C.
_STORED = {0x0000, 0x0111, 0x0001, 0x0107, 0x0116, *range(0xB000, 0xC000)}
# The class is not supported, in the standard's words and in DCMTK's; or the file does not fit it.
_NEVER_STORED = {0x0122, *range(0xA800, 0xAA00)}
_NOT_UNDERSTOOD, _MOST_TRIES = range(0xC000, 0xD000), 5  # an ailing PACS says this too
_LONGEST_PAUSE_S, _CONNECTING_S, _SILENCE_S = 30.0, 5, 120


class _Backoff:
    """A pause that doubles with each failure."""

    def __init__(self) -> None:
        self._seconds = self.until = self.since = 0.0
        self.failures, self.final_refusal = 0, ""  # set once trying again is of no use

    @property
    def over(self) -> bool:
        return time.monotonic() >= self.until

    def lengthen(self) -> None:
        self.failures, self.since = self.failures + 1, self.since or time.monotonic()
        self._seconds = min(2 * self._seconds or 1, _LONGEST_PAUSE_S)
        self.until = time.monotonic() + self._seconds


class ResultSender:
    """Sends results to the PACS. A refused file has its own pause, and so holds up no other."""

    def __init__(self, ledger: Ledger, settings: NodeSettings) -> None:
        self._ledger, self._peer = ledger, settings.send_to
        self._needs_seg = "dicom-seg" in settings.formats or "rtstruct" not in settings.formats
        self._stored_at = 0.0
        self._outage, self._refused = _Backoff(), dict[tuple[ResultKey, str], _Backoff]()
        self._node = AE(settings.title)
        self._node.connection_timeout, self._connections = _CONNECTING_S, Connections(_SILENCE_S)
        self._node.dimse_timeout = self._node.network_timeout = _SILENCE_S
        self._node.add_requested_context(Verification)  # or some would reject the call outright
        for sop_class in _CLASSES:
            for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
                self._node.add_requested_context(sop_class, syntax)

    def close(self) -> None:
        """Abort the file that is being sent, which stays in the spool."""
        self._connections.cut()

    def step(self) -> bool:
        """Send the files that are due, in one association. Return False if none is."""
        unsent = [(key, name) for key, names in self._ledger.unsent().items() for name in names]
        self._refused = {file: self._refused.get(file) or _Backoff() for file in unsent}
        due = [file for file in unsent if self._refused[file].over]
        due.sort(key=lambda file: self._refused[file].until)  # the PACS may hang on one
        if not due or not self._outage.over:
            return False
        association = self._associate()
        if isinstance(association, str):
            self._outage.lengthen()
            for key, _ in due:
                self._ledger.not_sent(key, f"{self._peer} {association}")
            return False
        self._outage, takes_none = _Backoff(), not association.accepted_contexts
        try:
            for key, name in (file for file in due if association.is_established or takes_none):
                if name in self._ledger.unsent().get(key, ()):  # an image may have come since
                    self._deliver(association, key, name)
        finally:
            association.release()
        self._give_up()
        return True

    def _give_up(self) -> None:
        """Give up on each result that has only files left that the receiver will never take."""
        for key, names in self._ledger.unsent().items():
            refusals = [self._refused.get((key, name), _Backoff()).final_refusal for name in names]
            if all(refusals):
                cause = f"{self._peer} {' and '.join(dict.fromkeys(refusals))}"
                self._ledger.not_taken(key, names, cause, needs_seg=self._needs_seg)

    def _associate(self) -> Association | str:
        """Return an association with the PACS, or a text that says why there is none."""
        peer = self._peer
        try:
            association = self._node.associate(
                peer.host,
                peer.port,
                ae_title=peer.title,
                evt_handlers=[(evt.EVT_CONN_OPEN, self._connections.opened)],
            )
        except OSError as error:
            return f"cannot be reached: {error.strerror}"
        if association.is_established or association.rejected_contexts:
            return association
        if association.is_rejected:
            return f"rejects the call; does it know our AE title, {self._node.ae_title}?"
        return "does not answer"

    def _deliver(self, association: Association, key: ResultKey, name: str) -> None:
        try:
            dataset = pydicom.dcmread(self._ledger.spool.result(key.id, name))
            kind = dataset.SOPClassUID
        except Exception:  # the file is gone or damaged, and its images can give it again
            self._ledger.redo(key.id, names=[key.name])
            return
        pause, final = self._refused[key, name], False
        if all(context.abstract_syntax != kind for context in association.accepted_contexts):
            problem, final = f"takes no {dataset.Modality}", True
        elif (status := _store(association, dataset)) in _STORED:
            self._stored_at = time.monotonic()
            self._ledger.sent(key, name)
            return
        elif status is None:
            problem = f"did not confirm the {dataset.Modality}"
        else:
            meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", "unknown"))[1]
            problem = f"refused the {dataset.Modality} with status {status:#06x} ({meaning})"
            singled_out = pause.failures >= _MOST_TRIES - 1 and self._stored_at > pause.since
            final = status in _NEVER_STORED or (status in _NOT_UNDERSTOOD and singled_out)
        pause.lengthen()
        pause.final_refusal = problem * final
        self._ledger.not_sent(key, f"{self._peer} {problem}")


def _store(association: Association, dataset: pydicom.Dataset) -> int | None:
    """Send a file, and return the PACS's status if it gives one."""
    try:
        status: int | None = association.send_c_store(dataset).get("Status")
    except (RuntimeError, ValueError):  # the association has just ended, or has no fitting syntax
        return None
    return status
