"""Whether a model really works. Triton 24.10 reports ready even when its process is dead."""

import time

from monai_triton.core.errors import DeadlineError
from monai_triton.rpc import progress
from monai_triton.rpc.connection import BusyError, Deadline
from monai_triton.rpc.exchange import ModelCall
from monai_triton.rpc.replicas import Replica

_STATISTICS_S = 5
_PAUSE_S = 0.25


def check_alive(replica: Replica, model: str, timeout_s: float) -> str:
    """Returns "alive", or "busy" if the model is in a run that advances, or other work does."""
    if progress.is_working(replica.connection, model):  # probes would only fill its queue
        return "busy"
    before = replica.connection.executions(Deadline(_STATISTICS_S))
    deadline = Deadline(timeout_s)
    while True:
        try:
            ModelCall(replica, model, None, deadline).probe()
        except (BusyError, DeadlineError):
            # A hung model fills its queue too, so a full queue alone shows nothing.
            advanced = replica.connection.executions(Deadline(_STATISTICS_S)) != before
            if advanced or progress.is_working(replica.connection):
                return "busy"
            if deadline.left < 2 * _PAUSE_S:
                raise
            time.sleep(_PAUSE_S)
        else:
            return "alive"
