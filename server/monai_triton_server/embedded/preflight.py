"""What must hold before the server starts. Each check says how to mend what it finds."""

import contextlib
import errno
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from monai_triton.core.errors import MonaiTritonError
from monai_triton.rpc.region import SHM_FOLDER

_MIN_SHM_BYTES = 256 * 2**20


class Ports(NamedTuple):
    """The server's three ports. 0 stands for any free one."""

    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002


@contextlib.contextmanager
def claimed_ports(host: str, ports: Ports) -> Iterator[Ports]:
    """Check that the ports are free, and yield them with a free port in place of each 0.

    Triton listens only once its models have loaded, and meanwhile another job could be given the same
    port. So a socket stays bound to each. It does not listen, which lets Triton bind the port too.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    claimed: dict[str, int] = {}
    with contextlib.ExitStack() as sockets:
        for name, port in ports._asdict().items():
            try:
                if port in claimed.values():
                    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
                holder = sockets.enter_context(socket.socket(family))
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:
                    holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                holder.bind((host, port))
            except (OSError, OverflowError) as error:
                raise MonaiTritonError(
                    f"cannot listen on port {port} of {host} ({getattr(error, 'strerror', error)}). "
                    f"Stop what uses it, or choose another with --{name}-port."
                ) from error
            claimed[name] = holder.getsockname()[1]
        yield Ports(**claimed)


def check_shared_memory() -> int:
    """Refuse a /dev/shm that is too small. Returns the bytes that are free."""
    free = shutil.disk_usage(SHM_FOLDER).free if SHM_FOLDER.is_dir() else 0
    if free < _MIN_SHM_BYTES:
        raise MonaiTritonError(
            f"{SHM_FOLDER} has {free >> 20} MB free, and every scan passes through it: it needs "
            f"{_MIN_SHM_BYTES >> 20} MB at least, and 2 GB for large scans. In Docker, pass "
            "--shm-size=2g."
        )
    return free


def temporary_folder() -> str:
    """Return a temporary folder from which Triton can start its models.

    It gives their paths to a shell without quotes, and PBS puts brackets into a job's TMPDIR.
    """
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        usable = re.fullmatch(r"[\w/.,:+@%=-]+", folder) and os.access(folder, os.W_OK)
        if usable and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise MonaiTritonError(
        f"Triton cannot start from {tempfile.gettempdir()}. Set TMPDIR to a folder in which programs "
        "may run, and whose path has no spaces, quotes or brackets."
    )
