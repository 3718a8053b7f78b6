"""Send a scan to the model, and tell when a failure means that no later scan can succeed."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monai_triton.client import Client
from monai_triton.cohort.record.records import MadeFrom, ModelId, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.core import VERSION
from monai_triton.core.errors import (
    DifferentWeightsError,
    OutdatedServerError,
    OutputError,
    ScanError,
    ServerUnavailableError,
    UnreachableError,
)
from monai_triton.core.findings import REFUSED
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.result import Segmentation
from monai_triton.rpc.monitor import Progress

# One scan may bring a model down. This many in a row mean that the model is at fault.
_UNAVAILABLE_IN_A_ROW = 6
_CANCELLING_S = 4


@dataclass(frozen=True)
class Outcome:
    """What came of one scan in this run."""

    record: Record
    reused: bool = False
    fatal: bool = False  # the next scan would fail in the same way
    notices: tuple[str, ...] = ()


class _Stopped(BaseException):
    """Ends a thread of a run that is over. It is no failure of the scan, so nothing records it."""


class Sender:
    """Sends scans through the client, with the run's settings. The run's threads share it."""

    def __init__(
        self,
        client: Client,
        settings: CohortSettings,
        unreachable: ServerUnavailableError | None = None,
    ) -> None:
        """With `unreachable`, the run does what needs no server, and any sending fails at once."""
        self.unreachable = unreachable
        self._client, self.settings, self._unavailable = client, settings, 0
        # Called in each scan's own thread; with None when the scan has left the server.
        self.on_progress: Callable[[Scan, Progress | None], None] = lambda scan, progress: None
        self._in_flight, self._stopped, self._changed = 0, False, threading.Condition()

    @cached_property
    def versions(self) -> dict[str, str | None]:
        """The versions of the programs that the server's report does not give."""
        return {"client": VERSION, "triton": self._client._triton_version()}

    def segment(self, scan: Scan, settings: CohortSettings) -> Segmentation:
        """Segment a scan with the settings of its case."""
        result = self._send(
            scan,
            settings.pinned,
            mode=settings.mode,
            keep_largest=settings.keep_largest,
            labels=settings.labels,
            probabilities=settings.probabilities,
            accept=settings.accept,
        )
        self._unavailable = 0
        return result

    def repeat(self, was: MadeFrom, scan: Scan, accept: tuple[str, ...] = REFUSED) -> Segmentation:
        """Segment a scan with the model and the settings of an earlier result."""
        return self._send(scan, was.model, accept=accept, **was.settings.as_json())

    def _send(self, scan: Scan, model: ModelId | None, **options: Any) -> Segmentation:
        def progressed(progress: Progress) -> None:
            if self._stopped:
                raise _Stopped
            self.on_progress(scan, progress)

        if self.unreachable:
            raise UnreachableError(str(self.unreachable))
        name, version = (model.name, model.version) if model else (None, self.settings.version)
        with self._changed:
            if self._stopped:
                raise _Stopped
            self._in_flight += 1
        try:
            result = self._client.segment(
                scan, model=name, version=version, progress=progressed, **options
            )
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()
            self.on_progress(scan, None)
        if model and (answered := ModelId.of(result.report)) != model:
            raise DifferentWeightsError(
                f"the server now has {answered} in place of {model}; --switch-model takes it"
            )
        return result

    def stop(self) -> None:
        """Send no more, and give the other threads the moment they need to cancel their scans."""
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._in_flight, _CANCELLING_S)

    def outcome_of(self, found: FoundScan, error: Exception, stem: str = "") -> Outcome:
        """Return the outcome of a scan that raised `error`, at whichever step."""
        self._unavailable += isinstance(error, ServerUnavailableError)
        fatal = is_fatal(error) or self._unavailable >= _UNAVAILABLE_IN_A_ROW
        return Outcome(Record.of(found, stem).failed(found, error), fatal=fatal)


def is_fatal(error: Exception) -> bool:
    """Return whether the fault is the disk's, the servers' or an option's, and so stops the run."""
    full = isinstance(error, OutputError) and error.code == "disk_full"
    option = isinstance(error, ScanError) and error.code == "parameter"
    servers = isinstance(error, UnreachableError | DifferentWeightsError | OutdatedServerError)
    return full or option or servers
