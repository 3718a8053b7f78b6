"""Run the scans of a cohort a few at a time, so that reading, inference and writing overlap."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from monai_triton.cohort.work import Outcome


def overlapped(tasks: Sequence[Callable[[], Outcome]], jobs: int) -> Iterator[Outcome]:
    """Outcomes as they come, until one is fatal. Each job holds one scan, which bounds memory."""
    waiting, lock, stop = iter(tasks), threading.Lock(), threading.Event()
    finished: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            while not stop.is_set():
                with lock:
                    task = next(waiting, None)
                if task is None:
                    break
                outcome = task()
                if outcome.fatal:
                    stop.set()
                finished.put(outcome)
        except BaseException as error:
            finished.put(error)
        finished.put(None)

    running = min(jobs, len(tasks))
    for _ in range(running):
        # Daemons, unlike a ThreadPoolExecutor's threads, do not hold up Ctrl-C.
        threading.Thread(target=work, daemon=True).start()
    try:
        while running:
            item = finished.get()
            if isinstance(item, BaseException):
                raise item
            if item is None:
                running -= 1
            else:
                yield item
    finally:
        stop.set()
