"""Who is calling: the holder of a secret, or a program of this process's own account."""

import contextlib
import ipaddress
import os
import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from starlette.types import Scope

from monai_triton.addresses import is_loopback

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_READINGS = 3  # one can miss a row, if other sockets close meanwhile
_OF_A_PROXY = {b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"}


def new_secret() -> str:
    """Return a secret for a URL's path. A cookie would go to every other port of the host too."""
    return secrets.token_hex(16)


def strip_secret(scope: Scope, secret: str) -> bool:
    """Return whether the request's path starts with the secret, and if so hide that from the routes."""
    first, slash, rest = scope["path"].lstrip("/").partition("/")
    if not secrets.compare_digest(first.encode(errors="replace"), secret.encode()):
        return False
    # MONAIAuto3DSeg adds a slash of its own to the address.
    scope.update(root_path=f"/{secret}", path=f"/{secret}{slash}{rest.lstrip('/')}")
    return True


def is_same_account(scope: Scope) -> bool:
    """Return whether this process's account sent the request, over loopback and through no proxy."""
    # This comes first, since uvicorn replaces the peer by what X-Forwarded-For claims.
    if any(name in _OF_A_PROXY for name, _ in scope["headers"]):
        return False
    peer = scope.get("client")
    return bool(peer and is_loopback(peer[0]) and _owns(peer, scope["server"]))


def knows_accounts() -> bool:
    """Return whether `is_same_account` can ever be true here. Only Linux tells a socket's owner."""
    with (
        contextlib.suppress(OSError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as trial,
    ):
        return _owns(trial.getsockname(), trial.getpeername())
    return False


def _owns(near: Sequence[Any], far: Sequence[Any]) -> bool:
    """Return whether the socket at `near` that is connected to `far` is open, and our account's."""
    for _ in range(_READINGS):
        if uids := set(_uids(_spellings(*near[:2]), _spellings(*far[:2]))):
            return uids == {os.geteuid()}
    return False


def _uids(near: set[str], far: set[str]) -> Iterator[int]:
    for table in _TABLES:
        with contextlib.suppress(OSError):
            for row in map(str.split, table.read_text().splitlines()[1:]):
                local, remote, uid, inode = row[1], row[2], row[7], row[9]
                # A socket that was closed has no inode, and is listed as root's whoever had it.
                if local in near and remote in far and inode != "0":
                    yield int(uid)


def _spellings(host: str, port: int) -> set[str]:
    """Return the ways in which /proc/net writes an address. An IPv6 socket may hold an IPv4 one."""
    hosts = [host] if ":" in host else [host, f"::ffff:{host}"]
    words = (struct.iter_unpack("=I", ipaddress.ip_address(form).packed) for form in hosts)
    return {"".join(f"{word:08X}" for (word,) in packed) + f":{port:04X}" for packed in words}
