"""The node's sockets, which pynetdicom leaves with no time limit in the middle of a message."""

import contextlib
import socket
import threading
import weakref

from pynetdicom.events import Event


class Connections:
    """Those of one side of the node."""

    def __init__(self, silence_s: float) -> None:
        self._silence_s, self._lock = silence_s, threading.Lock()
        self._open: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def opened(self, event: Event) -> None:
        """For EVT_CONN_OPEN."""
        if (wrapper := event.assoc.dul.socket) and (connection := wrapper.socket):
            connection.settimeout(self._silence_s)
            # Nagle's algorithm would hold up every message for 40 ms.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._open.add(connection)

    def cut(self) -> None:
        """End them all at once. An orderly abort would wait for a peer that hangs."""
        with self._lock:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
