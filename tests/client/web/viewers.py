"""The gateway's process, and the client of Slicer's plugin from MONAI Label's own wheel."""

import contextlib
import functools
import re
import runpy
import subprocess
from types import SimpleNamespace

from benchmarks.serve import BIN, wait_until
from tests.support import ROOT, lacking


def monai_label(path):
    file = ROOT / "build/monailabel/monailabel" / path
    if not file.exists():
        lacking("MONAI Label is not installed; run `make oracles`")
    return file


@functools.cache
def plugin():
    """Its module, without the package, which would import a server's libraries."""
    return SimpleNamespace(**runpy.run_path(monai_label("client/client.py")))


@contextlib.contextmanager
def gateway(triton_url, folder, *options):
    """Gives its URL. It keeps its files in `folder`/data."""
    folder.mkdir(exist_ok=True)
    command = [BIN / "monai-triton", "gateway", "--port=0", f"--url={triton_url}", *options]
    with (log := folder / "log").open("w") as file:
        process = subprocess.Popen(
            [*command, "--folder=data"], stdout=file, stderr=file, cwd=folder
        )
    try:
        wait_until(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
        yield re.search(r"is at (\S+)/", log.read_text())[1]
    finally:
        process.terminate()
        process.wait(30)
    assert "Traceback" not in log.read_text(), log.read_text()
