"""`monai-triton-server serve` as a user runs it, on free ports, with its processes in view."""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import tritonclient.grpc

BIN = Path(sys.executable).parent
FREE_PORTS = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]

T = TypeVar("T")


def wait_until(condition: Callable[[], T], seconds: float = 60) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s in vain")
        time.sleep(0.02)
    return result


class Serve:
    """Entering waits until the server is ready, and leaving stops it."""

    def __init__(self, repository: Path, log: Path) -> None:
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [BIN / "monai-triton-server", "serve", "--repository", repository, *FREE_PORTS],
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> "Serve":
        try:
            wait_until(lambda: "Ready:" in self.said or self.process.poll() is not None, 300)
            if not (found := re.search(r"Ready: (\S+) and (\S+) .* port (\d+)", self.said)):
                raise RuntimeError(f"the server did not start: {self.said}")
        except BaseException:
            self.__exit__()
            raise
        self.grpc_url, self.http_url, self.metrics_port = found.groups()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait(180)

    @property
    def said(self) -> str:
        """All that it has printed so far."""
        return self.log.read_text()

    def family(self) -> list[psutil.Process]:
        """Triton and its models' processes."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, name: str) -> psutil.Process:
        """`tritonserver`, or the process of the model with this name."""

        def matches(process: psutil.Process) -> bool:
            if name == "tritonserver":
                return process.name() == name
            return any(part.startswith(f"{name}_0") for part in process.cmdline())

        return next(process for process in self.family() if matches(process))

    def network_calls(self) -> int:
        """How often `segmentation_3d` has run."""
        with tritonclient.grpc.InferenceServerClient(self.grpc_url.split("://")[1]) as raw:
            statistics = raw.get_inference_statistics("segmentation_3d").model_stats
        return sum(entry.execution_count for entry in statistics)
