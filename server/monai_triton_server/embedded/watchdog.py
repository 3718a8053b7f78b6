"""Runs `tritonserver`, and cleans up after it: `watchdog.py WORK_FOLDER MARKER`.

A byte on standard input stops the server in good order. It is killed when standard input closes,
which happens however the launcher ends, SIGKILL included. If a whole job is killed, its marker stays
beside the server's shared memory with no lock on it, and the user's next server cleans up.
This file imports nothing but the standard library, so that it starts at once.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

COMMAND_VARIABLE = "MONAI_TRITON_COMMAND"  # as JSON. It holds a secret, so it is no argument.
WORK_PREFIX = "monai-triton-server-"
# A server's marker is MARKER_PREFIX + NAME + MARKER_SUFFIX, and its regions go on with NAME + "_".
MARKER_PREFIX, MARKER_SUFFIX = "triton_python_backend_shm_region_monai_", ".lock"
_GRACE_S = 8  # for answers on their way out; the launcher has let the models finish
_PR_SET_PDEATHSIG = 1


def main() -> None:
    """Run the command until it ends or is told to, and then remove its files."""
    work_folder, marker = map(Path, sys.argv[1:])
    command = json.loads(os.environ.pop(COMMAND_VARIABLE))
    try:
        held = os.open(marker, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        fcntl.flock(held, fcntl.LOCK_EX)  # before it has content: see remove_abandoned
        os.write(held, bytes(work_folder))
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            restore_signals=False,  # the log's reader may be gone while the server shuts down
            preexec_fn=_die_with_parent,
        )
        while server.poll() is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                if os.read(sys.stdin.fileno(), 1):
                    _stop_in_good_order(server)
                break
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the models' processes too
        server.wait()
    finally:
        _clean_up(marker, work_folder)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _stop_in_good_order(server: "subprocess.Popen[bytes]") -> None:
    server.send_signal(signal.SIGINT)  # the launcher has blocked SIGTERM
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)


def remove_abandoned(shm_folder: Path) -> None:
    """Remove the files of this user's servers whose watchdog was killed."""
    for marker in shm_folder.glob(f"{MARKER_PREFIX}*{MARKER_SUFFIX}"):
        with contextlib.suppress(OSError):
            descriptor = os.open(marker, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "rb") as file:
                if os.fstat(descriptor).st_uid == os.getuid() and (work_folder := file.read()):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _clean_up(marker, Path(os.fsdecode(work_folder)))


def _clean_up(marker: Path, work_folder: Path) -> None:
    for region in marker.parent.glob(f"{marker.stem}_*"):
        region.unlink(missing_ok=True)
    if work_folder.name.startswith(WORK_PREFIX):
        shutil.rmtree(work_folder, ignore_errors=True)
    marker.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
