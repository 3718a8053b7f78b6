"""What both notebooks use to run the embedded server, in a folder that goes with the kernel."""

import atexit
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

work = Path(tempfile.mkdtemp(prefix="notebook-"))
atexit.register(shutil.rmtree, work)
SERVER = Path(sys.executable).with_name("monai-triton-server")


def command(*arguments: str | Path) -> None:
    """Run monai-triton-server in the work folder, and show what it says."""
    done = subprocess.run([SERVER, *arguments], cwd=work, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    print(done.stdout, end="")


def serve() -> tuple[subprocess.Popen[str], str]:
    """Start the embedded server on free ports. Returns its process and its gRPC URL."""
    ports = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    with (work / "server.log").open("w") as log:
        arguments = [SERVER, "serve", "--repository=models", *ports]
        process = subprocess.Popen(
            arguments, cwd=work, stdout=subprocess.PIPE, stderr=log, text=True
        )
    atexit.register(process.terminate)
    if not (ready := process.stdout.readline()):
        raise RuntimeError((work / "server.log").read_text())
    print(ready, end="")
    return process, ready.split()[1]
