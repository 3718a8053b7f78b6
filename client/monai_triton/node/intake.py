"""The listening side: C-ECHO, and C-STORE into the spool."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, build_context, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_RELEASE

from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError
from monai_triton.finding.found import digest_of
from monai_triton.formats.dicom.parsing import read_dataset, text
from monai_triton.formats.files import File, reading
from monai_triton.node.associations import IncomingAssociation
from monai_triton.node.connections import Connections, limit_messages
from monai_triton.node.ledger import IncomingImage, Ledger
from monai_triton.node.spool import ImageKey

# Of those that a sender offers together, the first here is taken, so the lossy ones come last.
_TRANSFER_SYNTAXES = [
    *uid.UncompressedTransferSyntaxes,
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


class Intake:
    """Receives images, with a thread for each sender."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._settings = ledger, ledger.settings
        self._told: dict[str, float] = {}
        self._associations: dict[Association, IncomingAssociation] = {}

    def tidy(self) -> None:
        """Note the associations that pynetdicom has ended, after an error of its own, with no event."""
        for association in list(self._associations):
            if not association.is_alive():
                self._end(association, released=False)

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """Listen for senders during the block, and yield the port."""
        settings, node = self._settings, AE(self._settings.title)
        node.require_calling_aet = list(settings.callers)
        node.maximum_associations, node.maximum_pdu_size = _MOST_ASSOCIATIONS, 2**20
        node.network_timeout = silence_s = max(_SILENCE_S, 2 * settings.quiet_s)
        connections = Connections(silence_s)
        node.add_supported_context(_VERIFICATION)
        try:
            server = node.start_server(
                (settings.host, settings.port),
                block=False,
                evt_handlers=[
                    (evt.EVT_CONN_OPEN, connections.opened),
                    (evt.EVT_CONN_OPEN, limit_messages, [settings.max_image_bytes]),
                    (evt.EVT_CONN_CLOSE, _free_its_place),
                    (evt.EVT_REQUESTED, _offer_storage),
                    (evt.EVT_REJECTED, self._rejected),
                    (evt.EVT_ESTABLISHED, self._established),
                    (evt.EVT_C_STORE, self._store),
                    (evt.EVT_ACSE_RECV, self._asked_to_release),
                    (evt.EVT_ABORTED, lambda event: self._end(event.assoc, released=False)),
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

    def _established(self, event: Event) -> None:
        association, sender = event.assoc, event.assoc.requestor
        if {context.abstract_syntax for context in association.accepted_contexts} - {_VERIFICATION}:
            incoming = IncomingAssociation((sender.ae_title, sender.address))
            self._associations[association] = incoming
            self._ledger.begin(incoming)

    def _asked_to_release(self, event: Event) -> None:
        """Note a release before it is answered, so that no kill undoes what the sender saw finished."""
        if isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]
            self._end(event.assoc, released=True)

    def _end(self, association: Association, *, released: bool) -> None:
        if incoming := self._associations.pop(association, None):
            self._ledger.end(incoming, released=released)

    def _rejected(self, event: Event) -> None:
        self._note(f"rejected a call from {event.assoc.requestor.ae_title}")

    def _store(self, event: Event) -> Dataset | int:
        sender, content = event.assoc.requestor.ae_title, event.encoded_dataset()
        incoming = self._associations[event.assoc]
        try:
            image = _read_header(content, sender)
        except ScanError:
            incoming.understood = False
            return self._refuse(sender, _NOT_UNDERSTOOD, "its header cannot be read")
        if not image.series_uid:
            incoming.understood = False
            return self._refuse(sender, _NOT_OF_ITS_CLASS, "it has no SeriesInstanceUID")
        try:
            if len(content) > (most := self._settings.max_image_bytes):
                cause = f"it is larger than {most / 1e6:g} MB (--max-image-mb)"
            elif self._ledger.receive(incoming, image, content):
                return _STORED
            else:
                cause = "the spool's disk has too little space"
        except (OSError, OutputError):
            cause = "the spool cannot be written"
        self._ledger.refuse(incoming, image)
        return self._refuse(sender, _OUT_OF_RESOURCES, cause)

    def _refuse(self, sender: str, status: int, cause: str) -> Dataset:
        self._note(f"refused an image from {sender}: {cause}")
        reply = Dataset()
        reply.Status, reply.ErrorComment = status, cause
        return reply

    def _note(self, line: str) -> None:
        now = time.monotonic()
        recent = {line: at for line, at in self._told.items() if now - at < _REPEAT_S}
        if line not in recent:
            self._ledger.log(line)
        self._told = {line: now} | recent


def _offer_storage(event: Event) -> None:
    """Offer the storage classes. The server itself would copy them for each connection, in 0.1 s."""
    event.assoc.acceptor.supported_contexts = [*event.assoc.acceptor.supported_contexts, *_STORAGE]


def _free_its_place(event: Event) -> None:
    """End a connection that only tried the port, which would count as an association for 30 s."""
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]  # as when its time is up


def _read_header(content: bytes, sender: str) -> IncomingImage:
    with reading(file := File(Path("the image"), content=content)):
        header = read_dataset(file)
    sop = text(header, "SOPInstanceUID") or text(header.file_meta, "MediaStorageSOPInstanceUID")
    number, position = text(header, "InstanceNumber"), text(header, "ImagePositionPatient")
    marks = [digest_of(ascii(part)) for part in (sop, number or position, position or number)]
    # The patient's ID counts too, since anonymisers reuse UIDs.
    study = ascii([text(header, "PatientID"), text(header, "StudyInstanceUID")])
    series_uid = text(header, "SeriesInstanceUID")
    id = f"{digest_of(study)[:10]}-{digest_of(study + series_uid)[:10]}"
    key = ImageKey(marks[0][:16], marks[1][:8], marks[2][:8])
    return IncomingImage(id, key, number, series_uid, sender)
