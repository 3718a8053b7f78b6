"""The sending side: results go to the PACS by C-STORE, again and again until it confirms them."""

import time

import pydicom
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import STORAGE_SERVICE_CLASS_STATUS

from monai_triton.node.connections import Connections
from monai_triton.node.ledger import Ledger
from monai_triton.node.settings import Settings

_CLASSES = (uid.SegmentationStorage, uid.RTStructureSetStorage, uid.ComprehensiveSRStorage)
# Success, an instance that it has already, and the warnings of PS3.7 annex C.
_STORED = {0x0000, 0x0111, 0x0001, 0x0107, 0x0116, *range(0xB000, 0xC000)}
_LONGEST_PAUSE_S, _CONNECTING_S, _SILENCE_S = 30.0, 5, 120


class _Pause:
    """It doubles with each failure."""

    def __init__(self) -> None:
        self._seconds = self.until = 0.0

    @property
    def over(self) -> bool:
        return time.monotonic() >= self.until

    def lengthen(self) -> None:
        self._seconds = min(2 * self._seconds or 1, _LONGEST_PAUSE_S)
        self.until = time.monotonic() + self._seconds


class Courier:
    """A result that the PACS refuses has a pause of its own, and so holds up no other."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._peer = ledger, settings.send_to
        self._outage, self._refused = _Pause(), dict[tuple[str, str], _Pause]()
        self._node = AE(settings.title)
        self._node.connection_timeout, self._connections = _CONNECTING_S, Connections(_SILENCE_S)
        self._node.dimse_timeout = self._node.network_timeout = _SILENCE_S
        for sop_class in _CLASSES:
            for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
                self._node.add_requested_context(sop_class, syntax)

    def close(self) -> None:
        """Abort what is being sent. It stays in the spool."""
        self._connections.cut()

    def step(self) -> bool:
        """Send what is due, in one association. False if nothing is."""
        unsent = [(id, name) for id, names in self._ledger.unsent().items() for name in names]
        self._refused = {file: self._refused.get(file) or _Pause() for file in unsent}
        due = [file for file in unsent if self._refused[file].over]
        due.sort(key=lambda file: self._refused[file].until)  # the PACS may hang on one
        if not due or not self._outage.over:
            return False
        association = self._associate()
        if isinstance(association, str):
            self._outage.lengthen()
            for id, _ in due:
                self._ledger.not_sent(id, f"{self._peer} {association}")
            return False
        self._outage = _Pause()
        try:
            for id, name in (file for file in due if association.is_established):
                if name in self._ledger.unsent().get(id, ()):  # an image may have come since
                    self._deliver(association, id, name)
        finally:
            association.release()
        return True

    def _associate(self) -> Association | str:
        """Or why there is none."""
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
        if association.is_established:
            return association
        if association.is_rejected:
            return f"rejects the call; does it know our AE title, {self._node.ae_title}?"
        return "takes no SEG" if association.rejected_contexts else "does not answer"

    def _deliver(self, association: Association, id: str, name: str) -> None:
        try:
            dataset = pydicom.dcmread(self._ledger.spool.result(id, name))
            kind = dataset.SOPClassUID
        except Exception:  # the file is gone or damaged, and its images can give it again
            self._ledger.redo(id)
            return
        if all(context.abstract_syntax != kind for context in association.accepted_contexts):
            problem = f"takes no {dataset.Modality}"
        elif (status := _store(association, dataset)) in _STORED:
            self._ledger.sent(id, name)
            return
        elif status is None:
            problem = f"did not confirm the {dataset.Modality}"
        else:
            meaning = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", "unknown"))[1]
            problem = f"refused the {dataset.Modality} with status {status:#06x} ({meaning})"
        self._refused[id, name].lengthen()
        self._ledger.not_sent(id, f"{self._peer} {problem}")


def _store(association: Association, dataset: pydicom.Dataset) -> int | None:
    """The PACS's status, if it gives one."""
    try:
        status: int | None = association.send_c_store(dataset).get("Status")
    except (RuntimeError, ValueError):  # the association has just ended, or has no fitting syntax
        return None
    return status
