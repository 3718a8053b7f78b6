"""Send a scan to the models, and tell when a failure means that no later scan can succeed."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from monai_triton.client import Client
from monai_triton.cohort.record.changes import GivenUpError
from monai_triton.cohort.record.records import MadeFrom, ModelId, Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.core import VERSION
from monai_triton.core.errors import (
    DifferentWeightsError,
    MonaiTritonError,
    OutdatedServerError,
    OutputError,
    ScanError,
    ServerUnavailableError,
    UnreachableError,
)
from monai_triton.core.findings import REFUSED
from monai_triton.core.scan import Scan
from monai_triton.finding.found import FoundScan
from monai_triton.questions import Answer
from monai_triton.result import Segmentation
from monai_triton.rpc.monitor import Progress

# One scan may bring a model down. This many in a row mean that the model is at fault.
_UNAVAILABLE_IN_A_ROW = 6
_CANCELLING_S = 4


@dataclass(frozen=True)
class Outcome:
    """What came of one scan and one model in this run, or of merging the scan's masks."""

    record: Record
    reused: bool = False
    fatal: bool = False  # the next scan would fail in the same way
    notices: tuple[str, ...] = ()
    model: str = ""  # its name, in a folder that has several
    merged: bool = False


class _Stopped(BaseException):
    """Ends a thread of a run that is over. It is no failure of the scan, so nothing records it."""


class Sender:
    """Sends scans through the client, with the run's settings. The run's threads share it."""

    def __init__(
        self,
        client: Client,
        models: Sequence[CohortSettings],
        unreachable: ServerUnavailableError | None = None,
    ) -> None:
        """`models` has each model's settings for a new case.

        With `unreachable`, the run does what needs no server, and any sending fails at once.
        """
        self.unreachable = unreachable
        self._client, self.models, self._unavailable = client, models, 0
        self.settings = models[0]  # for the options that are the same for all
        # Called in each scan's own thread; with None when the scan has left the server.
        self.on_progress: Callable[[Scan, Progress | None], None] = lambda scan, progress: None
        self._in_flight, self._stopped, self._changed = 0, False, threading.Condition()

    def take(self, models: Sequence[CohortSettings]) -> None:
        """From now on, give a new case these settings."""
        self.models, self.settings = models, models[0]

    @cached_property
    def versions(self) -> dict[str, str | None]:
        """The versions of the programs that the server's report does not give."""
        return {"client": VERSION, "triton": self._client._triton_version()}

    def segment(self, scan: Scan, cases: Sequence[CohortSettings]) -> list[Answer]:
        """Send a scan once, and return the answer for each of these settings of its case."""
        asked = {
            (settings.pinned.name if settings.pinned else str(settings.model)): {
                "version": settings.pinned.version if settings.pinned else settings.version,
                "mode": settings.mode,
                "keep_largest": settings.keep_largest,
                "labels": settings.labels,
                "probabilities": settings.probabilities,
                "accept": settings.accept,
            }
            for settings in cases
        }
        answers = self._send(scan, asked)
        self._unavailable = 0
        return [_held_to(s.pinned, answer) for s, answer in zip(cases, answers, strict=True)]

    def repeat(self, was: MadeFrom, scan: Scan, accept: tuple[str, ...] = REFUSED) -> Segmentation:
        """Segment a scan with the model and the settings of an earlier result."""
        options = {"version": was.model.version, "accept": accept, **was.settings.as_json()}
        return result_of(_held_to(was.model, *self._send(scan, {was.model.name: options})))

    def _send(self, scan: Scan, asked: Mapping[str, Mapping[str, Any]]) -> list[Answer]:
        def progressed(progress: Progress) -> None:
            if self._stopped:
                raise _Stopped
            self.on_progress(scan, progress)

        if self.unreachable:
            raise UnreachableError(str(self.unreachable))
        with self._changed:
            if self._stopped:
                raise _Stopped
            self._in_flight += 1
        try:
            if len(asked) > 1:
                results = self._client.segment_several(scan, asked, progress=progressed)
                return [results.errors.get(name) or results[name] for name in asked]
            ((name, options),) = asked.items()
            return [self._client.segment(scan, model=name, progress=progressed, **options)]
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()
            self.on_progress(scan, None)

    def stop(self) -> None:
        """Send no more, and give the other threads the moment they need to cancel their scans."""
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: not self._in_flight, _CANCELLING_S)

    def outcome_of(self, found: FoundScan, error: Exception, of: Record | None = None) -> Outcome:
        """Return the outcome of a scan that raised `error`, at whichever step. `of` is its record."""
        self._unavailable += isinstance(error, ServerUnavailableError)
        fatal = is_fatal(error) or self._unavailable >= _UNAVAILABLE_IN_A_ROW * len(self.models)
        record = Record.of(found, of.case_stem, of.tag) if of else Record.of(found)
        return Outcome(record.failed(found, error), fatal=fatal)


def _held_to(model: ModelId | None, answer: Answer) -> Answer:
    """Return the answer, or an error in its place if another model than this one has given it."""
    if model and isinstance(answer, Segmentation) and (now := ModelId.of(answer.report)) != model:
        return DifferentWeightsError(
            f"the server now has {now} in place of {model}; --switch-model takes it"
        )
    return answer


def result_of(answer: Answer) -> Segmentation:
    """Return a model's result, or raise its error."""
    if isinstance(answer, MonaiTritonError):
        raise answer
    return answer


def is_fatal(error: Exception) -> bool:
    """Return whether the fault is the disk's, the servers' or an option's, and so stops the run."""
    full = isinstance(error, OutputError) and error.code == "disk_full"
    option = isinstance(error, ScanError) and error.code == "parameter"
    servers = isinstance(error, UnreachableError | DifferentWeightsError | OutdatedServerError)
    return full or option or servers or isinstance(error, GivenUpError)
