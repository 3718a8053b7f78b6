"""Keep other accounts out of the shared memory that every tensor passes through."""

import re
from pathlib import Path


def close_shared_memory() -> None:
    """Make this process's files in /dev/shm private. Triton lets all read them, whatever the umask.

    Each model calls this in `initialize`, since no request reaches it before that has returned.
    """
    mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for file in set(re.findall(r" (/dev/shm/\S+)$", mapped, re.M)):
        Path(file).chmod(0o600)
