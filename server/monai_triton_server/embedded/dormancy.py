"""Which of the models that start on request should give their memory back.

A process can never unload torch, so the server replaces such a model's process with a new one.
"""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from monai_triton_server.repository.survey import Survey

IDLE_S = 60
# The last pipeline stays started with its networks, or the last so many while scans keep coming.
KEPT_WHILE_BUSY = 3


class Dormancy:
    """Follows the use of a server's models by Triton's statistics, which start anew with a process."""

    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}

    def due(self, entries: Survey, statistics: Iterable[Mapping[str, Any]]) -> list[str]:
        """Return the models that have started and are not needed."""
        now, requests = time.monotonic(), Counter[str]()
        for entry in statistics:
            answers = (
                entry.get("inference_stats", {}).get(kind, {}) for kind in ("success", "fail")
            )
            requests[entry["name"]] += sum(int(own.get("count", 0)) for own in answers)
        self._used_at |= {name: now for name in +requests if requests[name] != self._requests[name]}
        self._requests = requests

        def last_use(pipeline: str) -> float:  # in another's request, only its network is called
            names = (pipeline, *entries[pipeline].networks[:1])
            return max(self._used_at.get(name, -IDLE_S) for name in names)

        pipelines = [name for name, entry in entries.items() if entry.on_request and entry.networks]
        is_busy = any(now - last_use(name) <= IDLE_S for name in pipelines)
        last = sorted(pipelines, key=last_use)[-KEPT_WHILE_BUSY if is_busy else -1 :]
        kept = {name for pipeline in last for name in (pipeline, *entries[pipeline].networks)}
        started = (name for name, entry in entries.items() if entry.on_request and requests[name])
        return [name for name in started if name not in kept and now - self._used_at[name] > IDLE_S]
