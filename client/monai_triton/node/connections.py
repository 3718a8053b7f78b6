"""The node's sockets, which pynetdicom leaves with no limit on a message's time or size."""

import contextlib
import socket
import threading
import weakref

from pynetdicom.events import Event

_SMALL_BYTES = 2**21  # enough for any request, any command, and an image's header


class Connections:
    """The open sockets of the receiving or the sending side of the node."""

    def __init__(self, silence_s: float) -> None:
        self._silence_s, self._lock = silence_s, threading.Lock()
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def opened(self, event: Event) -> None:
        """Handle EVT_CONN_OPEN: give the new socket a timeout, and track it."""
        if (wrapper := event.assoc.dul.socket) and (connection := wrapper.socket):
            connection.settimeout(self._silence_s)
            # Nagle's algorithm would hold up every message for 40 ms.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._open.add(connection)

    def cut(self) -> None:
        """Shut every socket at once. An orderly abort would wait for a peer that hangs."""
        with self._lock:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def limit_messages(event: Event, most_bytes: int) -> None:
    """Handle EVT_CONN_OPEN: drop an image's bytes beyond the limit as they come, to spare memory.

    The image stays too long, and keeps its header, so that it can be refused like any other.
    """
    association, wrapper = event.assoc, event.assoc.dul.socket
    assert wrapper
    receive, kept = wrapper.recv, max(most_bytes, _SMALL_BYTES)

    def limited(count: int) -> bytearray:
        message = association.dimse.message
        if message and message.data_set and message.data_set.tell() > kept:
            message.data_set.truncate(message.data_set.seek(kept + 1))
        endless = message and message.encoded_command_set.tell() > _SMALL_BYTES
        if endless or count > (kept if association.requestor.primitive else _SMALL_BYTES):
            raise OSError("the message is too long")  # pynetdicom then ends the connection
        return receive(count)

    wrapper.recv = limited  # type: ignore[method-assign, assignment]
