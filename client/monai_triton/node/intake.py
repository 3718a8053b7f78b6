"""The listening side: C-ECHO, and C-STORE into the spool."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.events import Event

from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.formats.dicom.parsing import read_dataset, text
from monai_triton.formats.files import File, reading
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
_MOST_ASSOCIATIONS = 64
_REPEAT_S = 60  # a sender that is refused may try thousands of images


def send_at_once(event: Event) -> None:
    """For EVT_CONN_OPEN. Nagle's algorithm would hold up every message for 40 ms."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Intake:
    """Answers senders, each in a thread of its own."""

    def __init__(self, ledger: Ledger, settings: Settings, tell: Tell) -> None:
        self._ledger, self._settings, self._tell = ledger, settings, tell
        self._told: dict[str, float] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """Gives the port."""
        settings, node = self._settings, AE(self._settings.title)
        node.require_calling_aet = list(settings.callers)
        node.maximum_associations, node.maximum_pdu_size = _MOST_ASSOCIATIONS, 2**20
        node.add_supported_context(_VERIFICATION)
        try:
            server = node.start_server(
                (settings.host, settings.port),
                block=False,
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, send_at_once),
                    (evt.EVT_CONN_CLOSE, _free_its_place),
                    (evt.EVT_REQUESTED, _offer_storage),
                    (evt.EVT_REJECTED, self._rejected),
                    (evt.EVT_C_STORE, self._store),
                ],
            )
        except OSError as error:
            where = f"{settings.host}:{settings.port}"
            raise MonaiTritonError(f"cannot listen on {where}: {error.strerror}") from error
        try:
            assert server and server.socket
            server.socket.listen(_MOST_ASSOCIATIONS)  # its own backlog is 5
            yield server.server_address[1]
        finally:
            node.shutdown()

    def _rejected(self, event: Event) -> None:
        self._note(f"rejected a call from {event.assoc.requestor.ae_title}")

    def _store(self, event: Event) -> Dataset | int:
        sender, content = event.assoc.requestor.ae_title, event.encoded_dataset()
        try:
            arrival = _arrival(content, sender)
        except ScanError:
            return self._refuse(sender, _NOT_UNDERSTOOD, "its header cannot be read")
        if not arrival.series_uid:
            return self._refuse(sender, _NOT_OF_ITS_CLASS, "it has no SeriesInstanceUID")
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
    patient, study, series, *instance = (
        text(header, keyword)
        for keyword in (
            *("PatientID", "StudyInstanceUID", "SeriesInstanceUID"),
            *("SOPInstanceUID", "InstanceNumber"),
        )
    )
    own_uid = instance[0] or text(header.file_meta, "MediaStorageSOPInstanceUID")
    return Arrival(patient, study, series, (own_uid, instance[1]), sender)
