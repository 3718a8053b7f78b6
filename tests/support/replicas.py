"""A second real server, which holds its scans when told to; and what a client leaves behind."""

import contextlib
import os
import shutil
import threading

import numpy as np

from benchmarks.serve import Serve, wait_until
from monai_triton.rpc.region import PREFIX, SHM_FOLDER
from tests.support import background, free_port, tool
from tests.support.cohort import block

_HOLDING = """
import pathlib, time
from monai_triton_server.backend import model

class TritonPythonModel(model.TritonPythonModel):
    def execute(self, requests):
        folder = pathlib.Path({folder!r})
        while "probe" not in requests[0].parameters() and (folder / "hold").exists():
            (folder / "held").touch()
            time.sleep(0.01)
        return super().execute(requests)
"""


class Second(Serve):
    """Serves a copy of the first server's model `bright`, with any `change` to its repository."""

    def __init__(self, first, folder, change=lambda repository: None):
        for name in ("bright", "bright_network"):
            shutil.copytree(first.log.with_name("models") / name, folder / "models" / name)
        (folder / "models/bright/1/model.py").write_text(_HOLDING.format(folder=str(folder)))
        change(folder / "models")
        self._hold, self._held = folder / "hold", folder / "held"
        super().__init__(folder / "models", folder / "log")

    @contextlib.contextmanager
    def holding(self, then=lambda: None):
        """The model hangs on every scan until the block ends. `then` runs once it has one."""

        def watch():
            self.wait_until_held()
            then()

        self._held.unlink(missing_ok=True)
        self._hold.touch()
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            watcher.join()
            self.release()
        assert self._held.exists(), "no scan reached the model"

    def wait_until_held(self):
        wait_until(self._held.exists)

    def release(self):
        self._hold.unlink(missing_ok=True)


@contextlib.contextmanager
def haproxy(folder, servers, protocol, bind="", rules="", mode="http"):
    port, h2 = free_port(), " proto h2" if protocol == "grpc" else ""
    addresses = [getattr(server, f"{protocol}_url").split("://")[1] for server in servers]
    (folder / "haproxy.cfg").write_text(
        f"defaults\n mode {mode}\n timeout connect 2s\n timeout client 120s\n timeout server 120s\n"
        " retries 3\n option redispatch 1\n"
        f"listen triton\n bind 127.0.0.1:{port}{bind or h2}\n balance roundrobin\n{rules}\n"
        + "".join(f" server s{i} {address}{h2}\n" for i, address in enumerate(addresses))
    )
    with background(tool("haproxy"), "-db", "-f", folder / "haproxy.cfg", port=port):
        yield port


def gives_the_right_mask(client, seed=0):
    """Of the model `bright`, for a scan that differs with the seed."""
    scan = block(seed)
    return np.array_equal(client.segment(scan.voxels, affine=scan.affine).mask, scan.spleen)


def regions_of(*pids):
    """The files of these processes, or of this one, in /dev/shm. Other tests have theirs there."""
    return {f.name for pid in pids or [os.getpid()] for f in SHM_FOLDER.glob(f"{PREFIX}{pid}_*")}
