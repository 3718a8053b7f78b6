"""Models on whichever replica answers, held to the same weights on all of them."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from monai_triton.core import errors
from monai_triton.core.report import ProbeReport, Report
from monai_triton.core.scan import Scan
from monai_triton.questions import Answer, Question, ask_all, kept
from monai_triton.result import Classification, Segmentation
from monai_triton.rpc.connection import Deadline
from monai_triton.rpc.exchange import ModelCall
from monai_triton.rpc.monitor import OnProgress, ServerMonitor
from monai_triton.rpc.options import SegmentOptions
from monai_triton.rpc.replicas import Replica, Replicas

T = TypeVar("T")
ResultT = TypeVar("ResultT", Segmentation, Classification)


@dataclass(frozen=True)
class RemoteModel:
    """A model on whichever replica answers, for the length of one call of the client."""

    replicas: Replicas
    name: str
    version: int | None
    deadline: Deadline
    on_progress: OnProgress | None

    def call(self, action: Callable[[ModelCall], T]) -> T:
        """Run `action` on the least busy replica."""
        return self.replicas.call(partial(self._attempt, action), self.deadline, self.on_progress)

    def result_of(self, action: Callable[[ModelCall], ResultT]) -> ResultT:
        """Run `action`, and refuse its result if another replica would give a different one."""
        self.compare_replicas()
        asked_at = time.monotonic()
        result = self.call(action)
        self.check_weights(result.report, asked_at)
        return result

    def compare_replicas(self) -> None:
        """Refuse replicas whose weights differ, before the model's first request."""
        if len(self.replicas.all) > 1 and (self.name, self.version) not in self.replicas.compared:
            self.identify()

    def check_weights(self, report: Report, asked_at: float) -> None:
        """Refuse a report whose weights differ from those of an earlier one."""
        self.replicas.check_weights(report, asked_at, pinned=self.version is not None)

    def identify(self) -> ProbeReport:
        """Return a report that names the model's weights, once every live replica has the same."""
        report, replicas = self.call(ModelCall.probe), self.replicas
        probe, sha256 = partial(self._attempt, ModelCall.probe), report["weights"]["sha256"]
        for replica in replicas.all if len(replicas.all) > 1 else ():
            if replica in replicas.hung():
                continue
            with contextlib.suppress(errors.ServerUnavailableError):
                other = replicas.call_on(replica, probe, self.deadline, self.on_progress)["weights"]
                if other["sha256"] != sha256:
                    raise errors.DifferentWeightsError.of(self.name, sha256, other["sha256"])
        replicas.compared.add((self.name, self.version))
        return report

    def identify_through(self, host: "RemoteModel") -> ProbeReport:
        """Do as `identify`, if possible in the process of a model that will share its requests."""
        through = len(self.replicas.all) == 1 and host.name != self.name
        report = host.call(lambda call: call.probe_of(self.name, self.version)) if through else None
        return report or self.identify()

    def _attempt(
        self, action: Callable[[ModelCall], T], replica: Replica, monitor: ServerMonitor
    ) -> T:
        call = ModelCall(replica, monitor, self.name, self.version)
        try:
            return action(call)
        except errors.UnknownModelError as error:  # it was unloaded after its config was read
            raise errors.UnreachableError(str(error)) from error


def answers_of(
    remotes: Sequence[RemoteModel],
    scan: Scan,
    options: Mapping[str, SegmentOptions],
    transport: str,
) -> dict[str, Answer]:
    """Ask all the models on one replica, and refuse a result that another replica would not give."""

    def attempt(first: ModelCall) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        questions = []
        for call in (first, *(first.beside(other.name, other.version) for other in remotes[1:])):
            try:
                questions.append(Question(call, scan, options[call.model.name]))
            except errors.ScanError as error:
                answers[call.model.name] = kept(error)
        return answers | ask_all(questions, transport)

    for remote in remotes:
        remote.compare_replicas()
    asked_at, answers = time.monotonic(), remotes[0].call(attempt)
    for remote in remotes:
        if isinstance(answer := answers[remote.name], Segmentation):
            remote.check_weights(answer.report, asked_at)
        elif isinstance(answer, errors.ScanError):
            answers[remote.name] = naming_scan(scan, answer)
    return answers


def naming_scan(scan: Scan, error: errors.ScanError) -> errors.ScanError:
    """Return the error with the name of the scan's file, if it has one."""
    named = errors.ScanError(f"{scan.name}: {error.reason}", error.code, error.accept)
    return named if scan.files else error
