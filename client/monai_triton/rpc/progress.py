"""Questions to the progress model: the small model that knows how far a server's runs are."""

import contextlib
import json
from typing import cast

from typing_extensions import TypedDict

from monai_triton.core.contract import PROGRESS_MODEL, REPORT
from monai_triton.core.errors import MonaiTritonError, ServerError
from monai_triton.rpc.connection import Connection, Deadline, InferenceRequest
from monai_triton.rpc.protocols import connect

# A run that has taken no step for this long hangs. One call of a network may take a minute.
LONGEST_STEP_S = 300.0
ASKING_S = 2.0
_CANCELLING_S, _CANCEL_TRIES = 1.0, 8


class RunStatus(TypedDict):
    """How far the model has come with one request."""

    steps: int
    done: float
    seconds_left: float | None


class ProgressStatus(TypedDict):
    """The progress model's answer. Steps are calls of the network, and the stages around them."""

    board: str  # tells the servers behind one balancer apart
    model_steps: int  # of all the model's runs so far
    quiet_s: float | None  # since the last step of any of its current runs
    run: RunStatus | None  # None while the request is queued, and after its end


def ask(connection: Connection, deadline: Deadline, **question: str | bool) -> ProgressStatus:
    """Ask about a `model`, and a `request` to it. Raise `UnknownModelError` with no progress model."""
    reply = connection.infer(
        InferenceRequest(PROGRESS_MODEL, "", {}, {REPORT: None}, question), deadline
    )
    try:
        return cast(ProgressStatus, json.loads(reply[REPORT].tobytes()))
    except (ValueError, AttributeError) as error:  # under NumPy 2, Triton 24.10 sends no bytes
        raise ServerError(f"{connection.url} sent no status") from error


def is_working(connection: Connection, model: str = "") -> bool:
    """Return whether the model, or else any model, is known to be in a run that advances."""
    with contextlib.suppress(MonaiTritonError):
        quiet_s = ask(connection, Deadline(ASKING_S), model=model)["quiet_s"]
        return quiet_s is not None and quiet_s < LONGEST_STEP_S
    return False


def cancel(connection: Connection, request: InferenceRequest) -> None:
    """Have a queued or running request dropped, if the server can be told within a second."""
    deadline = Deadline(_CANCELLING_S)
    with contextlib.suppress(MonaiTritonError):
        for _ in range(_CANCEL_TRIES):  # behind a balancer, a new connection may find its server
            with contextlib.closing(connect(connection.endpoint)) as fresh:
                if ask(fresh, deadline, request=request.id, cancel=True)["run"]:
                    return
