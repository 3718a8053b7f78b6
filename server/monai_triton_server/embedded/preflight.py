"""What must hold before the server starts. Each check says how to mend what it finds."""

import contextlib
import shutil
import socket
from typing import NamedTuple

from monai_triton.core.errors import MonaiTritonError
from monai_triton.rpc.region import SHM_FOLDER

_MIN_SHM_BYTES = 256 * 2**20


class Ports(NamedTuple):
    """The server's three ports. 0 stands for any free one."""

    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002


def claim_ports(host: str, ports: Ports) -> Ports:
    """Check that the ports are free, and return them with a free port in place of each 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    claimed = {}
    with contextlib.ExitStack() as listeners:  # all stay open until the end, so that they differ
        for name, port in ports._asdict().items():
            try:
                listener = listeners.enter_context(
                    socket.create_server((host, port), family=family)
                )
            except (OSError, OverflowError) as error:
                reason = str(getattr(error, "strerror", error)).split(" (while")[0]
                raise MonaiTritonError(
                    f"cannot listen on port {port} of {host} ({reason}). Stop what uses it, or "
                    f"choose another with --{name}-port."
                ) from error
            claimed[name] = listener.getsockname()[1]
    return Ports(**claimed)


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
