"""Runs `tritonserver`, and cleans up after it: `watchdog.py WORK_FOLDER REGION_GLOB`.

SIGTERM stops the server in good order. It is killed when standard input closes, which happens
however the launcher ends, SIGKILL included.
This file imports nothing but the standard library, so that it starts at once.
"""

import contextlib
import glob
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

COMMAND_VARIABLE = "MONAI_TRITON_COMMAND"  # as JSON. It holds a secret, so it is no argument.
_GRACE_S = 8  # for answers on their way out; the launcher has let the models finish


def main() -> None:
    """Run the command until it ends or is told to, and then remove its files."""
    work_folder, region_glob = sys.argv[1:]
    command = json.loads(os.environ.pop(COMMAND_VARIABLE))
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    try:
        # SIGPIPE stays ignored: the log's reader may be gone while the server shuts down.
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, restore_signals=False
        )
        while server.poll() is None and not stopping:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                break
        if stopping:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_GRACE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the models' processes too
        server.wait()
    finally:
        for region in glob.glob(region_glob):
            Path(region).unlink(missing_ok=True)
        shutil.rmtree(work_folder, ignore_errors=True)


if __name__ == "__main__":
    main()
