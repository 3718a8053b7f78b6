"""`monai-triton receive` as a user runs it, between DCMTK's `storescu` and Orthanc."""

import contextlib
import io
import json
import os
import random
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydicom
import requests
from pynetdicom import AE, evt
from pynetdicom.association import Association

from benchmarks.serve import BIN, wait_until
from monai_triton.node.connections import Connections

_DICOMWEB = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"
# Below those that the kernel may give to any connection meanwhile.
_UNTRIED_PORTS = list(range(10_000, 32_768))
random.SystemRandom().shuffle(_UNTRIED_PORTS)


def program(name: str) -> str | None:
    """Where it is installed. pynetdicom puts a `storescu` of its own beside Python."""
    folders = [folder for folder in os.get_exec_path() if Path(folder) != BIN]
    return shutil.which(name, path=os.pathsep.join([*folders, "/usr/sbin"]))


def free_port() -> int:
    """On loopback, and never the same one twice, since its taker may not be listening yet."""
    while True:
        with contextlib.suppress(OSError):
            port = _UNTRIED_PORTS.pop()
            socket.create_server(("127.0.0.1", port)).close()
            return port


def listening(port: int) -> bool:
    """On loopback."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def storescu(port: int, files: Sequence[Path], *options: str) -> list[Path]:
    """Send the files in one association. Gives those that were acknowledged."""
    command = [str(program("storescu")), "-v", *options, "127.0.0.1", str(port), *map(str, files)]
    environment = os.environ | {"TCP_NODELAY": "1"}
    said = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    sent = (said.stdout + said.stderr).split("Sending file: ")[1:]
    return [Path(text.partition("\n")[0]) for text in sent if "Store Response (Success)" in text]


def associate(port: int, images: Sequence[pydicom.Dataset], title: str = "SCANNER") -> Association:
    """For such images, from a sender that can be made to stall or to break off."""
    sender = AE(title)
    for kind in {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}:
        sender.add_requested_context(*kind)
    handlers: Any = [(evt.EVT_CONN_OPEN, Connections(60).opened)]
    association = sender.associate("127.0.0.1", port, evt_handlers=handlers)
    association.network_timeout = None
    return association


def store(association: Association, image: pydicom.Dataset) -> int:
    """Gives the status."""
    # While pynetdicom's thread wakes from the last message's pause, it may take the next answer.
    while association._is_paused and association.is_established:
        time.sleep(0.001)
    return int(association.send_c_store(image).Status)


def drop(association: Association) -> None:
    """End it as when the sender's process is killed."""
    assert association.dul.socket and association.dul.socket.socket
    association.dul.socket.socket.shutdown(socket.SHUT_RDWR)


class Orthanc:
    """A PACS that keeps its ports and its files when it is started again."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._http_port, self.port = folder, free_port(), free_port()
        self.url, self.address = (
            f"http://127.0.0.1:{self._http_port}",
            f"PACS@127.0.0.1:{self.port}",
        )
        settings = {
            "HttpPort": self._http_port,
            "RemoteAccessAllowed": False,
            "DicomAet": "PACS",
            "DicomPort": self.port,
            # It cannot be bound to loopback, so it takes images only from our node there.
            "DicomAlwaysAllowStore": False,
            "DicomCheckModalityHost": True,
            "DicomModalities": {"node": ["MONAI_TRITON", "127.0.0.1", 11112]},
            "StorageDirectory": str(folder / "pacs"),
            "SyncStorageArea": False,
            "Plugins": [_DICOMWEB] if os.path.exists(_DICOMWEB) else [],
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "orthanc.json").write_text(json.dumps(settings))

    def __enter__(self) -> "Orthanc":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once it answers."""
        with (self._folder / "log").open("a") as log:
            command = [str(program("Orthanc")), str(self._folder / "orthanc.json")]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(lambda: listening(self._http_port))

    def stop(self) -> None:
        """In good order."""
        self._process.terminate()
        self._process.wait(60)

    def hold(self, files: Sequence[Path]) -> None:
        """Put the files into it."""
        for file in files:
            requests.post(f"{self.url}/instances", file.read_bytes()).raise_for_status()

    def files(self, study_uid: str) -> list[bytes]:
        """All that it has of a study, by their series' numbers."""
        query: Any = {"Level": "Instance", "Query": {"StudyInstanceUID": study_uid}}
        found = requests.post(f"{self.url}/tools/find", json=query).json()
        files = [requests.get(f"{self.url}/instances/{id}/file").content for id in found]
        return sorted(files, key=lambda content: pydicom.dcmread(io.BytesIO(content)).SeriesNumber)


class Node:
    """It keeps its port and its spool when it is started again."""

    def __init__(self, folder: Path, url: str, send_to: str, *options: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.spool, self._log, self.port = folder / "spool", folder / "node.log", free_port()
        self.command = [str(BIN / "monai-triton"), "receive", f"--spool={self.spool}"]
        self.command += [f"--port={self.port}", f"--url={url}", f"--send-to={send_to}"]
        self.command += ["--min-free-gb=0.1", *options]

    def __enter__(self) -> "Node":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait(60)

    def start(self, *options: str) -> None:
        """Returns once it listens. The options are for this start alone."""
        with self._log.open("a") as log:
            before = len(self.said)
            self.process = subprocess.Popen([*self.command, *options], stdout=log, stderr=log)
        wait_until(lambda: "listens" in self.said[before:] or self.process.poll() is not None)
        if self.process.poll() is not None:
            raise RuntimeError(f"the node did not start: {self.said}")

    def kill(self) -> None:
        """With SIGKILL."""
        self.process.kill()
        self.process.wait()

    @property
    def said(self) -> str:
        """All that it has printed so far."""
        return self._log.read_text()

    def count(self, pattern: str) -> int:
        """How often its log has that."""
        return len(re.findall(pattern, self.said))
