"""Keep the machine's other accounts from the embedded server's scans, and from its controls."""

from pathlib import Path

UMASK = 0o077
# Of the same length, and harmless on a file. The linker has `chmod` share these bytes, so that
# becomes `chdir`; the backend calls it only for a stub that is not executable.
_SETS_MODE, _DOES_NOTHING = b"\0fchmod\0", b"\0fchdir\0"
_ARGUMENTS_FIELD = 45  # of /proc/PID/stat, counted from the one after the program's name


def heed_umask(backend: Path) -> None:
    """Have this copy of the Python backend leave its shared memory with the mode of the umask.

    A model closes its own file as it loads, but whoever has opened it by then could read on.
    """
    backend.write_bytes(backend.read_bytes().replace(_SETS_MODE, _DOES_NOTHING))


def hide_argument(pid: int, secret: str) -> None:
    """Blank a secret in a descendant's command line, which all may read, once it has parsed that.

    Triton takes the key to its model control in no other way.
    """
    process = Path("/proc", str(pid))
    start = int((process / "stat").read_text().rpartition(") ")[2].split()[_ARGUMENTS_FIELD])
    blanked = (process / "cmdline").read_bytes().replace(secret.encode(), b"x" * len(secret))
    with (process / "mem").open("r+b", 0) as memory:
        memory.seek(start)
        memory.write(blanked)
