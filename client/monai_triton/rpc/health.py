"""Whether a model really works. Triton 24.10 reports ready even when its process is dead."""

import time

import numpy as np

from monai_triton.core import contract
from monai_triton.core.errors import DeadlineError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.report import Report
from monai_triton.rpc.connection import BusyError, Deadline, Input, Request
from monai_triton.rpc.exchange import parse_report
from monai_triton.rpc.replicas import Replica

_STATISTICS_S = 5
_PAUSE_S = 0.25


def probe(replica: Replica, info: ModelInfo, version: str, deadline: Deadline) -> Report:
    """Have the pipeline call its network on a small input of its own, and say what it is."""
    if info.task == "classification":
        image = Input("BYTES", (1, 1), np.array([b""], dtype=object))
    else:
        shape = (1, *(n if n > 0 else 2 for n in info.dims[contract.IMAGE]))
        image = Input(
            info.types[contract.IMAGE], shape, np.zeros(shape, info.dtype(contract.IMAGE))
        )
    request = Request(
        info.name, version, {contract.IMAGE: image}, {contract.REPORT: None}, {"probe": True}
    )
    return parse_report(replica.connection.infer(request, deadline)[contract.REPORT])


def check_alive(replica: Replica, model: str, timeout_s: float) -> str:
    """Returns "alive", or "busy" if the probe cannot get its turn while other work advances."""
    before = replica.connection.executions(Deadline(_STATISTICS_S))
    deadline = Deadline(timeout_s)
    while True:
        try:
            probe(replica, replica.model(model, "", deadline), "", deadline)
        except (BusyError, DeadlineError):
            # A hung model fills its queue too, so a full queue alone shows nothing.
            if replica.connection.executions(Deadline(_STATISTICS_S)) != before:
                return "busy"
            if deadline.left < 2 * _PAUSE_S:
                raise
            time.sleep(_PAUSE_S)
        else:
            return "alive"
