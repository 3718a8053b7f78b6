"""The listening side: C-ECHO, and C-STORE into the spool."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.association import Association
from pynetdicom.events import Event

from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.formats.dicom.parsing import read_dataset, text
from monai_triton.formats.files import File, reading
from monai_triton.node.connections import Connections
from monai_triton.node.ledger import Arrival, Ledger, Tell
from monai_triton.node.settings import Settings

# Of those that a sender offers together, the first here is taken, so the lossy ones come last.
_TRANSFER_SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGLSNearLossless,
    uid.JPEGExtended12Bit,
    uid.JPEGBaseline8Bit,
]
_STORAGE = [
    build_context(str(context.abstract_syntax), list(_TRANSFER_SYNTAXES))
    for context in AllStoragePresentationContexts
]
_VERIFICATION = "1.2.840.10008.1.1"
_STORED, _OUT_OF_RESOURCES, _NOT_OF_ITS_CLASS, _NOT_UNDERSTOOD = 0x0000, 0xA700, 0xA900, 0xC000
_MOST_ASSOCIATIONS, _SILENCE_S = 64, 60
_REPEAT_S = 60  # a sender that is refused may try thousands of images


@dataclass
class _Call:
    """An association that has sent images."""

    series: set[str] = field(default_factory=set)
    sound: bool = True  # whether all of them were understood


class Intake:
    """Answers senders, each in a thread of its own."""

    def __init__(self, ledger: Ledger, settings: Settings, tell: Tell) -> None:
        self._ledger, self._settings, self._tell = ledger, settings, tell
        self._told: dict[str, float] = {}
        self._calls: dict[Association, _Call] = {}

    def is_calling(self, id: str) -> bool:
        """Whether a sender of that series is still connected, with nothing gone wrong."""
        return any(call.sound and id in call.series for call in list(self._calls.values()))

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """Gives the port."""
        settings, node = self._settings, AE(self._settings.title)
        node.require_calling_aet = list(settings.callers)
        node.maximum_associations, node.maximum_pdu_size = _MOST_ASSOCIATIONS, 2**20
        node.network_timeout, connections = _SILENCE_S, Connections(_SILENCE_S)
        node.add_supported_context(_VERIFICATION)
        try:
            server = node.start_server(
                (settings.host, settings.port),
                block=False,
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, connections.opened),
                    (evt.EVT_CONN_CLOSE, _free_its_place),
                    (evt.EVT_REQUESTED, _offer_storage),
                    (evt.EVT_REJECTED, self._rejected),
                    (evt.EVT_C_STORE, self._store),
                    (evt.EVT_RELEASED, self._ended),
                    (evt.EVT_ABORTED, self._ended),
                ],
            )
        except OSError as error:
            where = f"{settings.host}:{settings.port}"
            raise MonaiTritonError(f"cannot listen on {where}: {error.strerror}") from error
        assert server and server.socket
        try:
            server.socket.listen(_MOST_ASSOCIATIONS)  # its own backlog is 5
            yield server.server_address[1]
        finally:
            server.shutdown()
            connections.cut()

    def _ended(self, event: Event) -> None:
        call = self._calls.get(event.assoc, _Call())
        try:
            for id in call.series if call.sound and event.event == evt.EVT_RELEASED else ():
                self._ledger.finish(id)
        finally:
            self._calls.pop(event.assoc, None)

    def _rejected(self, event: Event) -> None:
        self._note(f"rejected a call from {event.assoc.requestor.ae_title}")

    def _store(self, event: Event) -> Dataset | int:
        sender, content = event.assoc.requestor.ae_title, event.encoded_dataset()
        call = self._calls.setdefault(event.assoc, _Call())
        try:
            arrival = _arrival(content, sender)
        except ScanError:
            call.sound = False
            return self._refuse(sender, _NOT_UNDERSTOOD, "its header cannot be read")
        if not arrival.series_uid:
            call.sound = False
            return self._refuse(sender, _NOT_OF_ITS_CLASS, "it has no SeriesInstanceUID")
        call.series.add(arrival.id)
        try:
            if self._ledger.receive(arrival, content):
                return _STORED
            cause = "the spool's disk has too little space"
        except (OSError, OutputError):
            cause = "the spool cannot be written"
        self._ledger.refuse(arrival)
        return self._refuse(sender, _OUT_OF_RESOURCES, cause)

    def _refuse(self, sender: str, status: int, cause: str) -> Dataset:
        self._note(f"refused an image from {sender}: {cause}")
        reply = Dataset()
        reply.Status, reply.ErrorComment = status, cause
        return reply

    def _note(self, line: str) -> None:
        now = time.monotonic()
        recent = {said: at for said, at in self._told.items() if now - at < _REPEAT_S}
        if line not in recent:
            self._tell(line)
        self._told = {line: now} | recent


def _offer_storage(event: Event) -> None:
    """Given to the server, these would be copied for each connection, which takes 0.1 s."""
    event.assoc.acceptor.supported_contexts = [*event.assoc.acceptor.supported_contexts, *_STORAGE]


def _free_its_place(event: Event) -> None:
    """A monitor that only tries the port would otherwise count as an association for 30 s."""
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]  # as when its time is up


def _arrival(content: bytes, sender: str) -> Arrival:
    with reading(file := File(Path("the image"), content=content)):
        header = read_dataset(file)
    return Arrival(
        patient_id=text(header, "PatientID"),
        study_uid=text(header, "StudyInstanceUID"),
        series_uid=text(header, "SeriesInstanceUID"),
        uid=text(header, "SOPInstanceUID") or text(header.file_meta, "MediaStorageSOPInstanceUID"),
        number=text(header, "InstanceNumber"),
        position=text(header, "ImagePositionPatient"),
        sender=sender,
    )
