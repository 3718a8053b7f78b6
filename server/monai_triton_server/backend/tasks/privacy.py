"""Keep other accounts out of the shared memory that every tensor passes through."""

import re
from pathlib import Path


def close_shared_memory() -> None:
    """Triton's Python backend makes each process a file that all may read, whatever the umask.

    No request reaches a model before its `initialize` has returned, so each calls this there.
    """
    mapped = Path("/proc/self/maps").read_text(errors="surrogateescape")
    for file in set(re.findall(r" (/dev/shm/\S+)$", mapped, re.M)):
        Path(file).chmod(0o600)
